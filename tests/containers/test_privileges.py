"""Namespaces, capabilities, seccomp, rlimits and volume drivers, on an agent that names them."""

import json
import os
import subprocess

import pytest

from tests.containers.rig import as_user, in_docker, in_image, mounted, needs, on_host, shared_rig

pytestmark = [needs("runc"), pytest.mark.xdist_group("privileges")]
ISOLATION = """
    filesystem/linux namespaces/pid namespaces/ipc linux/capabilities linux/seccomp linux/nnp
    posix/rlimits docker/volume
"""
NO_MKDIR = {
    "defaultAction": "SCMP_ACT_ALLOW",
    "syscalls": [
        {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"},
        {"name": "uname", "action": "SCMP_ACT_KILL", "excludes": {"caps": ["CAP_CHOWN"]}},
    ],
}
DVDCLI = """#!/bin/sh
echo "$@" >> {directory}/calls
mkdir -p {directory}/disk; echo {directory}/disk
"""
NAMESPACES = "readlink /proc/self/ns/ipc /proc/self/ns/pid"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    directory = tmp_path_factory.mktemp("driver")
    (directory / "dvdcli").write_text(DVDCLI.format(directory=directory))
    (directory / "dvdcli").chmod(0o755)
    return directory


@pytest.fixture(scope="module")
def rig(request, new_cluster, tmp_path_factory, driver):
    profiles = tmp_path_factory.mktemp("seccomp")
    (profiles / "no-mkdir.json").write_text(json.dumps(NO_MKDIR))
    flags = {
        "isolation": ",".join(ISOLATION.split()),
        "containerizers": "mesos",
        "docker_registry": profiles,
        "bounding_capabilities": capabilities("CHOWN", "NET_RAW", "SYS_ADMIN"),
        "seccomp_config_dir": profiles,
        "disallow_sharing_agent_pid_namespace": True,
        "default_container_info": on_host(hostname="usual"),
        "environment": {"PATH": f"{driver}:{os.environ['PATH']}"},
    }
    with shared_rig(request, new_cluster, **flags) as rig:
        yield rig


def capabilities(*names):
    return {"capabilities": names}


def linux(**fields):
    return on_host(linux_info=fields)


def test_every_task_has_namespaces_and_the_default_container(rig):
    script = f"{NAMESPACES}; hostname; grep -E 'CapEff|NoNewPrivs' /proc/self/status | cut -f2"
    ipc, pid, *rest = rig.output(script).split()
    assert not {ipc, pid} & set(subprocess.check_output(NAMESPACES, shell=True, text=True).split())
    assert rest == ["usual", "0000000000202001", "1"]


def test_orphans_in_a_pid_namespace_are_reaped(rig):
    script = "pid=$(true & echo $!); while test -e /proc/$pid; do sleep 0.05; done; echo reaped"
    assert rig.output(script) == "reaped"


def test_the_tasks_of_a_group_share_its_ipc_unless_they_ask_otherwise(rig):
    script = "readlink /proc/self/ns/ipc; df -k --output=size /dev/shm | tail -1"
    private = {"container": linux(ipc_mode="PRIVATE", shm_size=2)}
    members = (
        (script, {}),
        (script, {"container": linux(ipc_mode="SHARE_PARENT")}),
        (script, private),
    )
    group, tasks = rig.launch_group(*members, container=linux(ipc_mode="PRIVATE", shm_size=1))
    first, second, third = (rig.member_output(group, task).split() for task in tasks)
    assert first == second and first[0] != third[0]
    assert (first[1], third[1]) == ("1024", "2048")


def test_an_ordinary_user_is_granted_a_capability(rig):
    command = as_user("nobody", "id -u; grep CapEff /proc/self/status | cut -f2")
    container = linux(effective_capabilities=capabilities("NET_RAW"))
    assert rig.output(command, container).split() == ["65534", "0000000000002000"]


def test_a_seccomp_profile_with_conditions(rig):
    container = linux(seccomp={"profile_name": "no-mkdir.json"})
    assert "not permitted" in rig.output("uname && ! mkdir x 2>&1", container)


def test_rlimits_and_a_plain_tasks_too(rig, cluster):
    limits = [{"type": "RLMT_NOFILE", "soft": 50, "hard": 60}, {"type": "RLMT_CPU"}]
    container, script = (
        on_host(rlimit_info={"rlimits": limits}),
        "ulimit -Sn; ulimit -Hn; ulimit -t",
    )
    for one in (rig, type(rig)(cluster)):
        assert one.output(script, container).split() == ["50", "60", "unlimited"]


def test_a_drivers_volume_is_unmounted_after_its_last_user(rig, driver):
    options = {"parameter": [{"key": "size", "value": "5"}]}
    named = {"driver": "nas", "name": "home", "driver_options": options}
    container = on_host(volumes=[mounted("home", docker_volume=named)])
    holder = rig.start("echo held > home/note; echo up; sleep 600", container)
    rig.said(holder)
    assert rig.output("cat home/note", container) == "held"
    rig.stop(holder)
    assert (driver / "calls").read_text().splitlines() == [
        *["mount --volumedriver=nas --volumename=home --volumeopts=size=5"] * 2,
        "unmount --volumedriver=nas --volumename=home",
    ]


def test_a_bidirectional_volume_carries_a_mount_to_the_host(rig, tmp_path):
    source = {"path": str(tmp_path), "mount_propagation": {"mode": "BIDIRECTIONAL"}}
    container = on_host(volumes=[mounted("out", host_path=source)])
    subprocess.run(["mount", "-t", "tmpfs", "--make-private", "test", tmp_path], check=True)
    try:
        assert "on a shared mount" in rig.run("true", container).failure
        subprocess.run(["mount", "--make-shared", tmp_path], check=True)
        rig.output("mkdir out/inner && mount -t tmpfs inner out/inner", container)
        assert (tmp_path / "inner").is_mount()
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        (linux(share_pid_namespace=True), "--disallow_sharing_agent_pid_namespace"),
        (linux(effective_capabilities=capabilities("KILL")), "--bounding_capabilities lacks KILL"),
        (linux(seccomp={"profile_name": "../x"}), "not within --seccomp_config_dir"),
        (linux(seccomp={"profile_name": "absent"}), "cannot read the seccomp profile"),
        (in_image("unused"), "--isolation lacks docker/runtime"),
        (in_docker("unused"), "--containerizers lacks docker"),
        (on_host(volumes=[mounted("x", host_path={"path": "/absent"})]), "No such file"),
    ],
)
def test_what_the_agent_does_not_allow_is_named(rig, container, expected):
    assert expected in rig.run("true", container).failure
