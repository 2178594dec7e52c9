"""Finding out whether systemd would kill the tasks. No systemd runs here, so one is mocked."""

import asyncio

import pytest

from runrig._internal.agent.host import systemd
from runrig._internal.agent.host.cgroup_membership import memberships


@pytest.mark.parametrize(
    ("cgroups", "unit"),
    [
        ("0::/system.slice/runrig-agent.service\n", "runrig-agent.service"),
        ("0::/system.slice/runrig-agent.service/agent\n", "runrig-agent.service"),
        ("4:memory:/\n1:name=systemd:/system.slice/a.service\n", "a.service"),
        ("0::/user.slice/user-1000.slice/user@1000.service/app.slice/t.scope\n", None),
        ("0::/\n", None),
    ],
)
def test_the_unit_is_read_from_the_cgroup(tmp_path, cgroups, unit):
    (tmp_path / "cgroup").write_text(cgroups)
    assert systemd.unit_in(memberships(tmp_path / "cgroup").values()) == unit


@pytest.mark.parametrize(("mode", "warns"), [("control-group", True), ("process", False)])
def test_a_unit_that_kills_its_whole_cgroup_is_named(monkeypatch, tmp_path, caplog, mode, warns):
    (tmp_path / "systemctl").write_text(f"#!/bin/sh\necho {mode}\n")
    (tmp_path / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("INVOCATION_ID", "1")
    monkeypatch.setattr(systemd, "unit_in", lambda _: "a.service")
    asyncio.run(systemd.check_kill_mode())
    assert (f"a.service has KillMode={mode}" in caplog.text) == warns
