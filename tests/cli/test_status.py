"""`runrig status` and `runrig top`, and what all the operator's commands share."""

import os
import pty
import re
import select
import signal
import subprocess

import pytest

from runrig._internal.cli.amounts import amount_text
from runrig._internal.cli.output import table
from tests.cli.operating import Shell
from tests.support.builders import reserved, scalar
from tests.support.server import RUNRIG
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE, eventually

ACCOUNTS = ("offered", "allocated", "reserved", "consumed")


@pytest.fixture
def shell(cluster):
    return Shell(cluster.start())


def test_status_shows_agents_and_frameworks(cluster, shell):
    framework = cluster.framework(name="red\x1b[31m\nline")
    framework.start(cpus=1.5, mem=512)
    framework.offer(cpus=2.5)
    assert shell.rows("status")[:5] == [
        ["AGENT", "STATE", "TASKS", "CPUS", "MEM"],
        ["agent1.localhost", "active", "1", "1.5/4", "512M/1G"],
        [],
        ["FRAMEWORK", "ROLES", "STATE", "TASKS", "ALLOCATED"],
        [r"red\x1b[31m\nline", "dev", "connected", "1", "cpus=1.5,mem=512M"],
    ]
    assert shell.rows("status", "--all") == [
        ["AGENT", "STATE", "TASKS", "CPUS", "MEM", "DISK", "ID"],
        ["agent1.localhost", "active", "1", "1.5/4", "512M/1G", "0/1G", cluster.agent.id],
        [],
        ["FRAMEWORK", "ROLES", "STATE", "TASKS", "ALLOCATED", "OFFERED", "ID"],
        [
            *(r"red\x1b[31m\nline", "dev", "connected", "1", "cpus=1.5,mem=512M"),
            *("cpus=2.5,mem=512M,disk=1G,ports=10", framework.id),
        ],
        [],
        ["No", "jobs."],
    ]
    document = shell.json("status")
    assert document["agents"][0]["total"] == {"cpus": 4, "mem": 1024, "disk": 1024, "ports": 10}
    assert document["frameworks"][0]["name"] == "red\x1b[31m\nline"


def test_status_shows_an_agent_that_has_not_returned_to_a_new_master(cluster, shell):
    cluster.agent.kill()
    cluster.master.restart()
    assert [agent["state"] for agent in shell.json("status")["agents"]] == ["awaited"]


def test_status_shows_a_drains_deadline_and_that_the_agent_is_away_too(cluster, shell):
    cluster.framework(checkpoint=True).start()
    shell.ok("drain", "agent1.localhost", "--deadline=2h30m20s")
    assert re.search(r" draining, 2h(30|29)m left  ", shell.ok("status"))
    cluster.agent.kill()
    eventually(lambda: " left, disconnected " in shell.ok("status"))


def test_status_and_top_of_an_empty_cluster(cluster):
    cluster.start_master()
    assert Shell(cluster).ok("status") == "No agents.\n\nNo jobs.\n"
    assert Shell(cluster).ok("top").startswith("Agents: 0  Total: nothing\n")


def test_top_prints_the_four_accounts_once_without_a_terminal(cluster, shell):
    assert cluster.operate("RESERVE_RESOURCES", resources=[reserved(scalar("cpus", 1))]) == 202
    framework = cluster.framework()
    framework.start(offer=framework.offer(cpus=4), cpus=2)
    framework.offer(cpus=2)
    assert ["dev", "1", "cpus", "2", "2", "1", "3", "-", "-"] in shell.rows("top")
    (role,) = [role for role in shell.json("top")["roles"] if role["name"] == "dev"]
    assert [role[account]["cpus"] for account in ACCOUNTS] == [2, 2, 1, 3]


def test_top_is_live_on_a_terminal_and_restores_it(cluster, shell):
    screen, terminal = pty.openpty()
    command = [*RUNRIG, "top", "--interval=100ms", f"--master={shell.master}"]
    output = bytearray()

    def shown(text):
        while select.select([screen], [], [], 0)[0]:
            output.extend(os.read(screen, 65536))
        return text in output

    with subprocess.Popen(command, stdout=terminal) as process:
        try:
            eventually(lambda: shown(b"CONSUMED"))
            cluster.master.kill()
            eventually(lambda: shown(b"Waiting for the master"))
            cluster.master.start()
            shell.ok("role", "set", "newcomer", "--weight=2")
            eventually(lambda: shown(b"newcomer"))
            process.send_signal(signal.SIGINT)
            eventually(lambda: shown(b"\x1b[?25h\x1b[?1049l"))
            assert process.wait(DEADLINE) == 130
        finally:
            process.kill()
            os.close(screen)
            os.close(terminal)


def test_an_absent_master_is_exit_code_3_and_a_bad_address_2(cluster, shell):
    nobody = f"{HOST}:{cluster.free_port()}"
    for words in (["status"], ["top"], ["role", "list"], ["volume", "list"], ["undrain", "h"]):
        assert f"cannot connect to {nobody}" in shell.fails(*words, "--master", nobody, code=3)
    assert "HOST:PORT" in shell.fails("status", RUNRIG_MASTER="localhost:http")
    assert "ROLE" in shell.ok("--master", shell.master, "role", "list", RUNRIG_MASTER=nobody)


def test_columns_line_up_under_wide_characters():
    assert table(["A", "B"], [["漢字", "x"], ["abc", ""]]) == "A     B\n漢字  x\nabc   -"


@pytest.mark.parametrize(
    ("megabytes", "rounded", "exact"),
    [(0.5, "0.5M", "0.5M"), (1536, "1.5G", "1.5G"), (1025, "1G", "1025M"), (2**21, "2T", "2T")],
)
def test_sizes_are_in_binary_units(megabytes, rounded, exact):
    assert amount_text("mem", megabytes) == rounded
    assert amount_text("disk", megabytes, exact=True) == exact
