"""Among frameworks of every kind, a covered request that can be served is, and then kills stop."""

import random

import pytest

from runrig._internal.resources import NOTHING, Resources, to_wire
from runrig._internal.scheduling import audit
from tests.master.world import World, plain, want
from tests.preemption.scenes import AWARE, DRIVEN
from tests.support.builders import ident, launch

GRACE = 3
ROLES = ["a", "a/x", "a/y", "b", "c", "d"]
AGENTS = ["cpus:4;mem:512", "cpus:6;mem:1024", "cpus:3;cpus(b):2;mem:1024"]


class Tenant:
    """A framework that launches what fits its demand, and declines the rest or hoards it."""

    def __init__(self, world, chance):
        self.world, self.chance = world, chance
        self.kind = chance.choice(["driven", "driven", "requesting", "requesting", "silent"])
        self.hoarder, self.refuse = chance.random() < 0.3, chance.choice([1, 5])
        self.roles = chance.sample(ROLES, chance.choice([1, 1, 2]))
        capabilities = [AWARE, DRIVEN] if self.kind == "driven" else [AWARE]
        self.framework = world.framework(*self.roles, capabilities=capabilities)
        self.left_to_launch = chance.randint(0, 8)
        self.change_demand()

    def change_demand(self):
        pick = self.chance.choice
        if self.kind != "silent":
            requests = [
                want(
                    pick([1, 1, 2, 3]),
                    pick([32, 32, 256]),
                    role=pick(self.roles),
                    count=pick([1, 2, 3, 6]),
                    gang=pick([False, False, True]),
                    distinct_agents=pick([False, False, False, True]),
                    priority=pick([0, 0, 1]),
                )
                for _ in range(self.chance.randint(0, 3))
            ]
            self.framework.request(*requests)

    def act(self):
        for offer in self.framework.held():
            held = self.world.allocator.offers.get(offer.id.value)
            if held and not self._launch(held) and not self.hoarder:
                self.framework.answer([offer], refuse=self.refuse)

    def _launch(self, offer):
        framework, framework_role = self.framework, offer.framework_role
        beside = [other for other in offer.agent.offers if other.framework_role is framework_role]
        left = Resources.sum(other.resources for other in beside)
        messages, tasks = [framework.offers[other.id] for other in beside], []
        for size in self._sizes(offer, left):
            wire = [plain(resource) for resource in to_wire(size)]
            tasks.append(framework.task(messages[0], wire))
        if tasks:
            framework.answer(messages, launch(*tasks))
        return bool(tasks)

    def _sizes(self, offer, left):
        if self.kind == "silent":
            size = left.where(lambda kind: kind.name == "cpus")
            if size and self.left_to_launch:
                self.left_to_launch -= 1
                yield size
        for request in sorted(
            offer.framework_role.demand.requests, key=lambda r: r not in offer.units
        ):
            if request in offer.units or request.allows(offer.agent):
                for _ in range(min(request.count, request.units_in(left))):
                    yield (size := request.part_for(left, 1))
                    left -= size


def build(chance, mode):
    world = World(
        preemption=mode,
        preemption_grace=float(GRACE),
        preemption_round_limit=chance.choice([0.1, 1.0]),
        preemption_balance=chance.random() < 0.3,
    )
    for _ in range(chance.randint(1, 4)):
        world.agent(chance.choice(AGENTS))
    cpus = world.ledger.roles.capacity["cpus"] // 1000
    cuts = sorted(chance.randint(0, cpus) for _ in range(4))
    x, y, rest, b = (high - low for low, high in zip([0, *cuts], cuts, strict=False))
    a = x + y + rest
    world.quota("a", {"cpus": a}, chance.choice([None, None, {"cpus": a}, {"mem": 400}]))
    world.quota("a/x", {"cpus": x})
    world.quota("a/y", {"cpus": y})
    world.quota("b", {"cpus": b} | chance.choice([{}, {"mem": 256}]))
    world.quota("c", {"cpus": cpus - cuts[-1]})
    return world


def disturb(world, tenants, chance):
    agent, tenant = chance.choice(world.agents), chance.choice(tenants)
    match chance.randrange(6):
        case 0:
            tenant.change_demand()
        case 1 if agent.running():
            agent.finish(chance.choice(agent.running()))
        case 2:
            agent.disconnect()
            world.advance(2)
            agent.connect()
        case 3 if len(world.agents) > 1:
            world.operate("MARK_AGENT_GONE", agent_id=ident(agent.id))
            world.agents.remove(agent)
        case 4:
            tenant.framework.call("SUPPRESS")
            tenant.framework.call("REVIVE")
    world.settle()


def run(world, tenants, seconds):
    for _ in range(seconds):
        for tenant in tenants:
            tenant.act()
        world.advance(1)
        audit.check(world.ledger)


def neglected(world):
    """Covered requests that would fit, were all offers and uncovered tasks gone."""
    view = world.preemptor.view(world.cluster.now)
    found = set()
    for request in (request for requests in view.requests.values() for request in requests):
        room = 0
        for agent in world.ledger.agents.values():
            parts = view.workload.by_agent.get(agent, ())
            stay = sum((p.resources for p in parts if view.coverage.is_covered(p.work)), NOTHING)
            if view.allocator.eligibility.admits(agent, request):
                room += request.units_in(agent.total - stay)
        if view.coverage.units(request) and room >= (request.count if request.need.gang else 1):
            found.add((request, request.count))
    return found


def play(seed, mode="on"):
    chance = random.Random(seed)
    world, tenants = build(chance, mode), []
    for _ in range(chance.randint(3, 6)):
        tenants.append(Tenant(world, chance))
        for _ in range(2):
            run(world, tenants, chance.randint(1, 3))
            disturb(world, tenants, chance)
    run(world, tenants, 45)
    kills, waiting = len(world.preempted()), neglected(world)
    for _ in range(40):
        run(world, tenants, 1)
        waiting &= neglected(world)
    if mode == "on":
        assert not waiting, "a claim is never served"
        roles = world.ledger.roles
        guaranteed = sum(top.guarantees.get("cpus", 0) for top in roles.root.children.values())
        if guaranteed <= roles.capacity["cpus"]:  # Otherwise they may only slow down.
            assert len(world.preempted()) == kills, "kills go on although demand stands still"
    return len(world.preempted())


@pytest.mark.parametrize("first_seed", [0, 30, 70])
def test_claims_are_served_and_kills_stop(first_seed):
    assert sum(play(seed) for seed in range(first_seed, first_seed + 7))


def test_observing_kills_nothing():
    assert not any(play(seed, "observe") for seed in range(3))
