"""The queue's account of user limits, model limits and spent budgets.

The master makes an offer for one user's request, within that user's limits. But the queue fills it
with whichever task is first in line, so it must know who else may start. It counts its own
attempts, which the master learns of only later. The master sends what users' own frameworks hold,
and which budgets are spent, ahead of any offer, and checks each launch again.
"""

from collections.abc import Iterable, Mapping

from runrig._internal.queue.core.model.inventory import Agent, Inventory
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.records import Shape
from runrig._internal.resources import Quantities, gpus, quantities
from runrig._internal.scheduling.holdings import (
    HeldBy,
    Holder,
    Holdings,
    PassedLimit,
    limits_on,
    passed_limit,
)
from runrig._internal.scheduling.usage.budgets import SpentBudget
from runrig._internal.scheduling.usage.meter import binding_budget


class Limits:
    """What counts under each user limit and model limit, and the budgets that are spent."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.in_frameworks: dict[Holder, Quantities] = {}
        self.refused: set[tuple[str, str]] = set()  # Roles and users whom the master just refused.
        self._spent: dict[Holder, SpentBudget] = {}
        self._counted_for: object = None  # Which roles had which kinds of limit, when last counted.
        self._in_runs = Holdings()
        self._amounts: dict[str, Quantities] = {}  # What each run counts as, by task id.
        self._runs: dict[Holder, dict[str, Run]] = {}

    def __bool__(self) -> bool:
        """Return whether it could keep anything from starting."""
        return bool(self._inventory.roles.with_holdings or self._spent or self.refused)

    def copy(self) -> "Limits":
        """Return an account of the same runs, which can be changed apart from this one."""
        other = Limits(self._inventory)
        other.in_frameworks, other._spent = self.in_frameworks, self._spent
        counted = {name: run for runs in self._runs.values() for name, run in runs.items()}
        for run in counted.values():
            other.add(run)
        return other

    # Changes

    def add(self, run: Run) -> None:
        """Count an attempt that has begun."""
        if self._inventory.roles.with_holdings:
            agent = self._inventory.agents.get(run.attempt.agent_id)
            self._amounts[run.task_id] = counted_on(
                run.attempt.quantities, run.job.spec.shape, agent
            )
            for holder in self._count(run, 1):
                self._runs.setdefault(holder, {})[run.task_id] = run

    def remove(self, run: Run) -> None:
        """Undo `add`."""
        if self._amounts and run.task_id in self._amounts:
            for holder in self._count(run, -1):
                del self._runs[holder][run.task_id]
                if not self._runs[holder]:
                    del self._runs[holder]
            del self._amounts[run.task_id]

    def recount(self, runs: Iterable[Run]) -> None:
        """Count some runs again, since their agents' models may be new."""
        for run in runs if self._amounts else ():
            self.remove(run)
            self.add(run)

    def quotas_changed(self, spent: Iterable[SpentBudget], runs: Iterable[Run]) -> None:
        """Take the spent budgets, and count all runs again if a role has gained or lost limits."""
        self._spent = {(budget.role, budget.user): budget for budget in spent}
        roles = map(self._inventory.roles.by_name.__getitem__, self._inventory.roles.with_holdings)
        kinds = {(role.name, bool(role.user_limits), bool(role.model_limits)) for role in roles}
        if kinds != self._counted_for:
            self._counted_for, self._in_runs, self._amounts, self._runs = kinds, Holdings(), {}, {}
            for run in runs:
                self.add(run)

    def _count(self, run: Run, sign: int) -> list[Holder]:
        role, user = self._inventory.roles.nearest(run.attempt.role), run.job.spec.user
        self._in_runs.count(role, user, self._amounts[run.task_id], sign)
        return [holder for holder, _ in limits_on(role, user)]

    # Questions

    def held(self, role: str, user: str | None) -> Quantities:
        """Return what a `Holder` has, in jobs and in frameworks."""
        in_runs, in_frameworks = self._in_runs.of(role, user), self.in_frameworks.get((role, user))
        return quantities.total(in_runs, in_frameworks) if in_frameworks else in_runs

    def runs_of(self, holder: Holder, name: str) -> list[Run]:
        """Return the attempts that count under one limit of a holder."""
        runs = self._runs.get(holder, {})
        return [run for task_id, run in runs.items() if name in self._amounts[task_id]]

    def spent_budget(self, job_class: SchedulingClass) -> SpentBudget | None:
        """Return the spent budget that keeps the class from starting, if there is one."""
        if not self._spent:
            return None
        return self.spent_for(job_class.role, job_class.key.user)

    def spent_for(self, role: str, user: str) -> SpentBudget | None:
        return binding_budget(self._spent, role, user)

    def is_stopped(self, job_class: SchedulingClass) -> bool:
        """Return whether the class may start nothing at all, however small."""
        is_refused = (job_class.role, job_class.key.user) in self.refused
        return is_refused or self.spent_budget(job_class) is not None

    def passed_with(self, job_class: SchedulingClass, amounts: Quantities) -> PassedLimit | None:
        """Return the limit that tasks of the class would pass, if they took `amounts` now."""
        role = self._inventory.roles.nearest(job_class.role)
        return passed_limit(role, job_class.key.user, amounts, self.held)

    def passed_by(self, job_class: SchedulingClass) -> PassedLimit | None:
        """Return a limit that the class's next task or gang would pass now, on whichever agents."""
        key = job_class.key
        return passed_anywhere(self._inventory, key.shape, job_class.role, key.user, self.held)


def passed_anywhere(
    inventory: Inventory,
    shape: Shape,
    role_name: str,
    user: str,
    held_by: HeldBy,
    *,
    on_new_agents: bool = False,
) -> PassedLimit | None:
    """Return a limit that one task or gang would pass, on whichever agents could hold it.

    With `on_new_agents` those are not the known ones, but any that it would accept.
    """
    if not inventory.roles.with_holdings:
        return None
    role = inventory.roles.nearest(role_name)
    with_volumes = inventory.feasible(shape, role_name) if shape.volumes else ()
    need = counted_on(shape.quantities, shape, next(iter(with_volumes), None))
    if passed := passed_limit(role, user, quantities.times(need, shape.width), held_by):
        return passed
    if not shape.amounts.gpus:
        return None
    agents_by_models: Mapping[tuple[str, ...], int]
    if on_new_agents:
        agents_by_models = {(model,): shape.width for model in shape.gpu_models}
    else:
        agents_by_models = inventory.feasible_by_models(shape, role_name)
    taken: Quantities = {}
    missing = shape.width
    for models, agents in agents_by_models.items():
        each = gpus.with_models(shape.quantities, models)
        for _ in range(min(agents, missing)):
            if found := passed_limit(role, user, quantities.total(taken, each), held_by):
                passed = passed or found
                break
            quantities.add(taken, each)
            missing -= 1
    return passed if missing else None


def counted_on(amounts: Quantities, shape: Shape, agent: Agent | None) -> Quantities:
    """Return what a task counts as on an agent, as the master has it: with models and volumes."""
    if agent is None:
        return amounts
    if shape.volumes:
        sizes = [volume.size for volume in map(agent.volume, shape.volumes) if volume]
        amounts = quantities.total(amounts, *({"disk": size} for size in sizes if size))
    return gpus.with_models(amounts, gpus.models_of(agent.info)) if "gpus" in amounts else amounts
