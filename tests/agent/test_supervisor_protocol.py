"""The supervisor's messages on the wire, in both versions, and what the program imports."""

import marshal
import subprocess
import sys
from pathlib import Path

import pytest

import runrig
from runrig._internal.agent.containerizer import protocol_v1
from runrig._internal.supervisor import messages, protocol


def test_nested_records_come_back_as_records_and_plain_dicts_as_dicts():
    binds = [messages.Bind(b"secret", "/key", read_only=True), messages.Bind(None, "/dev/shm")]
    root = messages.RootFileSystem((), binds, "/", False, {"passwd": b""}, (0, 0), False)
    setup = messages.ProcessSetup(runc=messages.RuncCommand("/w", ["runc"], root))
    order = messages.StartContainer("c", "/s", "sh", ("sh",), {"type": "KillContainer"}, setup)
    decoded = protocol.decode(protocol.encode(order))
    assert decoded == order
    assert [bind.is_left_to_runc for bind in decoded.setup.runc.file_system.binds] == [False, True]


def test_messages_with_the_same_fields_are_told_apart():
    orders = [messages.TerminateContainer("c"), messages.KillContainer("c")]
    assert [protocol.decode(protocol.encode(order)) for order in orders] == orders
    assert orders[0] != orders[1]


def test_an_agent_of_any_release_finds_the_version_in_the_first_message():
    for first in (messages.Hello(7, [], []), messages.StartupRefused(7, "no")):
        assert marshal.loads(protocol.encode(first))["version"] == 7


@pytest.mark.parametrize(
    ("order", "fields"),
    [
        (messages.Configure(900.0, 5.0), {"patience": 900.0, "grace": 5.0}),
        (messages.TerminateContainer("c"), {"id": "c", "force": False}),
        (messages.KillContainer("c"), {"id": "c", "force": True}),
        (messages.SignalContainer("c", 10), {"id": "c", "signal": 10}),
        (messages.WriteInput("c", b""), {"id": "c", "input": b""}),
        (messages.ResizeTerminal("c", (24, 80)), {"id": "c", "window": (24, 80)}),
        (messages.ForgetContainer("c"), {"id": "c", "forget": True}),
        (messages.BreakInput("c"), None),
    ],
)
def test_orders_in_version_1(order, fields):
    payload = protocol_v1.encode(order)
    assert (payload and marshal.loads(payload)) == fields


def test_reports_in_version_1():
    starting = {"id": "a", "pid": 5, "birth": 9, "durable": True, "starting": True}
    ended = {"id": "b", "pid": 6, "birth": 9, "durable": True, "wait_status": 0, "expired": True}
    end = messages.ContainerEnded("b", 0, expired=True)
    hello = protocol_v1.decode_hello(marshal.dumps({"version": 1, "containers": [starting, ended]}))
    assert hello == messages.Hello(1, [messages.RunningContainer("a", 5, is_starting=True)], [end])
    later = [{"id": "a", "pid": 5}, {"id": "a", "consumed": True}, ended]
    assert [protocol_v1.decode_report(marshal.dumps(fields)) for fields in later] == [
        messages.ContainerStarted("a", 5),
        messages.InputWritten("a"),
        end,
    ]


def test_the_supervisor_imports_nothing_that_would_make_its_forks_costly():
    program = f"import sys; sys.path.append(sys.argv[1]); import {protocol.MODULE}"
    command = [sys.executable, "-IS", "-c", f"{program}; print(*sys.modules)"]
    output = subprocess.check_output([*command, Path(runrig.__file__).parents[1]], text=True)
    costly = {"typing", "dataclasses", "asyncio", "logging", "pathlib", "subprocess", "threading"}
    assert protocol.MODULE in output.split()
    assert costly.isdisjoint(output.split())
