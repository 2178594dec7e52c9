"""Large answers, made a slice at a time."""

import http.client
import threading

import pytest

from runrig._internal.net.http_server.messages import Sliced
from runrig._internal.server.api.documents import Rows, v0_reply, v1_reply
from runrig.wire import codec, master, mesos
from runrig.wire.codec import JSON, PROTOBUF

SIZES = [0, 1, 251, 5000]


def task(number):
    return mesos.Task(
        name=f"tâche {number}",
        task_id=mesos.TaskID(str(number)),
        framework_id=mesos.FrameworkID("framework"),
        agent_id=mesos.AgentID("agent"),
        state="TASK_RUNNING",
    )


@pytest.mark.parametrize("media_type", [JSON, PROTOBUF])
@pytest.mark.parametrize("count", SIZES)
def test_a_v1_answer_in_slices_is_the_whole_message(site, client, count, media_type):
    tasks = {"tasks": Rows(range(count), task), "completed_tasks": Rows([task(-1)])}
    document = {"type": "GET_STATE", "get_state": {"get_tasks": tasks, "get_agents": {}}}
    site.add("/state", lambda _: v1_reply(master.Response, document, media_type))

    answer = codec.decode(master.Response, client.request("GET", "/state").body, media_type)
    state = master.Response.GetState(
        get_tasks=master.Response.GetTasks(
            tasks=tuple(map(task, range(count))), completed_tasks=(task(-1),)
        ),
        get_agents=master.Response.GetAgents(),
    )
    assert answer == master.Response(type="GET_STATE", get_state=state)


@pytest.mark.parametrize("count", SIZES)
def test_a_v0_answer_may_have_rows_within_rows(site, client, count):
    def framework(name):
        return {"name": name, "tasks": Rows(range(count), lambda n: {"id": "t" * 30, "n": n})}

    document = {"frameworks": Rows("ab", framework, nested=True), "none": Rows([])}
    site.add("/state", lambda request: v0_reply(request, document))

    answer = client.request("GET", "/state")
    tasks = [{"id": "t" * 30, "n": n} for n in range(count)]
    frameworks = [{"name": name, "tasks": tasks} for name in "ab"]
    assert answer.json() == {"frameworks": frameworks, "none": []}
    assert ("Content-Length" in answer.headers) == (count < 5000)


def test_jsonp_is_refused(site, client):
    site.add("/state", lambda request: v0_reply(request, {}))
    answer = client.request("GET", "/state?jsonp=steal")
    assert (answer.status, b"jsonp" in answer.body) == (400, True)


def test_others_are_served_between_slices(site, client):
    served = threading.Event()

    def slices():
        yield b"begun "
        while not served.is_set():
            yield b""
        yield b"and ended"

    site.add("/long", lambda _: Sliced(slices(), "text/plain"))
    client.send(client.encode("GET", "/long"))
    answer = client.open_answer()
    assert site.connect().request("POST", "/echo", b"ok").body == b"ok"
    served.set()
    assert answer.read() == b"begun and ended"


def test_slices_are_made_no_faster_than_they_are_read(site, client):
    made = []
    slices = (made.append(n) or bytes(2**20) for n in range(100))
    site.add("/long", lambda _: Sliced(slices, "text/plain"))
    client.send(client.encode("GET", "/long"))
    answer, bystander = client.open_answer(), site.connect()
    for _ in range(100):  # Each takes a turn of the server's loop.
        bystander.request("GET", "/echo")
    assert len(made) < 50
    assert len(answer.read()) == 100 * 2**20


def test_an_answer_that_fails_halfway_does_not_look_whole(site, client):
    site.add("/long", lambda _: Sliced((b"%d" % (1 // n) for n in (1, 0)), "text/plain"))
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        client.request("GET", "/long")
