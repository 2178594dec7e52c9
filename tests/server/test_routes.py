"""Finding a handler, reading its call and choosing the encoding of its answer."""

import pytest

from runrig._internal.net.http_server.messages import HttpResponse
from runrig._internal.net.http_server.routes import POST
from runrig._internal.server.api.calls import answer_type, read_call
from runrig.wire import codec, mesos
from tests.support.transport import JSON, PROTOBUF


def echo_task_id(request):
    media_type = answer_type(request)
    return HttpResponse(200, codec.encode(read_call(request, mesos.TaskID), media_type), media_type)


@pytest.fixture(autouse=True)
def routes(site):
    for path in ("/state", "/api/v1", "/api/v1/scheduler"):
        site.add(path, lambda _, path=path: HttpResponse(200, path.encode()))
    site.add("/call", echo_task_id, POST)


@pytest.mark.parametrize(
    ("target", "route"),
    [
        ("/state/", "/state"),
        ("//state?jsonp", "/state"),
        ("/master/state", "/state"),
        ("/%6Daster/state", "/state"),
        ("/api/v1/operator", "/api/v1"),
        ("/master/api/v1/scheduler/more/than/enough", "/api/v1/scheduler"),
    ],
)
def test_the_longest_prefix_wins(client, target, route):
    assert client.request("GET", target).body.decode() == route


@pytest.mark.parametrize(
    ("target", "status", "cause"),
    [
        ("/statement", 404, b"no endpoint /statement"),
        ("/%FF", 404, b"no endpoint"),
        ("/profiler/start", 501, b"/profiler/start is not supported"),
        ("/master/mesos.scheduler.Call", 501, b"use the v1 HTTP API"),
    ],
)
def test_an_unknown_or_unsupported_endpoint_is_named(client, target, status, cause):
    answer = client.request("POST", target)
    assert (answer.status, cause in answer.body) == (status, True)


def test_a_wrong_method_is_told_the_right_one(client):
    answer = client.request("GET", "/call")
    assert (answer.status, answer.headers["Allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("", JSON),
        ("*/*", JSON),
        (PROTOBUF, PROTOBUF),
        (f"{PROTOBUF}, {JSON}", JSON),
        ("text/html, application/*;q=0.5", JSON),
        (f"{JSON};q=0.0, */*", PROTOBUF),
    ],
)
def test_the_answer_is_json_unless_accept_rules_that_out(client, accept, chosen):
    headers = {"content_type": "Application/JSON; charset=utf-8", "accept": accept}
    answer = client.request("POST", "/call", b'{"value":"t"}', **headers)
    assert answer.headers["Content-Type"] == chosen
    assert codec.decode(mesos.TaskID, answer.body, chosen).value == "t"


@pytest.mark.parametrize(
    ("headers", "status", "cause"),
    [
        ({}, 400, b"Content-Type is missing"),
        ({"content_type": "text/plain"}, 415, b"Content-Type must be"),
        ({"content_type": JSON, "accept": "text/html"}, 406, b"Accept must allow"),
        ({"content_type": JSON}, 400, b"`value`"),
    ],
)
def test_a_call_that_cannot_be_read_or_answered_is_refused(client, headers, status, cause):
    answer = client.request("POST", "/call", b"{}", **headers)
    assert (answer.status, cause in answer.body) == (status, True)
