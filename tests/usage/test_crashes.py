"""Usage is charged once, whenever masters crash and agents return."""

import math

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from runrig._internal.master.core.state import registry
from runrig._internal.net.link.held_spans import HeldSpan, times_of
from runrig._internal.resources.names import is_within
from runrig._internal.scheduling.usage.hourly import DAY, HOUR, Hour, hours_of
from tests.master.world import ModelAgent, World

NEVER = 1e9
HALF_LIFE, PERIOD = 5 * HOUR, 7 * HOUR
OWNERS = (("ml", "ann"), ("ml/vision", "ann"), ("ml/vision", "bob"), ("web", "bob"))


class TimedAgent(ModelAgent):
    """Its statuses have their times, and it remembers its complete tasks, as a real agent does."""

    def finish(self, key, state="TASK_FINISHED", **fields):
        super().finish(key, state, **{"timestamp": self.world.master.now} | fields)

    def _acknowledge(self, key, uuid):
        task = self.tasks.get(key)
        super()._acknowledge(key, uuid)
        if task and key not in self.tasks:
            span = HeldSpan(key[0], task.resources, *times_of(task.statuses))
            self.register["held_spans"] = (*self.register.get("held_spans", ()), span)


class Lab:
    """A cluster with a framework for each of `OWNERS`, and its own record of what ran."""

    def __init__(self):
        self.world = world = World(
            usage_half_life=HALF_LIFE, agent_ping_timeout=NEVER, agent_reregister_timeout=NEVER
        )
        world.agents = [TimedAgent(world, "cpus:64;mem:65536", "") for _ in range(2)]
        for agent in world.agents:
            agent.connect()
        self.began = self.now
        plenty = {"cpus": {"value": 1e12}}
        policy = {"budget": plenty, "user_budget": plenty, "budget_period_seconds": PERIOD}
        world.quota("ml", policy=policy)
        self.frameworks = [world.framework(r, user=user, suppressed=True) for r, user in OWNERS]
        self.tasks = []  # Each is [agent, key, role, user, cpus, start, end].

    @property
    def now(self):
        return self.world.master.now

    @property
    def meter(self):
        return self.world.ledger.usage

    def launch(self, owner, cpus, agent):
        framework, agent = self.frameworks[owner], self.world.agents[agent]
        framework.call("REVIVE")
        framework.call("SUPPRESS")
        if framework.held(agent):
            (name,) = framework.launch(agent=agent, cpus=cpus)
            self.tasks.append([agent, (framework.id, name), *OWNERS[owner], cpus, self.now, NEVER])
        for offer in framework.held():
            framework.answer([offer])

    def finish(self, number, settle=True):
        if running := [task for task in self.tasks if task[-1] == NEVER]:
            task = running[number % len(running)]
            task[0].finish(task[1])
            task[-1] = self.now
        if settle:
            self.world.settle()

    def wait(self, seconds, disk_is_full=False):
        self.world.disk_failure = "the disk is full" if disk_is_full and seconds < 100 else None
        self.world.advance(seconds)
        self.world.settle()
        self.world.disk_failure = None

    def crash(self, outage=0, ending=None, returning=(0, 1)):
        self.world.restart()  # This one only cuts the links, and never ticks.
        self.world.master.set_time(self.now + outage / 2)
        if ending is not None:
            self.finish(ending, settle=False)
        self.world.master.set_time(self.now + outage / 2)
        self.world.restart()
        for framework in self.frameworks:
            framework.subscribe(suppressed_roles=framework.info["roles"])
        self.reconnect(returning)

    def reconnect(self, returning=(0, 1)):
        for agent in (self.world.agents[number] for number in returning):
            if agent.link is None:
                agent.connect()
        self.world.settle()

    def recount(self, role, user, since=0.0, mean_life=math.inf):
        total = 0.0
        for _, _, its_role, its_user, cpus, start, end in self.tasks:
            start, end = max(start, since), min(end, self.now)
            if is_within(its_role, role) and user in (None, its_user) and start < end:
                weights = [math.exp((at - self.now) / mean_life) for at in (start, end)]
                decayed = (weights[1] - weights[0]) * mean_life
                total += 1000 * cpus * (end - start if mean_life == math.inf else decayed)
        return pytest.approx(total, rel=1e-6, abs=1e-3)

    def reported(self, role, user):
        total = Hour(0, 0)
        for (its_role, its_user), day in self.meter.days(0, NEVER):
            if is_within(its_role, role) and user in (None, its_user):
                for hour in hours_of(day):
                    total.merge(hour)
        return total.allocated.get("cpus", 0)

    def check(self):
        meter, life = self.meter, HALF_LIFE / math.log(2)
        period_start = self.began + (self.now - self.began) // PERIOD * PERIOD
        for role, user in (*OWNERS, ("ml", None), ("ml", "bob"), ("web", None)):
            assert self.reported(role, user) == self.recount(role, user)
            assert meter.decayed(role, user).get("cpus", 0) == self.recount(role, user, 0, life)
            if role == "ml":
                if spending := meter.spending(role, user):
                    spending.accrue(self.now)
                spent = spending.spent.get("cpus", 0) if spending else 0
                assert spent == self.recount(role, user, period_start)


SECONDS = st.sampled_from((0, 0.25, 2, 45, HOUR + 7, DAY))
SOME_AGENTS = st.sampled_from(((0, 1), (0,), (1,), ()))
STEPS = st.one_of(
    st.tuples(st.just(Lab.launch), st.integers(0, 3), st.integers(1, 2), st.integers(0, 1)),
    st.tuples(st.just(Lab.finish), st.integers(0, 5)),
    st.tuples(st.just(Lab.wait), SECONDS, st.booleans()),
    st.tuples(st.just(Lab.crash), SECONDS, st.none() | st.integers(0, 5), SOME_AGENTS),
    st.tuples(st.just(Lab.reconnect), SOME_AGENTS),
)


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=12, max_size=30))
def test_charged_usage_equals_a_recount_through_crashes(steps):
    lab = Lab()
    lab.launch(1, 1, 0)
    lab.launch(2, 2, 1)
    for step, *arguments in steps:
        step(lab, *arguments)
    lab.reconnect()
    lab.check()
    lab.crash()
    lab.check()


def test_a_short_task_that_was_acknowledged_just_before_a_crash_is_charged():
    lab = Lab()
    lab.launch(0, 2, 0)
    lab.wait(0.25)
    lab.finish(0)
    assert not lab.world.agents[0].tasks and not registry.USAGE_ACCOUNTS.read(lab.world.disk)
    lab.crash(HOUR)
    assert lab.reported("ml", "ann") == pytest.approx(500)


def test_a_crash_just_after_a_period_is_shortened_keeps_what_is_spent():
    lab = Lab()
    lab.launch(1, 2, 0)
    lab.wait(5 * HOUR)
    lab.finish(0)
    lab.wait(2)
    before = dict(lab.world.disk)
    budget = {"cpus": {"value": HOUR}}
    lab.world.quota("ml", policy={"user_budget": budget, "budget_period_seconds": 3 * HOUR})
    lab.world.disk = before | {"quotas/ml": lab.world.disk["quotas/ml"]}
    lab.crash()
    spent = lab.meter.spending("ml", "ann").spent.get("cpus")
    assert spent == lab.recount("ml", "ann", lab.began + 3 * HOUR)
    assert lab.meter.spent_budget("ml/vision", "ann")


def test_what_an_absent_agent_holds_is_not_charged_twice_by_a_third_master():
    lab = Lab()
    lab.launch(1, 1, 0)
    lab.launch(2, 1, 1)
    lab.wait(45)
    lab.crash(45, returning=(1,))
    lab.wait(45)
    lab.crash(45)
    lab.check()


def test_the_queues_commit_takes_along_a_checkpoint_that_is_under_way_and_may_fail():
    lab = Lab()
    master = lab.world.master
    lab.launch(0, 1, 0)
    lab.finish(0)
    first, second = master.usage_checkpoint(), master.usage_checkpoint()
    assert first.writes.keys() == second.writes.keys()
    master.commit_done(first, "the disk is full")
    master.commit_done(second, None)
    assert master.usage_checkpoint() is None


def test_many_tasks_share_a_checkpoint_and_an_idle_cluster_makes_none():
    lab, times = Lab(), set()
    lab.world.on_tick = lambda: times.add(lab.world.disk.get("usage-checkpoint/"))
    for _ in range(20):
        lab.launch(0, 1, 0)
        lab.wait(0.1)
        lab.finish(0)
    lab.wait(DAY)
    assert len(times - {None}) == 2


def test_a_task_that_a_reboot_ended_is_not_charged_for_the_power_cut():
    lab = Lab()
    lab.launch(0, 1, 0)
    lab.wait(60)
    lab.crash(DAY, returning=())
    agent, key = lab.tasks[0][:2]
    agent.finish(key, "TASK_GONE", reason="REASON_AGENT_RESTARTED")
    lab.reconnect()
    assert lab.reported("ml", "ann") == pytest.approx(60_000)


def test_an_agent_whose_clock_is_ahead_is_charged_for_no_future():
    lab = Lab()
    lab.launch(0, 1, 0)
    lab.crash(10, returning=())
    agent, key = lab.tasks[0][:2]
    agent.finish(key, timestamp=lab.now + DAY)
    lab.reconnect()
    assert lab.reported("ml", "ann") == pytest.approx(10_000)


def test_a_held_span_that_does_not_add_up_keeps_no_agent_out():
    lab = Lab()
    lab.launch(0, 1, 0)
    lab.finish(0)
    agent = lab.world.agents[0]
    (good,) = agent.register["held_spans"]
    unnamed = tuple(replace(resource, name="") for resource in good.resources)
    agent.register["held_spans"] = (
        replace(good, resources=unnamed, ended_at=None),
        replace(good, ended_at=math.nan),
        replace(good, framework_id="unknown", ended_at=None),
    )
    lab.crash(10)
    assert agent.id in lab.world.cluster.agents and lab.reported("ml", None) == 0


def test_what_an_earlier_releases_queue_counted_is_carried_over_once():
    lab = Lab()
    hour = ["ml", "ann", lab.now - 100, lab.now - 50, [7000.0, 0.0, 0.0], {"licence": 50.0}]
    lab.world.disk["usage/277"] = msgspec.msgpack.encode([hour])
    for _ in range(2):
        lab.crash()
        lab.wait(2)
        assert lab.reported("ml", "ann") == pytest.approx(7000)
        assert lab.meter.decayed("ml").keys() == {"cpus", "licence"}
