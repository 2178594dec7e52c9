"""Nested and standalone containers, sessions and terminals, through the operator API."""

import json
import signal
from pathlib import Path

import pytest

from tests.agent.sessions import (
    RECORDIO,
    TERMINAL,
    attach,
    child_of,
    output,
    send_input,
    session,
    typed,
)
from tests.support.builders import SLEEP, b64, ident, scalars, serial
from tests.support.transport import JSON
from tests.support.waiting import FOREVER, eventually
from tests.support.workloads import Job

pytestmark = pytest.mark.xdist_group("container_api")


@pytest.fixture(scope="module")
def framework(request, new_cluster):
    with new_cluster() as cluster:
        request.node.cluster = cluster
        yield cluster.start().framework(checkpoint=True, failover_timeout=FOREVER)


@pytest.fixture
def agent(framework):
    return framework.master.cluster.agent


def start(framework, command=SLEEP, **fields):
    """The task's id and its container's."""
    task = framework.launch(command, cpus=0.1, mem=32, **fields)
    return task, framework.status(task, "TASK_RUNNING")["container_status"]["container_id"]


@pytest.fixture(scope="module")
def parent(framework):
    secret = {"type": "VALUE", "value": {"data": b64(b"hush")}}
    variables = [{"name": "WORD", "type": "SECRET", "secret": secret}]
    return start(framework, {"value": SLEEP, "environment": {"variables": variables}})[1]


def listed(agent, **options):
    entries = agent.ok("GET_CONTAINERS", **options).get("containers", [])
    return [entry["container_id"] for entry in entries]


@pytest.mark.parametrize("kind", ["CONTAINER", "NESTED_CONTAINER"])
def test_a_nested_container_is_launched_listed_killed_awaited_and_removed(agent, parent, kind):
    child = child_of(parent)
    body = {"container_id": child, "command": {"value": f"echo hello; exec {SLEEP}"}}
    assert [agent.call(f"LAUNCH_{kind}", **body).status for _ in "12"] == [200, 202]
    assert child in listed(agent, show_nested=True)
    assert child not in listed(agent)
    (sandbox,) = agent.work_dir.glob(f"slaves/**/{parent['value']}/containers/{child['value']}")
    eventually(lambda: agent.get("/files/read", path=sandbox / "stdout", offset=0)["data"])
    assert agent.call(f"REMOVE_{kind}", container_id=child).status == 409
    agent.ok(f"KILL_{kind}", container_id=child, signal=signal.SIGTERM)
    assert agent.ok(f"WAIT_{kind}", container_id=child) == {"exit_status": signal.SIGTERM}
    assert agent.call(f"KILL_{kind}", container_id=child).status == 404
    agent.ok(f"REMOVE_{kind}", container_id=child)
    assert not sandbox.exists()
    assert agent.call(f"WAIT_{kind}", container_id=child).status == 404


def test_nested_containers_end_before_their_task_does(framework, agent, job):
    task, outer = start(framework)
    inner = child_of(middle := child_of(outer))
    agent.ok("LAUNCH_CONTAINER", container_id=middle, command={"value": SLEEP})
    agent.ok("LAUNCH_CONTAINER", container_id=inner, command={"value": job.command})
    assert job.alive()
    framework.kill(task)
    framework.status(task, "TASK_KILLED")
    assert not job.alive()
    assert agent.ok("WAIT_CONTAINER", container_id=inner) == {"exit_status": signal.SIGKILL}


def test_a_session_has_its_parents_surroundings_and_streams_both_ways(agent, parent):
    child, data = child_of(parent), bytes(range(256)) * 1024
    stream = session(agent, child, 'echo "$WORD $(basename "$PWD")" >&2; cat; exit 3')
    assert stream.headers["Content-Type"] == RECORDIO
    assert stream.headers["Message-Content-Type"] == JSON
    assert send_input(agent, child, typed(data), typed(data), typed(b"")) == 200
    stream.wait_closed()
    assert output(stream) == 2 * data
    assert output(stream, "STDERR").decode() == f"hush {parent['value']}\n"
    assert agent.ok("WAIT_NESTED_CONTAINER", container_id=child) == {"exit_status": 3 << 8}
    assert "hush" not in json.dumps([agent.get("/state"), agent.ok("GET_STATE")])
    assert b64(b"hush") not in json.dumps([agent.get("/state"), agent.ok("GET_STATE")])


def test_a_session_is_killed_when_its_caller_hangs_up(agent, parent, job):
    stream = session(agent, child_of(parent), job.command)
    assert job.alive()
    stream.close()
    eventually(lambda: not job.alive())


def test_a_session_with_a_terminal_is_resized_and_interrupted(agent, parent):
    child = child_of(parent)
    stream = session(
        agent, child, f"stty size; read x; stty size; exec {SLEEP}", container=TERMINAL
    )
    assert stream.until(lambda: b"11 99" in output(stream))
    resize = {"type": "TTY_INFO", "tty_info": {"window_size": {"rows": 50, "columns": 120}}}
    assert send_input(agent, child, {"type": "CONTROL", "control": resize}, typed(b"\n")) == 200
    assert stream.until(lambda: b"50 120" in output(stream))
    assert send_input(agent, child, typed(b"\x03")) == 200
    assert agent.ok("WAIT_CONTAINER", container_id=child) == {"exit_status": signal.SIGINT}


def test_a_terminal_and_standalone_and_nested_containers_outlive_the_agent(
    framework, agent, parent, tmp_path
):
    task, container = start(framework, "echo ready; read x; echo got $x", container=TERMINAL)
    jobs = {"alone": Job(tmp_path), "nested": Job(tmp_path)}
    ids = {"alone": ident("alone"), "nested": child_of(parent)}
    for name, job in jobs.items():
        command = {"value": f"{job.command}; exit 5"}
        resources = scalars(cpus=1, mem=64) if name == "alone" else []
        agent.ok("LAUNCH_CONTAINER", container_id=ids[name], command=command, resources=resources)
    assert ids["alone"] not in listed(agent)
    agent.kill()
    jobs["nested"].finish()
    agent.start()
    assert ids["alone"] in listed(agent, show_standalone=True)
    jobs["alone"].finish()
    for container_id in ids.values():
        assert agent.ok("WAIT_CONTAINER", container_id=container_id) == {"exit_status": 5 << 8}
    assert send_input(agent, container, typed(b"it\n")) == 200
    framework.status(task, "TASK_FINISHED")
    stream = attach(agent, container)
    stream.wait_closed()
    assert output(stream) == b"ready\r\nit\r\ngot it\r\n"
    assert Path(agent.cluster.sandbox(task), "stdout").read_bytes() == output(stream)
    agent.ok("LAUNCH_CONTAINER", container_id=ids["alone"], command={"value": "true"})
    assert agent.ok("WAIT_CONTAINER", container_id=ids["alone"]) == {"exit_status": 0}


@pytest.mark.parametrize(
    ("kind", "body", "code", "cause"),
    [
        ("LAUNCH_CONTAINER", {"container_id": ident("../up")}, 400, "slash"),
        ("LAUNCH_CONTAINER", {"container_id": ident("a.b")}, 400, "dot"),
        ("LAUNCH_CONTAINER", {"container_id": ident("x" * 201)}, 400, "200 bytes"),
        ("LAUNCH_CONTAINER", {"command": None}, 400, "command is missing"),
        ("LAUNCH_CONTAINER", {"command": {"value": "id", "user": "nonesuch"}}, 400, "no user"),
        ("LAUNCH_CONTAINER", {"command": {"value": "no", "shell": False}}, 400, "Cannot run 'no'"),
        ("LAUNCH_CONTAINER", {"limits": {"gpus": {"value": 1}}}, 400, "only cpus and mem"),
        ("LAUNCH_CONTAINER", {"container_id": child_of(ident("none"))}, 400, "not running"),
        ("LAUNCH_NESTED_CONTAINER", {}, 400, "parent is missing"),
        ("KILL_CONTAINER", {"signal": 999}, 400, "signal must be"),
        ("WAIT_CONTAINER", {"container_id": ident("none")}, 404, "unknown"),
        ("ATTACH_CONTAINER_OUTPUT", {"container_id": ident("none")}, 404, "unknown"),
        ("ATTACH_CONTAINER_INPUT", {}, 415, RECORDIO),
    ],
)
def test_a_bad_call_is_refused_with_its_cause(agent, kind, body, code, cause):
    usual = {"container_id": ident(f"bad-{next(serial)}"), "command": {"value": "true"}}
    response = agent.call(kind, **{k: v for k, v in (usual | body).items() if v is not None})
    assert (response.status, cause in response.body.decode()) == (code, True), response


def test_input_is_refused_without_a_terminal_and_for_a_bad_record(agent, parent):
    assert send_input(agent, parent, typed(b"x")) == 400
    stream = session(agent, child := child_of(parent), SLEEP)
    assert send_input(agent, child, {"type": "DATA", "data": {"type": "STDOUT"}}) == 400
    stream.close()
