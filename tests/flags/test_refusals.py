"""A mistake, or a feature that is missing, gets one line and exit code 2."""

import pytest

from tests.cli.program import refusal

MASTER = ("master", "--port=0", "--registry=in_memory")


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--alocation_interval=1secs", "did you mean --allocation_interval?"),
        ("--offer_timeout=30", "with its unit"),
        ("--offer_hold=0secs", "above zero"),
        ("--port=70000", "from 0 to 65535"),
        ("--quiet=yes", "true or false"),
        ("--cluster", "write --cluster=VALUE"),
        ("--no-cluster", "is not a switch"),
        ("stray", "'stray' is not a flag"),
        ("--weights=a=nan", "write a number"),
        ("--domain={}", "needs a fault_domain"),
        ("--cluster=file:///nonexistent", "cannot read /nonexistent"),
        ("--ip_discovery_command=false", "must print one IPv4 address"),
        ("--log_dir=/dev/null/logs", "change --log_dir"),
        ("--registry=replicated_log", "--work_dir is required"),
        ("--allocator=mine", "--allocator: a value other than 'hierarchical'"),
        ('--modules={"libraries": [{"modules": [{"name": "m"}]}]}', "module 'm' is not supported"),
        ("--authenticate_http", "--authenticate_http_readwrite needs --credentials=FILE"),
        ("--authenticate_http_frameworks=true", "needs --credentials=FILE"),
        ("--credentials=/nonexistent", "cannot read /nonexistent"),
        ("--http_authenticators=jwt", "write basic"),
        ("--tls_cert=/etc/passwd", "need a PEM certificate"),
        ('--acls={"run_task": []}', "did you mean run_tasks?"),
        ('--firewall_rules={"paths": []}', "unknown field `paths`"),
    ],
)
def test_master(argument, expected):
    assert expected in refusal(*MASTER, argument)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--resources=cpus:2,mem:512", "put ';' between resources"),
        ("--attributes=rack", "write as in 'rack:r1;level:3'"),
        ("--isolation=posix/cpu,network/port_mapping", "'network/port_mapping' is not supported"),
        ("--containerizers=rkt,mesos", "'rkt' is not supported"),
        ("--executor_secret_key=/key", "--jwt_secret_key: cannot read /key"),
        ("--csi_plugin_config_dir=/", "not supported"),
    ],
)
def test_agent(argument, expected, cluster, tmp_path):
    master = f"--master=127.0.0.1:{cluster.free_port()}"
    assert expected in refusal("agent", master, f"--work_dir={tmp_path}", argument)


def test_an_agent_needs_a_work_dir(cluster):
    assert "--work_dir=PATH is required" in refusal(
        "agent", f"--master=127.0.0.1:{cluster.free_port()}"
    )


def test_a_refusal_does_not_repeat_a_password():
    for argument in ("--zk=zk://me:hunter2@/mesos", "--credentials=me hunter2"):
        assert "hunter2" not in refusal(*MASTER, argument)


def test_a_file_that_is_not_utf8(tmp_path):
    (tmp_path / "name").write_text("a", "utf-16")
    assert "save it as UTF-8" in refusal(*MASTER, f"--cluster=file://{tmp_path}/name")


def test_an_address_beyond_loopback_needs_insecure():
    never_starts = "--log_dir=/dev/null/logs"  # Even if the check were broken.
    assert "add --insecure" in refusal(*MASTER, never_starts, env={"LIBPROCESS_IP": "0.0.0.0"})
