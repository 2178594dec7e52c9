"""Random jobs, frameworks, settings and crashes: no start passes a limit or a spent budget.

Each start is judged as its agent gets it, from a record that is kept apart from the master's.
"""

import contextlib
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.net.link import messages
from runrig._internal.queue.core import audit as queue_audit
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.queue.core.scheduling import feasibility
from runrig._internal.resources import from_wire
from runrig._internal.scheduling import audit
from runrig.wire.states import TERMINAL_TASK_STATES
from tests.jobs.rig import Rig
from tests.jobs.test_limits import set_role
from tests.support.builders import launch, scalars

AGENTS = {
    "cpus:4;mem:8192;gpus:2;ports:[31000-31100]": ["a100", "a100", "h100"],
    "cpus:2;cpus(ml):2;mem:4096;ports:[31000-31100]": [None],
}
ROLES, USERS, PERIOD = ["ml", "ml/a", "ml/a", "ml/a", "other"], ["ann", "bob", "cat"], 200


@dataclass
class Start:
    role: str
    user: str
    amounts: Counter
    began: float
    ended: float | None = None

    def is_under(self, role, user):
        return f"{self.role}/".startswith(f"{role}/") and user in (None, self.user)


class Referee:
    """Judges each start on the agents that it watches, by the roles' `settings`."""

    def __init__(self, rig):
        self.rig = rig
        self.starts, self.settings, self.budget_began = {}, {}, {}

    def note_budget(self, role):
        if self.settings[role]["budget"] or self.settings[role]["user_budget"]:
            self.budget_began.setdefault(role, self.rig.now)
        else:
            self.budget_began.pop(role, None)

    def start_of(self, role, user, scalars, model):
        amounts = Counter(scalars)
        amounts[f"gpus:{model}"] = amounts["gpus"]
        return Start(role, user, amounts, self.rig.now)

    def watch(self, agent, model):
        obey, finish = agent.obey, agent.finish

        def obeying(order):
            for info in order.tasks if isinstance(order, messages.LaunchTasks) else ():
                role = info.resources[0].allocation_info.role
                user = info.command.user or order.framework.user
                start = self.start_of(role, user, from_wire(info.resources).scalars, model)
                self.judge(start)
                self.starts[order.framework.id.value, info.task_id.value] = start
            obey(order)

        def finishing(key, state, **fields):
            if state in TERMINAL_TASK_STATES:
                self.starts[key].ended = self.rig.now
            finish(key, state, **{"timestamp": self.rig.now} | fields)

        agent.obey, agent.finish = obeying, finishing

    def judge(self, new):
        for role, settings in self.settings.items():
            if new.is_under(role, None):
                for setting, user in (("limits", None), ("user_limits", new.user)):
                    running = [s for s in self.starts.values() if not s.ended]
                    held = sum((s.amounts for s in running if s.is_under(role, user)), new.amounts)
                    for name, limit in settings[setting].items():
                        assert not new.amounts[name] or held[name] <= limit * 1000, (role, setting)
                for setting, user in (("budget", None), ("user_budget", new.user)):
                    for name, budget in settings[setting].items():
                        assert self.spent(role, user, name) < budget * 1000 + 1, (role, setting)

    def spent(self, role, user, name):
        now = self.rig.now
        began = now - (now - self.budget_began[role]) % PERIOD
        return sum(
            start.amounts[name] * max(0, (start.ended or now) - max(start.began, began))
            for start in self.starts.values()
            if start.is_under(role, user)
        )


class Scene(Referee):
    def __init__(self, seed):
        self.random = random.Random(seed)
        super().__init__(rig := Rig(preemption="on", preemption_grace=3.0))
        for resources, models in AGENTS.items():
            for model in models:
                self.watch(rig.world.agent(resources, f"gpu_model:{model}" if model else ""), model)
        rig.world.quota("other", {"cpus": 4})
        self.frameworks = [
            rig.world.framework(role, user="ann", capabilities=["GPU_RESOURCES"])
            for role in ("ml", "ml/a")
        ]
        for role in ("ml", "ml/a"):
            self.change_settings(role)
        if seed % 2:  # The queue is then offered much at once, for several users.
            for framework in self.frameworks:
                framework.call("SUPPRESS")
                framework.answer(framework.held(), refuse=0)

    def step(self):
        actions = {
            self.submit: 6,
            self.end_a_task: 8,
            self.use_an_offer: 4,
            self.wait: 5,
            self.change_settings: 1,
            self.stall_the_disk: 1,
            self.rig.finish_commit: 3,
            self.rig.restart: 0.4,
            self.fail_over: 0.4,
        }
        self.random.choices(list(actions), list(actions.values()))[0]()
        self.rig.settle()
        audit.check(self.rig.world.ledger)
        queue_audit.check(self.rig.queue)

    def change_settings(self, role=None):
        choice = self.random.choice
        role = role or choice(["ml", "ml/a"])
        self.settings[role] = settings = {
            "limits": choice([{}, {"gpus:a100": 2}, {"gpus:a100": 1, "gpus": 3}]),
            "user_limits": choice([{}, {"gpus": 2}, {"cpus": 3}, {"gpus:a100": 1, "cpus": 4}]),
            "budget": choice([{}, {}, {"cpus": 500}, {"gpus:a100": 100}]),
            "user_budget": choice([{}, {}, {"cpus": 150}, {"gpus": 60}]),
        }
        self.note_budget(role)
        set_role(self.rig, role, period=PERIOD, **settings)

    def submit(self):
        choice = self.random.choice
        spec = {"role": choice(ROLES), "cpus": choice([0.5, 1, 2]), "priority": choice([0, 1, 2])}
        spec |= choice([{}, {"array": "1-9"}, {"nodes": 2}, {"array": "1-5", "time": "30s"}])
        spec |= choice([{}, {}, {"gpus": 1}, {"gpus": 2}, {"gpus": "a100:1"}])
        # An operator's priority can put a user who is at a limit first in line.
        who = Requester(choice(USERS), is_operator=choice([True, False]))
        submission = api.Submission(jobs=[Spec(command=("work",), mem="64M", **spec)])
        with contextlib.suppress(Refusal):
            self.rig.core.submit(submission, who.user, lambda _: None, self.rig.now, who)

    def end_a_task(self):
        if running := self.rig.running():
            self.rig.exit(self.random.choice(running))

    def use_an_offer(self):
        framework = self.random.choice(self.frameworks)
        for offer in framework.held():
            amounts = {"cpus": 1, "mem": 64} | self.random.choice([{}, {"gpus": 1}])
            tasks = [framework.task(offer, scalars(**amounts)) for _ in range(2)]
            framework.answer([offer], launch(*tasks), refuse=20)

    def wait(self):
        self.rig.advance(self.random.choice([0.3, 2, 7, 31]))

    def stall_the_disk(self):
        self.rig.slow_disk = not self.rig.slow_disk
        self.rig.finish_commit()

    def fail_over(self):
        self.rig.advance(1)  # For a checkpoint, since a model agent forgets its ended tasks.
        self.rig.restart_master()
        for framework in self.frameworks:
            framework.subscribe()

    def drain(self):
        """End tasks and let periods turn, and return the jobs that could start but are stuck."""
        rig = self.rig
        rig.slow_disk = False
        rig.finish_commit()
        for framework in self.frameworks:
            framework.call("SUPPRESS")
            framework.answer(framework.held())
        for _ in range(200):
            while running := rig.running():
                rig.exit(running[0])
            specs = (job.spec for job in rig.queue.unfinished.values())
            if not (left := [s for s in specs if not feasibility.obstacle(rig.queue.inventory, s)]):
                break
            rig.advance(PERIOD / 10)
        return left


@pytest.mark.parametrize("seed", range(8))
def test_no_start_passes_a_limit_or_a_spent_budget(seed):
    scene = Scene(seed)
    for _ in range(100):
        scene.step()
    assert len(scene.starts) > 5
    assert not scene.drain()
