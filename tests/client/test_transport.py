"""Addresses, redirects, errors and repeated calls."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from runrig.client import Operator, Refused, Scheduler, Unreachable
from runrig.wire.master import Call
from tests.client.reading import address, framework_info, subscribed
from tests.client.stand_in import Answer, StandIn
from tests.support.proxy import Proxy
from tests.support.transport import HOST
from tests.support.waiting import settles


def redirect(location):
    return lambda call: Answer(307, headers={"Location": location})


@pytest.mark.parametrize(
    ("master", "cause"),
    [
        ("zk:///mesos", "write zk://"),
        ("ftp://localhost:5050", "ftp:// addresses are not supported"),
        ("user:secret@localhost:5050", "cannot hold a password"),
        *[(text, "write HOST:PORT") for text in ("h:port", "h:70000", ":5050", "a b", "a..b", "[")],
    ],
)
def test_a_bad_address_is_refused_with_its_cause(master, cause):
    with pytest.raises(ValueError, match=cause):
        Operator(master)


def test_the_master_is_the_argument_or_else_in_the_environment(cluster, monkeypatch):
    master = address(cluster.start_master())
    monkeypatch.setenv("RUNRIG_MASTER", f"http://{master}/")
    with Operator() as operator:
        assert operator.call(Call("GET_HEALTH")).get_health.healthy
    nobody = f"{HOST}:{cluster.free_port()}"
    with Operator(nobody) as operator, pytest.raises(Unreachable, match=nobody) as caught:
        operator.agents()
    assert not caught.value.outcome_unknown


@pytest.mark.parametrize("form", ["//{}/api/v1/scheduler", "http://{}/api/v1/scheduler", "//{}"])
def test_a_scheduler_follows_a_redirect_and_stays_with_the_leader(master, form):
    with (
        StandIn(redirect(form.format(master))) as follower,
        subscribed(follower.address) as (_, events),
    ):
        events.launch("true")
        events.status("TASK_FINISHED")
    assert [call["type"] for call in follower.calls] == ["SUBSCRIBE"]


def test_the_given_address_is_asked_again_when_the_leader_is_gone(cluster):
    port = cluster.start_master().port
    with Proxy(port) as second, StandIn(None) as follower, Operator(follower.address) as operator:
        with Proxy(port) as first:
            follower.answer = redirect(f"//{first.address}/api/v1")
            operator.update_weights({"a": 2})
        follower.answer = redirect(f"//{second.address}/api/v1")
        assert operator.weights() == {"a": 2}


def test_redirects_are_bounded():
    with StandIn(None) as follower, Operator(follower.address) as operator:
        follower.answer = redirect(f"//{follower.address}/api/v1")
        with pytest.raises(Unreachable, match="gave up after 5 redirects"):
            operator.agents()
        assert len(follower.calls) == 6


@pytest.mark.parametrize(
    ("answer", "error", "status", "message"),
    [
        (Answer(400, b"The weight is bad\n"), Refused, 400, "The weight is bad"),
        (Answer(403), Refused, 403, "403 Forbidden"),
        (Answer(503, b"No leader"), Unreachable, 503, "No leader"),
        (Answer(201, b"Not a master"), Refused, 201, "Not a master"),
        (Answer(307), Unreachable, 307, "cannot follow"),
        (Answer(200, b"<html>"), Unreachable, None, "does not speak the v1 API"),
        (Answer(200, b"{}"), Unreachable, None, "not a master's"),
    ],
)
def test_errors_carry_the_status_and_the_servers_words(answer, error, status, message):
    with StandIn(lambda call: answer) as server, Operator(server.address) as operator:
        with pytest.raises(error) as caught:
            operator.agents()
        assert caught.value.status == status
        assert message in caught.value.message
        assert len(server.calls) == 1


@pytest.mark.parametrize(
    ("length", "cause"), [(9, "in the middle of an answer"), ("two", "does not speak HTTP")]
)
def test_a_broken_answer_leaves_the_outcome_unknown(length, cause):
    answer = Answer(200, b"{}", {"Content-Length": length})
    with StandIn(lambda call: answer) as server, Operator(server.address) as operator:
        with pytest.raises(Unreachable, match=cause) as caught:
            operator.update_weights({"a": 2})
        assert caught.value.outcome_unknown


@pytest.mark.parametrize("answered", [0, 1])
def test_garbage_leaves_the_outcome_unknown_only_from_a_web_server(answered):
    def serve(listener):
        with listener.accept()[0] as connection:
            for answer in [b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"] * answered + [b"?\n"]:
                connection.recv(2**16)
                connection.sendall(answer)

    with socket.create_server((HOST, 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(serve, listener)
        with Operator(f"{HOST}:{listener.getsockname()[1]}") as operator:
            for _ in range(answered):
                operator.update_weights({"a": 2})
            with pytest.raises(Unreachable, match="does not speak HTTP") as caught:
                operator.update_weights({"a": 3})
    assert caught.value.outcome_unknown == bool(answered)


def test_calls_share_one_connection_and_replace_it_unnoticed(cluster, proxy):
    with Operator(proxy.address) as operator:
        for weight in (2, 3, 4):
            operator.update_weights({"a": weight})
        assert len(proxy.links) == 1
        proxy.cut()
        operator.update_weights({"a": 5})
        assert operator.weights() == {"a": 5}


def test_a_read_is_repeated_after_a_lost_answer_and_a_change_is_not(proxy):
    with Operator(proxy.address) as operator:
        proxy.lose_answer_to(b"UPDATE_WEIGHTS")
        with pytest.raises(Unreachable) as caught:
            operator.update_weights({"a": 2})
        assert caught.value.outcome_unknown
        settles(operator.weights, {"a": 2})
        assert proxy.sent.count(b"UPDATE_WEIGHTS") == 1

        proxy.lose_answer_to(b"GET_AGENTS")
        assert len(operator.agents().agents) == 1
        assert proxy.sent.count(b"GET_AGENTS") == 2


def test_a_call_to_a_silent_server_times_out(cluster):
    master = cluster.start_master()
    master.pause()
    with (
        Operator(address(master), timeout=0.1) as operator,
        pytest.raises(Unreachable, match="silent for too long"),
    ):
        operator.update_weights({"a": 2})


def test_threads_may_call_at_once(cluster):
    weights = {f"role{number}": number + 2 for number in range(64)}
    with Operator(address(cluster.start_master())) as operator, ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda role: operator.update_weights({role: weights[role]}), weights))
        assert operator.weights() == weights


def test_a_closed_client_makes_no_call():
    with StandIn(lambda call: Answer(200)) as server:
        with Operator(server.address) as operator, Scheduler(framework_info(), server.address) as s:
            pass
        with pytest.raises(Unreachable, match="closed"):
            operator.agents()
        assert (list(operator.events()), list(s.events()), server.calls) == ([], [], [])
