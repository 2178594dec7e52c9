"""What running tasks really use, as their agents report it.

The latest report of each task is kept for readers, and passed on if the task is the job queue's.
Reports have totals, and what is new in them goes to the usage meter, to be shown beside what was
held. No offer depends on any of this.
"""

from collections import defaultdict
from collections.abc import Iterable

from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import Agent, Task, is_queue
from runrig._internal.master.core.state.snapshots import MeasuredUse
from runrig._internal.master.core.work.idle_gpus import IdleGpuRule
from runrig._internal.net.link import messages
from runrig._internal.resources.use import UseSum, totals_of
from runrig._internal.scheduling.ledger import Ledger
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig.wire import mesos

_SHORTEST_INTERVAL = 2.0
# The most that the whole cluster reports in a second.
_AGENTS_PER_SECOND, _TASKS_PER_SECOND = 200, 1000


def report_interval(context: Context, agents: AgentRegistry) -> float:
    """Return the seconds between an agent's reports, which bound the cost to the master."""
    return max(
        _SHORTEST_INTERVAL,
        len(agents.registered) / _AGENTS_PER_SECOND,
        context.stats.task_states["TASK_RUNNING"] / _TASKS_PER_SECOND,
    )


class UseReports:
    """Owns what is known of the use of the tasks that hold resources."""

    def __init__(
        self, context: Context, ledger: Ledger, preemptor: Preemptor, agents: AgentRegistry
    ) -> None:
        self._context = context
        self._meter = ledger.usage
        self._agents = agents
        self._idle_rule = IdleGpuRule(context, ledger.roles, preemptor)
        self.tasks: dict[Task, MeasuredUse] = {}
        self.flagged: dict[Task, MeasuredUse] = {}  # Those of them whose GPUs are idle.
        self.by_role: defaultdict[str, UseSum] = defaultdict(UseSum)  # Without sub-roles.

    def receive(self, agent: Agent, report: messages.UseReport) -> None:
        interval = report_interval(self._context, self._agents)
        for entry in report.tasks:
            task, use = agent.tasks.get((entry.framework_id, entry.task_id)), entry.use
            if task is None or not task.resources:
                continue
            self.count(task, use)
            self._drop(task)
            gpus, flag = task.resources.scalars.get("gpus", 0) // 1000, None
            if gpus:
                flag = self._idle_rule.apply(task, use.gpu_idle_seconds or 0.0, interval)
            self.tasks[task] = measured = MeasuredUse(use, gpus, flag)
            self.by_role[task.role].add(use, gpus)
            if flag:
                self.flagged[task] = measured
            if is_queue(task.framework.info):
                self._context.outbox.changes.use[entry.task_id] = use, flag

    def count(self, task: Task, use: mesos.TaskUse) -> None:
        """Give the meter what is new in a task's totals. They can fall when its agent restarts."""
        old = task.counted_use or {}
        totals = {name: max(total, old.get(name, 0.0)) for name, total in totals_of(use).items()}
        task.counted_use = old | totals
        used = {name: 1000 * (total - old.get(name, 0.0)) for name, total in totals.items()}
        self._meter.add_use(task.role, task.owner, used)

    def adopt(self, agent: Agent, reported: Iterable[messages.MeasuredTask]) -> None:
        """Note what a registering agent had reported before, so that it is not counted twice."""
        for entry in reported:
            task = agent.tasks.get((entry.framework_id, entry.task_id))
            if task and task.counted_use is None:
                task.counted_use = totals_of(entry.use)

    def forget(self, task: Task) -> None:
        """Drop the figures of a task whose resources are being freed."""
        self._idle_rule.clear(task)
        self._drop(task)

    def _drop(self, task: Task) -> None:
        if measured := self.tasks.pop(task, None):
            self.flagged.pop(task, None)
            self.by_role[task.role].add(measured.use, measured.gpus, -1)
            if not self.by_role[task.role]:
                del self.by_role[task.role]
