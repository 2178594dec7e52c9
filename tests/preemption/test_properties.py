"""On random clusters with standing demand, preemption takes only what it must, and then stops."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from runrig._internal.resources import from_wire
from runrig._internal.scheduling import audit
from tests.master.world import World, want
from tests.preemption.scenes import AWARE, DRIVEN
from tests.support.builders import ident, launch, scalars

GRACE = 4
LEAVES = ["a/x", "a/y", "b", "c", "d"]


@dataclass
class Job:
    cpus: int
    mem: int
    priority: int
    width: int  # Above 1, a gang.


class Tenant:
    """A framework that wants all its jobs running, and requests each preempted one again."""

    def __init__(self, world, role, jobs):
        self.framework = world.framework(role, capabilities=[AWARE, DRIVEN])
        self.role, self.jobs, self.tasks = role, jobs, {}

    def act(self):
        framework = self.framework
        self.tasks = {
            t: job for t, job in self.tasks.items() if framework.statuses[t].state == "TASK_RUNNING"
        }
        waiting = [
            job for job in self.jobs if not any(job is other for other in self.tasks.values())
        ]
        (framework_role,) = framework.world.ledger.framework_roles[framework.id].values()
        while framework_role.offers:
            self._launch(next(iter(next(iter(framework_role.offers)).units)), waiting)
        framework.request(
            *(
                want(j.cpus, j.mem, count=j.width, gang=j.width > 1, priority=j.priority)
                for j in waiting
            )
        )

    def _launch(self, request, waiting):
        """Reads from the master which request an offer serves, so as to follow it exactly."""
        framework, need = self.framework, request.need
        size = (need.resources.scalars["cpus"] // 1000, need.resources.scalars["mem"] // 1000)
        job = next(
            (
                j
                for j in waiting
                if (j.cpus, j.mem, j.priority, j.width) == (*size, need.priority, request.count)
            ),
            None,
        )
        offers = [offer for offer in request.framework_role.offers if request in offer.units]
        for offer in offers:
            message = framework.offers.pop(offer.id)
            gang = {"gang_id": f"gang{id(job)}"} if job and job.width > 1 else {}
            count = offer.units[request] if job else 0
            tasks = [
                framework.task(
                    message, scalars(cpus=job.cpus, mem=job.mem), priority=job.priority, **gang
                )
                for _ in range(count)
            ]
            framework.send(
                "ACCEPT",
                offer_ids=[ident(offer.id)],
                operations=[launch(*tasks)],
                filters={"refuse_seconds": 0},
            )
            self.tasks |= {task["name"]: job for task in tasks}
        waiting[:] = [other for other in waiting if other is not job]
        framework.world.settle()


class Scene:
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.world = world = World(
            preemption="on",
            preemption_grace=float(GRACE),
            preemption_round_limit=chance.choice([0.1, 1.0]),
        )
        for _ in range(chance.randint(1, 4)):
            world.agent(f"cpus:{chance.choice([4, 6, 8])};mem:{chance.choice([512, 1024])}")
        cpus = world.ledger.roles.capacity["cpus"] // 1000
        cuts = sorted(chance.randint(0, cpus) for _ in range(4))
        x, y, rest, b = (high - low for low, high in zip([0, *cuts], cuts, strict=False))
        self.guarantees = {"a": x + y + rest, "a/x": x, "a/y": y, "b": b, "c": cpus - cuts[-1]}
        self.limited = chance.random() < 0.3
        for role, amount in self.guarantees.items():
            world.quota(
                role, {"cpus": amount}, {"cpus": amount} if self.limited and role == "a" else None
            )
        self.tenants, self.first_asked, self.seen = [], {}, Counter()
        world.on_tick = self.check_round

    def arrive(self, role):
        pick = self.random.choice
        jobs = [
            Job(pick([1, 1, 2, 3]), pick([32, 32, 256]), pick([0, 0, 0, 1]), pick([1, 1, 1, 2]))
            for _ in range(self.random.randint(1, 8))
        ]
        self.tenants.append(Tenant(self.world, role, jobs))

    def run(self, seconds):
        for _ in range(seconds):
            for tenant in self.tenants:
                tenant.act()
            self.world.advance(1)
            audit.check(self.world.ledger)

    def covered(self):
        """The ids of covered tasks, worked out the plain way from the rule as it is written."""
        cluster, left = self.world.cluster, {}
        for tenant in self.tenants:
            works = {}
            for name, task in cluster.frameworks[tenant.framework.id].tasks.items():
                if task.resources:
                    works.setdefault(task.gang_id or name, []).append(task)
            items = [
                (
                    (-w[0].priority, 0, w[0].started_at, w[0].part.work.seniority),
                    sum(t.resources.scalars["cpus"] for t in w),
                    w,
                )
                for w in works.values()
            ]
            (framework_role,) = self.world.allocator.ledger.framework_roles[
                tenant.framework.id
            ].values()
            for index, request in enumerate(
                filter(
                    self.world.allocator.eligibility.could_ever_fit, framework_role.demand.requests
                )
            ):
                size = request.need.resources.scalars["cpus"] * request.count
                items.append(((-request.need.priority, 1, request.made_at, index), size, []))
            left[tenant.role] = items
        pools = self.guarantees | {
            "a": self.guarantees["a"] - self.guarantees["a/x"] - self.guarantees["a/y"]
        }
        covered = set()
        for role in ("a/x", "a/y", "a", "b", "c"):
            room = 1000 * pools[role]
            for item in sorted(left.get(role, []), key=lambda item: item[0]):
                if item[1] <= room:
                    room -= item[1]
                    covered.update(task.message.task_id.value for task in item[2])
                elif "/" in role:
                    left.setdefault("a", []).append(item)
        return covered

    def check_round(self):
        """Check the last round. This runs after each tick, before its kills reach the agents."""
        cluster = self.world.cluster
        if (
            self.world.preemptor._last_round != cluster.now
            or self.world.preemptor._planned_version != self.world.allocator.dirty_agents.version
        ):
            return
        tasks = {name: task for f in cluster.frameworks.values() for name, task in f.tasks.items()}
        orders = [
            order for orders in self.world.owners.context.outbox.orders.values() for order in orders
        ]
        killed = {order.task_id for order in orders if type(order).__name__ == "Preempt"}
        asked = {part.name for work in self.world.preemptor.notices for part in work.parts}
        assert not (asked | killed) & self.covered(), "a covered task is a victim"
        for name in killed:
            assert cluster.now - self.first_asked[name] >= GRACE, "killed before its grace had run"
        self.first_asked = {name: self.first_asked.get(name, cluster.now) for name in asked}
        victims = {tasks[name].part.work for name in asked | killed}
        for work in victims:
            assert not self.claims_fit(victims - {work}), "a victim was not needed"
        assert not victims or self.claims_fit(victims), "the claims will not fit"
        self.seen.update(killed=len(killed), gangs=sum(len(work.parts) > 1 for work in victims))

    def claims_fit(self, victims):
        going = [part for work in victims for part in work.parts]
        marks = [earmark for earmark in self.world.allocator.earmarks if earmark.is_claim]
        for agent in self.world.ledger.agents.values():
            for name in ("cpus", "mem"):
                room = agent.available.scalars.get(name, 0) + sum(
                    p.resources.scalars[name] for p in going if p.agent is agent
                )
                if room < sum(
                    m.request.need.resources.scalars[name] * m.units.get(agent, 0) for m in marks
                ):
                    return False
        if not self.limited:
            return True
        role = self.world.ledger.roles.by_name["a"]
        freed = sum(
            p.resources.scalars["cpus"] for p in going if role in p.work.framework_role.role.lineage
        )
        claimed = sum(
            m.request.need.resources.scalars["cpus"] * m.count
            for m in marks
            if role in m.request.framework_role.role.lineage
        )
        return role.consumed_or_offered("cpus") - freed + claimed <= role.limits.get("cpus", 0)


def play(seed):
    scene = Scene(seed)
    for role in scene.random.sample(LEAVES, len(LEAVES)):
        scene.arrive(role)
        scene.run(scene.random.randint(1, 8))
    scene.run(60)
    kills = len(scene.world.preempted())
    scene.run(45)
    assert len(scene.world.preempted()) == kills, "kills go on although demand stands still"
    assert not scene.world.preemptor.notices
    return scene


@pytest.mark.parametrize("first_seed", [0, 10, 20])
def test_only_needed_uncovered_tasks_die_after_their_grace_and_then_it_stops(first_seed):
    seen = sum((play(seed).seen for seed in range(first_seed, first_seed + 10)), Counter())
    assert seen["killed"] >= 10 and seen["gangs"]


@pytest.mark.parametrize("seed", range(6))
def test_the_latest_event_alone_says_all_that_is_asked(seed):
    """This way, a framework that loses every earlier event knows as much as one that lost none."""
    scene, compared = Scene(seed), 0
    for role in ("d", "c", "b", "a/x", "a/y"):
        scene.arrive(role)
        for _ in range(8):
            scene.run(1)
            for tenant in scene.tenants:
                truth = {
                    part.name: (
                        pytest.approx(ask.deadline - scene.world.preemptor._last_round),
                        part.resources,
                    )
                    for work, ask in scene.world.preemptor.notices.items()
                    for part in work.parts
                    if work.framework_role.framework_id == tenant.framework.id
                }
                latest = tenant.framework.victims()
                assert {
                    name: (v.seconds_left, from_wire(v.resources)) for name, v in latest.items()
                } == truth
                del tenant.framework.events[
                    : -1 - [bool(e.preemption) for e in tenant.framework.events][::-1].index(True)
                ]
                compared += len(truth)
    assert compared
