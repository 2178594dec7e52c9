"""What the master's end of the channel sends the queue, and what that costs."""

import asyncio
from types import SimpleNamespace

import pytest

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.agent_api import RemoveOutput
from runrig._internal.master.transports import tunnel
from runrig._internal.master.transports.queue_connection import QueueConnection
from runrig._internal.queue.core.model.messages import (
    AgentQuestion,
    AgentsChanged,
    AllocationsChanged,
)
from runrig._internal.queue.core.scheduling import demand
from tests.jobs.rig import Rig
from tests.support.builders import ident

AGENT = "cpus:4;mem:4096"


def sent(rig, kind):
    return [message for message in rig.received if isinstance(message, kind)]


def test_the_next_submission_sees_a_new_agent_a_new_limit_and_an_agent_that_is_gone():
    rig = Rig(AGENT)
    large = rig.world.agent("cpus:16;mem:4096")
    rig.finish(rig.submit(cpus=16))
    rig.world.quota("default", limits={"cpus": 8})
    with pytest.raises(Refusal, match="has a limit of 8 CPUs"):
        rig.submit(cpus=16)
    rig.world.operate("MARK_AGENT_GONE", agent_id=ident(large.id))
    with pytest.raises(Refusal, match="has 4 CPUs"):
        rig.submit(cpus=8)


def test_nothing_is_said_while_jobs_wait_and_nothing_changes():
    rig = Rig(AGENT, agent_ping_timeout=3600.0)
    first = rig.submit(cpus=2, time="2h")
    large, small = rig.submit(cpus=4), rig.submit(time="3h")
    rig.advance(10)
    before = len(rig.sent), len(rig.received)
    rig.advance(1800)
    assert (len(rig.sent), len(rig.received)) == before
    assert [rig.state(job) for job in (first, large, small)] == ["running", "waiting", "waiting"]
    rig.cancel(large)
    assert rig.state(small) == "running"


def test_too_many_kinds_of_job_rotate_slowly_until_something_changes(monkeypatch):
    monkeypatch.setattr(demand, "MAX_REQUESTS", 4)
    monkeypatch.setattr(demand, "_ROTATING", 1)
    rig = Rig(AGENT, agent_ping_timeout=3600.0)
    rig.submit(cpus=4)
    for size in range(64, 72):
        rig.submit(mem=f"{size}M")

    def requests_within(seconds):
        rig.sent.clear()
        rig.advance(seconds)
        return sum(call.type == "REQUEST" for call in rig.sent)

    assert 5 <= requests_within(3600) < 15
    rig.submit(mem="72M")
    assert requests_within(10.5) == 5


def test_allocations_are_sent_at_a_bounded_rate_and_all_arrive():
    rig = Rig(*["cpus:1;mem:128"] * 250)
    assert max(len(message.present) for message in sent(rig, AgentsChanged)) < 250
    rig.received.clear()
    rig.submit(array="1-250")
    for second in range(1, 5):
        assert sum(len(each.agents) for each in sent(rig, AllocationsChanged)) <= 100 * second
        rig.advance(1)
    agents = rig.queue.inventory.agents.values()
    assert all(agent.allocated and not agent.foreign for agent in agents)
    assert not sent(rig, AgentsChanged)


def test_another_frameworks_tasks_are_told_from_the_queues_own():
    rig = Rig(AGENT)
    rig.world.framework("other").launch(cpus=3)
    job = rig.submit(cpus=2)
    assert rig.queue.inventory.agents[rig.agents[0].id].foreign["cpus"] == 3000
    assert rig.why(job).endswith("A task with 1 CPU and 64M of memory would fit now.")


def test_a_role_that_the_master_could_not_store_is_stated_again():
    rig = Rig(AGENT)
    rig.submit()
    rig.world.disk_failure = "full"
    job = rig.submit(role="other")
    rig.advance(3)
    assert rig.state(job) == "waiting"
    rig.world.disk_failure = None
    rig.advance(10)
    assert rig.state(job) == "running"


def test_a_teardown_is_survived_without_a_restart():
    rig = Rig(AGENT)
    job = rig.submit()
    rig.world.operate("TEARDOWN", framework_id=ident(old := rig.queue.meta.framework_id))
    rig.advance(1)
    assert rig.queue.meta.framework_id != old and rig.running(job) == ["1.0.2"]


def test_an_agent_that_hangs_up_on_a_question_is_absent_only_if_it_has_disconnected(monkeypatch):
    rig = Rig(AGENT)
    runtime = SimpleNamespace(enter=lambda: rig.world.master)
    question = AgentQuestion(0, rig.agents[0].id, 1.0, remove_output=RemoveOutput(()))

    async def hang_up(*_):
        raise Refusal("The agent was lost before it answered", ErrorCode.UNAVAILABLE)

    async def failure():
        connection = QueueConnection(runtime, None, None, {}, None)
        return (await connection._answer_to(question, "remove_output")).failure

    monkeypatch.setattr(tunnel, "post", hang_up)
    assert asyncio.run(failure()) == "failed"
    rig.agents[0].disconnect()
    assert asyncio.run(failure()) == "disconnected"
