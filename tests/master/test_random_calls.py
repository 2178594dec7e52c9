"""Random offers, launches, reservations, resizes, quota changes and losses keep the books right."""

import contextlib
import random
from collections import Counter

from runrig._internal.base.errors import Refusal
from runrig._internal.resources import Resources, from_wire, to_wire, unshared
from runrig._internal.scheduling import audit
from runrig.wire.states import TERMINAL_TASK_STATES
from tests.master.world import World, plain, want
from tests.support.builders import ident, launch, quota, reserved, scalar, tagged, volume

ROLES = ["a", "a/x", "a/y", "a/x/deep", "b", "*"]
AGENTS = [
    "cpus:4;mem:1024;disk:1000;ports:[1-10]",
    "cpus:2.5;cpus(a):2;mem:512;disk:400;disk(a/x):300;licences:{p,q}",
    "cpus:8;mem:256;disk:100;disk(b):500",
]


class Play:
    def __init__(self, seed):
        self.random, self.seen = random.Random(seed), Counter()
        self.world = World(
            preemption=["off", "on", "on", "observe"][seed % 4],
            preemption_balance=seed % 8 == 1,
            preemption_grace=3.0,
            offer_hold=20.0,
            agent_ping_timeout=5.0,
            agent_reregister_timeout=60.0,
        )
        self.world.on_offers = self.check_new_offers
        for resources in AGENTS:
            self.world.agent(resources)
        for _ in range(4):
            self.add_framework()

    def step(self):
        actions = {
            self.accept: 14,
            self.decline: 4,
            self.end_work: 5,
            self.steer_offers: 3,
            self.operate: 3,
            self.resize_slowly: 1,
            self.request: 3,
            self.change_shares: 2,
            self.disturb_agent: 2,
            self.disturb_framework: 1,
            self.wait: 3,
            self.disturb_master: 0.2,
        }
        with contextlib.suppress(Refusal, IndexError):  # IndexError: there is nothing to choose.
            self.random.choices(list(actions), list(actions.values()))[0]()
        self.world.settle()

    def framework(self, where=lambda framework: True):
        return self.random.choice([f for f in self.world.frameworks if f.stream and where(f)])

    def add_framework(self):
        capabilities = ["PREEMPTION_AWARE", "DEMAND_DRIVEN"][: self.random.choice([0, 1, 1, 2])]
        roles = self.random.sample(ROLES, self.random.randint(1, 2))
        self.world.framework(*roles, capabilities=capabilities)

    def part_of(self, resources):
        """Some of them, and now and then more than there is."""
        chosen = []
        for message in map(plain, to_wire(resources)):
            if "scalar" in message and "disk" not in message:
                part = self.random.choice(
                    [0.1, 0.1, 0.25, 0.5, 1, 1.5 if self.chance(0.1) else 0.3]
                )
                message["scalar"]["value"] *= part
            if self.chance(0.7):
                chosen.append(message)
        return chosen

    def chance(self, probability):
        return self.random.random() < probability

    def operation(self, resources, role):
        pick, part = self.random.choice, self.part_of(resources)
        volumes = [r for r in part if "disk" in r]
        disks = [r for r in part if r["name"] == "disk" and "disk" not in r and "reservations" in r]
        options = [tagged("RESERVE", resources=[reserved(r, role)]) for r in part[:2]]
        options += [tagged("UNRESERVE", resources=[r]) for r in part if "reservations" in r][:1]
        for disk in disks:
            shared = {"shared": {}} if self.chance(0.3) else {}
            options += 3 * [tagged("CREATE", volumes=[volume(disk, pick("uvw"), **shared)])]
            options += [tagged("GROW_VOLUME", volume=made, addition=disk) for made in volumes * 3]
        for made in volumes:
            options.append(tagged("DESTROY", volumes=[made]))
            options.append(tagged("SHRINK_VOLUME", volume=made, subtract={"value": 1}))
        return pick(options)

    def accept(self):
        framework = self.framework(lambda framework: framework.offers)
        first = self.random.choice(framework.held())
        place = (first.agent_id, first.allocation_info)
        offers = [
            o
            for o in framework.held()
            if (o.agent_id, o.allocation_info) == place or self.chance(0.02)
        ]
        resources, operations = from_wire(first.resources), []
        for _ in range(self.random.randint(1, 3)):
            if self.chance(0.5):
                feedback = (
                    {"id": ident(f"op{next(self.world.serials)}")} if self.chance(0.5) else {}
                )
                operations.append(self.operation(resources, first.allocation_info.role) | feedback)
                continue
            executor = {
                "executor_id": ident("e"),
                "command": {"value": "x"},
                "resources": [scalar("mem", 8)],
            }
            fields = {"executor": executor} if self.chance(0.3) else {}
            if self.chance(0.3):
                fields |= {
                    "priority": self.random.randint(-1, 1),
                    "gang_id": self.random.choice("gh"),
                }
            operations.append(launch(framework.task(first, self.part_of(resources), **fields)))
        framework.answer(offers, *operations, refuse=self.random.choice([0, 0, 5]))

    def decline(self):
        framework = self.framework(lambda framework: framework.offers)
        framework.answer(
            [self.random.choice(framework.held())], refuse=self.random.choice([0, 2, 30])
        )

    def end_work(self):
        agent = self.random.choice(self.world.agents)
        if agent.executors and self.chance(0.3):
            agent.exit_executor(self.random.choice(list(agent.executors)))
        elif self.chance(0.7):
            agent.finish(self.random.choice(agent.running()))
        else:
            framework_id, task_id = self.random.choice(agent.running())
            self.framework(lambda f: f.id == framework_id).call("KILL", task_id=ident(task_id))

    def steer_offers(self):
        framework = self.framework()
        kind = self.random.choice(["SUPPRESS", "REVIVE", "REVIVE", "UNSUPPRESS", "CLEAR_FILTER"])
        framework.call(kind, roles=[self.random.choice(framework.info["roles"])])

    def operate(self):
        agent = self.random.choice([agent for agent in self.world.agents if agent.info.id])
        operation = self.operation(agent.total, self.random.choice(ROLES))
        kind = operation["type"]
        suffix = {
            "RESERVE": "_RESOURCES",
            "UNRESERVE": "_RESOURCES",
            "CREATE": "_VOLUMES",
            "DESTROY": "_VOLUMES",
        }
        self.world.operate(
            kind + suffix.get(kind, ""), agent_id=ident(agent.id), **operation[kind.lower()]
        )

    def resize_slowly(self):
        places = [
            (agent, kind)
            for agent in self.world.agents
            if agent.link
            for kind in agent.total
            if kind.size
        ]
        agent, kind = self.random.choice(places)
        (made,) = map(plain, to_wire(Resources({kind: kind.size})))
        agent.paused = True
        self.world.operate(
            "SHRINK_VOLUME", agent_id=ident(agent.id), volume=made, subtract={"value": 1}
        )

    def request(self):
        framework, pick = self.framework(), self.random.choice
        requests = [
            want(
                pick([0.5, 1, 3]),
                pick([16, 200]),
                count=pick([1, 1, 2, 5]),
                role=pick(framework.info["roles"]),
            )
            | {
                "gang": self.chance(0.3),
                "distinct_agents": self.chance(0.2),
                "priority": pick([0, 0, 1]),
            }
            for _ in range(self.random.randint(0, 3))
        ]
        framework.request(*requests)

    def change_shares(self):
        role = self.random.choice(ROLES)
        if self.chance(0.2):
            self.world.operate(
                "UPDATE_WEIGHTS", weight_infos=[{"role": role, "weight": self.random.randint(1, 3)}]
            )
            return
        guarantees, limits = (
            {
                name: most * self.random.choice([0, 0.25, 0.5, 1])
                for name, most in sizes.items()
                if self.chance(0.5)
            }
            for sizes in ({"cpus": 4, "mem": 512}, {"cpus": 8, "mem": 1024, "disk": 800})
        )
        config = quota(role, guarantees, limits)
        self.world.operate("UPDATE_QUOTA", quota_configs=[config], force=self.chance(0.3))

    def disturb_agent(self):
        agent = self.random.choice(self.world.agents)
        if not agent.link or agent.paused:
            agent.paused = False
            if not agent.link:
                agent.connect()
            return
        match self.random.randrange(8):
            case 0:
                agent.disconnect()
            case 1:
                agent.crash()
            case 2 | 3:
                agent.paused = True
            case 4:
                agent.refuses_resizes = not agent.refuses_resizes
            case 5:
                agent.connect()
            case _:
                kinds = ["DRAIN_AGENT", "DEACTIVATE_AGENT", "MARK_AGENT_GONE"]
                held = agent.id in self.world.cluster.cordons
                self.world.operate(
                    "REACTIVATE_AGENT" if held else self.random.choice(kinds),
                    agent_id=ident(agent.id),
                )

    def disturb_framework(self):
        framework = self.random.choice(self.world.frameworks)
        if not framework.stream or self.chance(0.4):
            framework.info["roles"] = self.random.sample(ROLES, self.random.randint(1, 2))
            framework.subscribe()
        elif self.chance(0.5):
            framework.disconnect()
        else:
            self.world.operate("TEARDOWN", framework_id=ident(framework.id))
            self.world.frameworks.remove(framework)
            self.add_framework()

    def disturb_master(self):
        self.world.restart()
        self.heal()

    def wait(self):
        self.world.advance(self.random.choice([0.5, 2, 10, 40]))

    def heal(self):
        for agent in self.world.agents:
            agent.paused = False
            for _ in range(2):  # One that was marked gone comes back under a new id.
                self.world.settle()
                if not agent.link:
                    agent.connect()
        for framework in self.world.frameworks:
            framework.subscribe()
        self.world.settle()

    def check_new_offers(self, offers):
        for offer in offers:
            for role in offer.framework_role.role.lineage:
                for kind in offer.resources:
                    if kind.name in role.limits and not role.owns(kind):
                        self.seen["offer under a limit"] += 1
                        assert role.consumed_or_offered(kind.name) <= role.limits[kind.name]

    def check(self):
        cluster = self.world.cluster
        audit.check(self.world.ledger)
        for agent in cluster.agents.values():
            work = [*agent.tasks.values(), *agent.executors.values()]
            assert Resources.sum(item.resources for item in work) == Resources.sum(
                agent.ledger.allocated.values()
            )
            resizes = [op.withheld.before for op in agent.operations.values() if op.withheld]
            assert (
                Resources.sum([*resizes, *map(unshared, agent.terminating.values())])
                == agent.ledger.withheld
            )
            self.seen.update(
                {"tasks": len(work), "resizes": len(resizes), "shared": bool(agent.ledger.shared)}
            )
        assert {o for f in self.world.frameworks for o in f.offers} == set(cluster.offers)
        live = Counter(
            t.message.state for agent in cluster.agents.values() for t in agent.tasks.values()
        )
        for state in ("TASK_STAGING", "TASK_RUNNING"):
            assert cluster.stats.task_states[state] == live[state]

    def check_nobody_eager_waits(self):
        """Looks at every agent, as the allocator must not have to."""
        selector = self.world.allocator.selector
        for agent in self.world.ledger.agents.values():
            if (
                agent.open
                and agent.available
                and not self.world.owners.liveness.holds_back_offers()
            ):
                selector.open(agent)
                assert selector.first_eager() is None

    def check_agents_agree(self):
        for model in self.world.agents:
            agent = self.world.cluster.agents[model.id]
            assert agent.ledger.total == model.total
            assert (agent.operations, agent.terminating) == ({}, {})
            live = [
                key
                for key, task in agent.tasks.items()
                if task.message.state not in TERMINAL_TASK_STATES
            ]
            assert sorted(live) == sorted(model.running())
            assert set(agent.executors) == set(model.executors)


def play(seed, steps=300):
    game = Play(seed)
    for _ in range(steps):
        game.step()
        game.check()
        game.check_nobody_eager_waits()
    game.heal()
    game.check()
    game.check_agents_agree()
    return game.seen + Counter(preempted=len(game.world.preempted()))


def test_the_books_stay_right():
    seen = sum(map(play, range(16)), Counter())
    assert seen.keys() >= {"tasks", "resizes", "shared", "offer under a limit", "preempted"}
