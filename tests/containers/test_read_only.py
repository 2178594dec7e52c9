"""A read-only volume covers the file systems that are mounted beneath its source."""

import subprocess
import sys

import pytest

from tests.containers.rig import (
    in_docker,
    in_image,
    mounted,
    needs,
    on_host,
    servers_apart,
    shared_rig,
)

pytestmark = [
    needs("runc", "skopeo", "docker-registry", "busybox", "unshare", "nsenter"),
    pytest.mark.xdist_group("images"),
]
FURNISH = """
    mount --make-rprivate /; mount -t tmpfs data {0}; mount --make-shared {0}
    mkdir '{0}/in ner' {0}/later; mount -t tmpfs -o noexec inner '{0}/in ner'
    mkdir '{0}/in ner/deep'; mount -t tmpfs deep '{0}/in ner/deep'; echo kept > '{0}/in ner/deep/f'
"""
TRY = """
    cat "{0}/in ner/deep/f"
    for d in . "in ner" "in ner/deep" later; do touch "{0}/$d/x" && echo "$d"; done; true"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def rig(request, new_cluster, data):
    with servers_apart(FURNISH.format(data)), shared_rig(request, new_cluster) as rig:
        yield rig


def test_each_way_of_mounting_it(rig, image, data):
    def volumes(path):
        return [mounted(path, "RO", host_path={"path": str(data)})]

    containers = {
        "/data": in_image(image, volumes=volumes("/data")),
        "/dev/data": in_image(image, volumes=volumes("/dev/data")),  # runc mounts this one.
        "/docker": in_docker(image, f"volume={data}:/docker:ro"),
        "/mnt": on_host(volumes=volumes("/mnt")),
    }
    tasks = [rig.launch(TRY.format(path), container) for path, container in containers.items()]
    assert [rig.result(task).output for task in tasks] == ["kept"] * 4
    writable = in_image(image, volumes=[mounted("/data", host_path={"path": str(data)})])
    assert rig.output(TRY.format("/data"), writable) == "kept\n.\nin ner\nin ner/deep\nlater"


def test_what_the_machine_mounts_later_is_not_writable(rig, image, data):
    container = in_image(image, volumes=[mounted("/data", "RO", host_path={"path": str(data)})])
    wait = "until test -e /data/go; do sleep 0.05; done"
    task = rig.start(f"{wait} {TRY.format('/data')}", container)
    script = f"mount -t tmpfs later {data}/later; touch {data}/go"
    enter = ["nsenter", "--mount", f"--target={rig.agent.process.pid}"]
    subprocess.run([*enter, "sh", "-ec", script], check=True)
    assert rig.result(task).output == "kept"


def test_on_a_kernel_without_mount_setattr(data):
    program = (
        "import sys; from runrig._internal.supervisor.linux import kernel; "
        "from runrig._internal.supervisor.start import mounts; "
        "kernel._SYS_MOUNT_SETATTR = 10**6; mounts.make_read_only(sys.argv[1])"
    )
    script = f'set -e; {FURNISH.format(data)}\n"$0" -c "$1" {data} {TRY.format(data)}'
    script += f"; grep -c '{data}/in.*noexec' /proc/self/mounts"
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, program]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "kept\n1\n"
