"""Agents that take no job for now, and those that answer for ids which they once had."""

import asyncio
import socket

import pytest
import uvloop
from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.api import explain
from runrig._internal.master.core.state.agent_registry import MAX_FORMER_IDS
from runrig._internal.master.core.work.operations import NOT_UPGRADED
from runrig._internal.net.link import messages
from runrig._internal.net.link.connection import BACKED_UP_BYTES, LinkToAgent
from runrig._internal.net.link.pacing import Pacer
from runrig._internal.scheduling import audit
from runrig.wire.master import Call
from tests.master.world import World, decode, want
from tests.preemption.scenes import AWARE, DRIVEN, borrower, lending
from tests.support.builders import ident, launch, scalar, scalars, volume
from tests.support.waiting import DEADLINE

FULL = "its disk is full"
PINGS = {"agent_ping_timeout": 1, "max_agent_ping_timeouts": 2}


def shown_problems(world):
    return [view.message().problem for view in world.view.agents()]


def report(agent, problem):
    agent.send(messages.AgentCondition(problem))
    agent.world.settle()


@pytest.mark.parametrize(
    ("register", "problem"),
    [
        ({"condition": messages.AgentCondition(FULL)}, FULL),
        ({"condition": messages.AgentCondition("x" * 10_000)}, "x" * 500),
        ({"runs_jobs": False}, NOT_UPGRADED.problem),
    ],
    ids=["full", "long", "old"],
)
def test_an_agent_with_a_problem_is_offered_to_all_but_the_queue(register, problem):
    world = World()
    world.agent(**register)
    assert world.queue("a").held() == []
    assert world.framework("a").amount("cpus") == 4
    assert shown_problems(world) == [problem]


def test_a_problem_rescinds_the_queues_offers_and_its_end_brings_them_back_at_once():
    world = World()
    agent, queue = world.agent(), world.queue("a", capabilities=[DRIVEN])
    queue.request(want())
    other = world.framework("b", capabilities=[DRIVEN])
    other.request(want())
    kept = other.held()
    report(agent, FULL)
    assert (queue.held(), other.held()) == ([], kept)
    call = decode(Call.Explain, {"framework_id": ident(queue.id), "request": want()})
    (reason,) = asyncio.run(explain.explain(world.view, call))["reasons"]
    assert reason.type == "AGENT_UNAVAILABLE"
    world.advance(60)
    report(agent, None)
    assert (queue.amount("cpus"), shown_problems(world)) == (1, [None])


def test_an_upgraded_agent_is_offered_as_soon_as_it_registers():
    world = World()
    agent, queue = world.agent(runs_jobs=False), world.queue("a")
    agent.register["runs_jobs"] = True
    agent.connect()
    world.settle()
    assert queue.amount("cpus") == 4


def test_nothing_is_preempted_for_the_queue_where_it_could_not_start():
    world = lending()
    (agent,), (guest, _) = world.agents, borrower(world)
    queue = world.queue("owner", capabilities=[AWARE, DRIVEN])
    queue.request(want())
    assert guest.victims()
    report(agent, FULL)
    world.advance(60)
    assert (guest.victims(), world.preempted(), list(world.allocator.earmarks)) == (
        {},
        [],
        [],
    )
    report(agent, None)
    world.advance(20)
    assert len(world.preempted()) == 1 and queue.amount("cpus") == 1


def test_an_agent_whose_link_is_backed_up_gets_no_new_offer_and_keeps_the_old():
    world = World()
    agent, queue = world.agent(), world.queue("a", capabilities=[DRIVEN])
    queue.request(want())
    world.master.link_backed_up(agent.link, True)
    queue.request(want(count=3))
    assert queue.amount("cpus") == 1
    world.master.link_backed_up(agent.link, False)
    world.settle()
    assert queue.amount("cpus") == 3


def test_a_link_says_when_it_is_backed_up_and_when_it_has_drained():
    async def scene():
        loop, told = asyncio.get_running_loop(), []
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        link = LinkToAgent(print, lambda _: None, Pacer(), told.append)
        await loop.connect_accepted_socket(lambda: link, ours)
        with theirs:
            link.send([messages.ChannelData(0, bytes(BACKED_UP_BYTES + 2**22))])
            async with asyncio.timeout(DEADLINE):
                while len(told) < 2:
                    await loop.sock_recv(theirs, 2**20)
            link.abort("done")
        assert told == [True, False]

    uvloop.run(scene())


def reached(world, agent_id):
    agent = world.owners.agents.agent_for(agent_id)
    return agent and agent.id


def test_a_former_id_leads_to_its_heir_unless_its_own_agent_is_connected():
    world = World(**PINGS)
    old = world.agent()
    heir = world.agent(former_ids=(old.id, "forgotten"))
    heir.info = replace(heir.info, hostname=old.info.hostname, port=5052)
    heir.connect()
    world.settle()
    assert (reached(world, old.id), reached(world, "forgotten")) == (old.id, heir.id)
    old.disconnect()
    assert reached(world, old.id) == heir.id
    world.advance(10)
    assert old.id in world.agents_in("UNREACHABLE") and reached(world, old.id) == heir.id
    world.operate("MARK_AGENT_GONE", agent_id=ident(old.id))
    world.restart()
    heir.connect()
    world.settle()
    assert reached(world, old.id) == heir.id


def test_of_several_heirs_the_latest_that_is_connected_answers_and_none_outlasts_its_agent():
    world = World(**PINGS)
    first, second = (world.agent(former_ids=("old", "old")) for _ in range(2))
    assert reached(world, "old") == second.id
    second.disconnect()
    assert reached(world, "old") == first.id
    first.register["former_ids"] = ()
    first.connect()
    world.advance(10)
    assert (reached(world, "old"), world.owners.agents._successors) == (None, {})


def test_what_an_agent_may_claim_is_bounded():
    world = World()
    agent = world.agent(former_ids=("x" * 300, "a/b", *map(str, range(10_000))))
    assert len(world.owners.agents._successors) == MAX_FORMER_IDS - 2
    assert reached(world, "0") == agent.id


def test_a_failed_health_check_keeps_every_framework_away_until_it_passes():
    world = World()
    agent, framework = world.agent(), world.framework("a")
    agent.send(messages.AgentCondition(outage="its health check failed: no /home"))
    world.settle()
    assert (framework.held(), shown_problems(world)) == ([], ["its health check failed: no /home"])
    report(agent, None)
    assert framework.amount("cpus") == 4


def test_a_failed_gpu_is_kept_from_offers_also_if_a_task_held_it_and_returns():
    world = World()
    agent = world.agent("cpus:4;mem:1024;gpus:2")
    framework = world.framework("a", capabilities=["GPU_RESOURCES"])
    task = framework.task(framework.held()[0], scalars(cpus=1, mem=64, gpus=2))
    framework.answer(framework.held(), launch(task))
    failed = messages.AgentCondition(failed_gpus=("GPU 1: Xid 79",))
    agent.send(failed)
    agent.finish(*agent.running(), "TASK_FAILED")
    world.advance(2)
    assert framework.amount("gpus") == 1
    assert world.view.agents()[0].message().failed_gpus == failed.failed_gpus

    agent.register["condition"] = failed
    agent.connect()
    world.advance(2)
    assert framework.amount("gpus") == 1
    report(agent, None)
    framework.answer(framework.held())
    world.advance(2)
    assert framework.amount("gpus") == 2
    audit.check(world.ledger)


@pytest.mark.parametrize("ownership", [{}, {"for_role": True}, {"user": "ann"}])
def test_a_volume_with_an_owner_is_refused_on_an_agent_that_would_forget_it(ownership):
    world = World()
    agent = world.agent("cpus:1;mem:64;disk(dev):64", runs_jobs=False)
    disk = scalar("disk", 64) | {"reservations": [{"type": "STATIC", "role": "dev"}]}
    body = {"agent_id": ident(agent.id), "volumes": [volume(disk)]}
    with pytest.raises(Refusal, match="too old"):
        world.operate("CREATE_VOLUMES", ownership=ownership, **body)
    assert world.operate("CREATE_VOLUMES", **body) == [None]
