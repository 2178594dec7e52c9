"""A real master, and an agent whose every message the test writes."""

import contextlib
import socket

import msgspec
import pytest

from runrig._internal.net.link import messages
from runrig._internal.net.link.connection import PATH, PROTOCOL
from runrig._internal.resources import to_wire
from runrig._internal.resources.text import parse_resources
from runrig.wire import mesos
from tests.cli.operating import Shell
from tests.client.reading import address, framework_info, subscribed
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE, settles

TOTAL = to_wire(parse_resources("cpus:1;mem:64").resources("*"))
FULL = "its disk is full"


class Agent:
    def __init__(self, connection):
        self._connection, self._orders = connection, []
        self._reader = connection.makefile("rb")
        head = f"GET {PATH} HTTP/1.1\r\nHost: {HOST}\r\nConnection: upgrade\r\nUpgrade: {PROTOCOL}"
        connection.sendall(f"{head}\r\n\r\n".encode())
        while self._reader.readline().strip():
            pass
        info = mesos.AgentInfo("scripted", 5051, TOTAL)
        self.send(messages.Register(info, HOST, TOTAL, runs_jobs=True, former_ids=("old",)))
        self.id = self.next(messages.Registered).agent_id

    def send(self, message):
        frame = msgspec.msgpack.encode([message])
        self._connection.sendall(len(frame).to_bytes(4) + frame)

    def next(self, kind):
        while True:
            if not self._orders:
                frame = self._reader.read(int.from_bytes(self._reader.read(4)))
                self._orders = msgspec.msgpack.decode(frame, type=list[messages.ToAgent])
            if isinstance(order := self._orders.pop(0), kind):
                return order

    def close(self):
        self._reader.close()


@pytest.fixture(scope="module")
def joined(new_cluster):
    with new_cluster() as cluster:
        master = cluster.start_master(agent_ping_timeout="100secs", max_agent_ping_timeouts=3)
        with (
            socket.create_connection((HOST, master.port), DEADLINE) as connection,
            contextlib.closing(Agent(connection)) as agent,
        ):
            yield cluster, agent


def test_a_pong_gets_the_lease(joined):
    _, agent = joined
    agent.send(messages.Pong(12.5))
    heard = agent.next(messages.LeaseRenewal)
    assert (heard.sent_at, heard.lease_seconds) == (12.5, 302)


def test_a_problem_is_shown_until_it_clears(joined):
    cluster, agent = joined

    def problem():
        return cluster.master.ok("GET_AGENTS")["agents"][0].get("problem")

    agent.send(messages.AgentCondition(FULL))
    settles(problem, FULL)
    assert f"scripted takes no new job: {FULL}\n" in Shell(cluster).ok("status")
    assert cluster.master.get("/ui/api/agent", agent=agent.id)["problem"] == FULL
    agent.send(messages.AgentCondition())
    settles(problem, None)


def test_a_request_for_a_former_id_reaches_it(joined):
    cluster, agent = joined
    with socket.create_connection((HOST, cluster.master.port), DEADLINE) as caller:
        caller.sendall(f"GET /agents/old/health HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        assert agent.next(messages.ChannelData).data.startswith(b"GET /health ")


def test_the_client_answers_each_paused_status_with_resume(joined):
    cluster, agent = joined
    statuses = [
        mesos.TaskStatus(
            mesos.TaskID(f"t{number}"),
            "TASK_RUNNING",
            agent_id=mesos.AgentID(agent.id),
            uuid=bytes(16),
            paused=paused,
        )
        for number, paused in enumerate([True, None, True])
    ]
    with subscribed(address(cluster.master), framework_info()) as (scheduler, _):
        scheduler.acknowledge_all(statuses)
        assert [agent.next(messages.Acknowledge).resume for _ in statuses] == [True, False, True]
