"""Random jobs under every rule at once, on a small cluster where guarantees are often won back.

Beside what `Referee` asks of each start, a cluster that is left alone must come to rest: with no
task preempted again and again or for nothing, no offer going round, and no job kept from free room.
"""

import contextlib
import random
from collections import Counter

from runrig._internal.base.errors import Refusal
from runrig._internal.queue.core import audit as queue_audit
from runrig._internal.queue.core.scheduling import feasibility
from runrig._internal.resources import from_wire
from runrig._internal.scheduling import audit
from tests.jobs.test_limit_properties import PERIOD, Referee
from tests.preemption.lab import OPERATOR, Lab

MODELS = ["a100", "h100", None]
USERS = ["ann", "ann", "bob", "bob", OPERATOR]


class History(Referee):
    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        super().__init__(Lab(machine("a100"), preemption_round_limit=0.1))
        self.models = {self.rig.agents[0]: "a100"}
        for model in chance.choices(MODELS, k=chance.randint(0, 2)):
            self.models[self.rig.world.agent(*machine(model))] = model
        for agent, model in self.models.items():
            self.watch(agent, model)
        cpus = len(self.models) * chance.choice([2, 3])
        self.guarantees = chance.choice([{"cpus": cpus}, {"gpus": 2}, {"cpus": cpus, "gpus": 2}])
        self.change_settings()

    def change_settings(self):
        choice = self.random.choice
        self.members = choice([[], [], [], ["ann"]])
        self.settings["ml"] = settings = {
            "limits": choice([{}, {}, {"gpus:a100": 1}]),
            "user_limits": choice([{}, {}, {"gpus": 1}, {"cpus": 3}, {"gpus:a100": 1, "cpus": 4}]),
            "budget": choice([{}, {}, {}, {"gpus:a100": 100}]),
            "user_budget": choice([{}, {}, {}, {"cpus": 150}]),
        }
        self.note_budget("ml")
        given = {key: amounts for key, amounts in settings.items() if amounts}
        given |= {"members": self.members, "budget_period_seconds": PERIOD}
        self.rig.role("ml", self.guarantees, **given)

    def judge(self, new):
        super().judge(new)
        if self.members and new.user != OPERATOR:
            assert new.is_under("ml", None) == (new.user in self.members)

    def step(self):
        actions = {
            self.submit: 9,
            self.end_a_task: 3,
            self.change_settings: 1,
            self.fail_over: 0.4,
            self.leave_alone: 1,
        }
        self.random.choices(list(actions), list(actions.values()))[0]()
        if self.rig.asked() and self.random.random() < 0.5:
            self.leave_alone()
        audit.check(self.rig.world.ledger)
        queue_audit.check(self.rig.queue)

    def submit(self):
        choice = self.random.choice
        spec = {"cpus": choice([1, 1, 2, 3]), "priority": choice([0, 0, 1, 2])}
        spec |= choice([{}, {}, {"tasks": 2}, {"tasks": 4}, {"nodes": 2}])
        spec |= choice([{}, {}, {}, {"gpus": 1}, {"gpus": 1}, {"gpus": 2}, {"gpus": "a100:1"}])
        with contextlib.suppress(Refusal):
            self.rig.add(choice(USERS), role=choice(["ml", "ml", "ml/a", "guest"]), **spec)

    def end_a_task(self):
        if running := self.rig.running():
            self.rig.exit(self.random.choice(running))

    def fail_over(self):
        self.rig.advance(1)  # For a checkpoint, since a model agent forgets its ended tasks.
        self.rig.restart_master()

    def leave_alone(self):
        lab = self.rig
        budgets = lab.world.ledger.usage.spent_version
        running, preempted = self.tasks_by_job(), set(lab.world.preempted())
        lab.advance(40)
        calls = len(lab.sent)
        lab.advance(20)
        victims = Counter(t.rpartition(".")[0] for t in set(lab.world.preempted()) - preempted)
        assert max(victims.values(), default=0) <= 2, "preempted again and again"
        if budgets == lab.world.ledger.usage.spent_version:
            assert not victims or self.tasks_by_job() - running, "preempted for nothing"
            assert len(lab.sent) < calls + 10, "an offer goes round"
            waiting = [job.spec for job in lab.queue.unfinished.values() if job.startable]
            assert not (waiting and all(map(self.could_start, waiting))), "kept from free room"

    def tasks_by_job(self):
        return Counter(task.partition(".")[0] for task in self.rig.running())

    def could_start(self, spec):
        """Return whether one agent has room for the job, and every rule allows it there."""
        shape = spec.shape
        for agent, model in self.models.items():
            free = Counter(agent.total.scalars)
            for key in agent.running():
                free.subtract(from_wire(agent.tasks[key].resources).scalars)
            need = Counter(shape.quantities)
            margin = Counter(cpus=0 if need["gpus"] else free["gpus"])
            if need + margin <= free and {model}.issuperset(shape.gpu_models) and not shape.nodes:
                with contextlib.suppress(AssertionError):
                    self.judge(self.start_of(spec.role, spec.user, need, model))
                    return True
        return False

    def drain(self):
        """End tasks and let periods turn, and return the jobs that may start but are stuck."""
        lab = self.rig
        for _ in range(100):
            while running := lab.running():
                lab.exit(running[0])
            specs = (job.spec for job in lab.queue.unfinished.values() if not job.barred)
            if not (left := [s for s in specs if not feasibility.obstacle(lab.queue.inventory, s)]):
                break
            lab.advance(PERIOD / 4)
        return left


def machine(model):
    resources = "cpus:4;mem:8192;ports:[31000-31100]"
    return (f"{resources};gpus:2", f"gpu_model:{model}") if model else (resources, "")


def play(seed):
    history = History(seed)
    for _ in range(16):
        history.step()
    history.leave_alone()
    assert not history.drain(), seed
    return len(history.rig.world.preempted())


def test_all_rules_hold_together_and_the_cluster_comes_to_rest():
    assert sum(map(play, range(40))) > 20
