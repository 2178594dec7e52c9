"""Every rule holds at the core's entrance, with no transport in front of it."""

import pytest

from runrig._internal.auth.acls.callers import ANYONE, NOBODY, QUEUE_PRINCIPAL, Acls, Entity, Rule
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core.agents.links import MAX_CHANNELS
from runrig._internal.master.core.effects import FrameworkRemoved, WrongSession
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.state.records import FrameworkState
from runrig._internal.net.link import messages
from runrig.wire import master, scheduler
from tests.master.world import Session, World, decode
from tests.support.builders import ident, quota, scalars, tagged


def only(value):
    return (Rule(Entity("ANY"), Entity("SOME", frozenset([value]))),)


ACLS = Acls({"register_frameworks": only("open"), "view_frameworks": only("u")}, permissive=False)
ALICE, BOB, LOCAL = ACLS.caller("alice"), ACLS.caller("bob"), Acls().local_user("u")


class Peer:
    """A scheduler, or a follower of the operator events, that only listens."""

    stream = None

    def __init__(self):
        self.events = []

    def receive(self, event):
        self.events.append(event)


def subscribe(world, caller, **info):
    session = Session(world, Peer(), caller)
    session.info = {"user": "u", "name": "n", "role": "open"} | info
    session.subscribe(decode(scheduler.Call.Subscribe, {"framework_info": session.info}))
    world.settle()
    if subscribed := session.peer.events[0].subscribed:
        session.info["id"] = ident(subscribed.framework_id.value)
    return session


def call(session, caller, kind, framework_id=None, **body):
    document = tagged(kind, **body) | {"framework_id": framework_id or session.info["id"]}
    answers = []
    session.world.master.scheduler_call(
        session, caller, decode(scheduler.Call, document), answers.append
    )
    session.world.settle()
    (answer,) = answers
    return answer


def begin(world, caller, kind, **body):
    answers = []
    world.master.operator_call(caller, decode(master.Call, tagged(kind, **body)), answers.append)
    return answers


@pytest.mark.parametrize(
    ("caller", "info", "cause"),
    [
        (ALICE, {"role": "closed"}, "register_frameworks"),
        (ANYONE, {"role": "closed"}, "register_frameworks"),
        (ALICE, {"principal": "bob"}, "must be the caller's own"),
        (ANYONE, {"principal": QUEUE_PRINCIPAL}, "is the job queue's"),
        (LOCAL, {"user": "root"}, "run_tasks"),
    ],
)
def test_a_subscription_is_authorized(caller, info, cause):
    world = World(acls=ACLS)
    session = subscribe(world, caller, **info)
    assert cause in str(session.refusal)
    assert [event.error.message for event in session.peer.events] == [str(session.refusal)]
    assert not world.cluster.frameworks and not world.disk


def test_only_its_own_session_and_principal_speak_for_a_framework():
    world = World(acls=ACLS)
    session, other = subscribe(world, ALICE), subscribe(world, ALICE)
    assert isinstance(call(other, ALICE, "TEARDOWN", session.info["id"]), WrongSession)
    assert "principal is not 'bob'" in str(call(session, BOB, "TEARDOWN"))
    assert call(session, LOCAL, "TEARDOWN").code is ErrorCode.FORBIDDEN
    moved = session.info | {"role": "closed"}
    refusal = call(session, ALICE, "UPDATE_FRAMEWORK", framework_info=moved)
    assert refusal.code is ErrorCode.FORBIDDEN
    assert call(session, ALICE, "TEARDOWN") is None
    assert isinstance(subscribe(world, ALICE, id=session.info["id"]).refusal, FrameworkRemoved)


def test_operator_calls_and_links_are_authorized():
    world = World()
    agent_id, framework = ident(world.agent().id), world.framework("a")
    before = dict(world.disk)
    reserved = [
        each | {"reservations": [{"type": "DYNAMIC", "role": "a"}]} for each in scalars(cpus=1)
    ]
    calls = {
        "UPDATE_WEIGHTS": {"weight_infos": [{"role": "a", "weight": 2}]},
        "UPDATE_QUOTA": {"quota_configs": [quota("a", {"cpus": 1})]},
        "DRAIN_AGENT": {"agent_id": agent_id},
        "MARK_AGENT_GONE": {"agent_id": agent_id},
        "TEARDOWN": {"framework_id": ident(framework.id)},
        "RESERVE_RESOURCES": {"agent_id": agent_id, "resources": reserved},
    }
    for kind, body in calls.items():
        assert [each.code for each in begin(world, NOBODY, kind, **body)] == [ErrorCode.FORBIDDEN]
    world.settle()
    assert world.disk == before
    with pytest.raises(Refusal, match="register_agents"):
        world.master.link_opened(NOBODY)


def test_an_operator_change_is_checked_against_the_state_that_the_one_before_leaves():
    world = World()
    world.agent("cpus:4")
    first, second, third = (
        begin(world, ANYONE, "UPDATE_QUOTA", quota_configs=[quota(role, {"cpus": cpus})])
        for role, cpus in (("a", 3), ("b", 3), ("c", 1))
    )
    assert first == second == third == []
    world.settle()
    assert first == third == [None]
    assert "would add up to" in str(second[0])


def test_a_user_leaves_half_of_an_agents_channels_to_others():
    world = World()
    agent = world.agent()

    def open_beside(caller, owners):
        return world.master.open_channel(caller, agent.id, lambda _: owners)

    half = ["alice"] * (MAX_CHANNELS // 2)
    link, opening = open_beside(BOB, half)
    assert (link, opening.principal) == (agent.link, "bob")
    for caller, owners in ((ALICE, half), (ANYONE, half * 2)):
        with pytest.raises(Refusal) as caught:
            open_beside(caller, owners)
        assert caught.value.code is ErrorCode.TOO_MANY


def test_operator_events_are_filtered_for_each_follower():
    world = World()
    alice, anyone = (Session(world, Peer(), caller) for caller in (ALICE, ANYONE))
    for session in (alice, anyone):
        world.master.watch(session, session.caller)
    subscribe(world, ANYONE)
    subscribe(world, ANYONE, user="hidden")

    def users(session):
        return [e.framework_added.framework.framework_info.user for e in session.peer.events]

    assert (users(alice), users(anyone)) == (["u"], ["u", "hidden"])


def test_a_view_hides_the_settings_that_its_caller_may_not_read():
    world, machines = World(), [{"hostname": "h"}]
    world.quota("open", limits={"cpus": 1})
    world.quota("closed", limits={"cpus": 1})
    weights = [{"role": role, "weight": 2} for role in ("open", "closed")]
    assert world.operate("UPDATE_WEIGHTS", weight_infos=weights) == [None]
    windows = [{"machine_ids": machines, "unavailability": {"start": {"nanoseconds": 1}}}]
    assert world.operate("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": windows}) == [None]

    def seen(caller):
        view = world.master.view(caller)
        maintenance = (
            view.maintenance_schedule().windows,
            view.maintenance_status().draining_machines,
        )
        return list(view.quotas()), list(view.weights()), *map(len, maintenance), view.shows_flags()

    acls = Acls({"get_quotas": only("open"), "view_roles": only("closed")}, permissive=False)
    assert seen(ANYONE) == (["open", "closed"], ["open", "closed"], 1, 1, True)
    assert seen(acls.caller("alice")) == (["open"], ["closed"], 0, 0, False)


def test_an_agent_goes_through_its_states_and_listeners_hear_of_each():
    world = World(agent_ping_timeout=1, max_agent_ping_timeouts=1, registry_max_agent_age=100)
    agent, seen = world.agent(), []
    agent_id = agent.id
    world.restart()

    def note(changes):
        if agent_id in changes.agents:
            seen.append(world.cluster.agent_state(agent_id).name)

    world.master.change_listeners.append(note)
    assert world.cluster.agent_state(agent_id) is AgentState.RECOVERED
    agent.connect()
    world.settle()
    agent.disconnect()
    world.advance(5)
    assert world.operate("MARK_AGENT_GONE", agent_id=ident(agent_id)) == [None]
    world.advance(1000)
    assert seen == ["CONNECTED", "DISCONNECTED", "UNREACHABLE", "GONE", "UNKNOWN"]
    assert not world.disk


def test_an_agent_that_is_forgotten_to_make_room_leaves_no_cordon_behind():
    world = World(agent_ping_timeout=1, max_agent_ping_timeouts=1, registry_max_agent_count=1)
    first, second = world.agent(), world.agent()
    for agent in (first, second):
        assert world.operate("DEACTIVATE_AGENT", agent_id=ident(agent.id)) == [None]
        agent.disconnect()
        world.advance(5)
    assert list(world.cluster.agent_records) == list(world.cluster.cordons) == [second.id]
    assert [key for key in world.disk if key.endswith(first.id)] == []


def test_a_cordon_that_crosses_its_agents_leaving_is_not_left_behind():
    world = World()
    agent = world.agent()
    world.master.agent_messages(agent.link, [messages.Unregister()])
    assert world.operate("DEACTIVATE_AGENT", agent_id=ident(agent.id)) == [None]
    assert not world.cluster.agent_records and not world.cluster.cordons
    assert [key for key in world.disk if key.endswith(agent.id)] == []


def test_a_move_that_is_not_in_the_table_is_an_error():
    world = World()
    agent, framework = world.agent(), world.cluster.frameworks[world.framework("a").id]
    with pytest.raises(AssertionError, match="from CONNECTED to UNREACHABLE"):
        world.owners.agents.remove(agent.id, AgentState.UNREACHABLE)
    with pytest.raises(AssertionError, match="from CONNECTED to REMOVED"):
        world.owners.frameworks.remove(framework)
    assert world.cluster.agent_state(agent.id) is AgentState.CONNECTED
    assert framework.state is FrameworkState.CONNECTED


def test_an_agent_that_is_stored_as_gone_and_as_unreachable_is_gone():
    """The two writes can cross."""
    world = World()
    world.disk = {"gone-agents/a": b"999999.0", "unreachable-agents/a": b"999999.5"}
    world.restart()
    assert world.cluster.agent_state("a") is AgentState.GONE
    assert not world.cluster.lost_agents()
