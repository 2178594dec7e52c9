"""The real master and the real job queue, joined in one process on a virtual clock.

Both cores are driven through their usual entrances, and talk through the same `QueueSession` as
on a server. Only their shells are replaced: messages and commits take no time, nothing fails, and
what is stored is thrown away. The agents do no more than register and report the ends of tasks.

Traces span months, so no time may pass in small steps. Agents are therefore never pinged, and a
core is ticked only when it has had an event or its deadline has come.
"""

import dataclasses
import itertools
import signal
from collections.abc import Callable, Collection
from typing import NamedTuple, cast

from msgspec.structs import replace

from runrig._internal.agent.core.statuses import NO_SANDBOX
from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL
from runrig._internal.base.errors import Refusal
from runrig._internal.jobs.api import Submission
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.master import Master
from runrig._internal.master.core.settings import MasterSettings
from runrig._internal.master.transports.queue_session import QueueSession
from runrig._internal.net.link import messages
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.messages import Committed, HistoryWritten, QueueEvent
from runrig._internal.queue.core.model.state import QueueBounds, QueueSettings
from runrig._internal.queue.core.requests import admission
from runrig._internal.queue.history_store import HistoryStore
from runrig._internal.resources import to_wire
from runrig._internal.simulation.replay.scenario import Scenario
from runrig._internal.simulation.traces.jobs import MAX_JOBS
from runrig.wire import master, mesos

_EPOCH = 1_000_000.0  # The cores' time at the replay's 0, since they may take a time of 0 for none.
_NEVER_SECONDS = 1e15
_SUCCEEDED = mesos.JobTaskEnd(0, output=NO_SANDBOX)
_TERMINATED = mesos.JobTaskEnd(signal.SIGTERM.value, output=NO_SANDBOX)


class VirtualTask(NamedTuple):
    """A task that has been launched on an agent."""

    job_id: int
    link: int
    framework_id: str
    task_id: mesos.TaskID
    agent_id: mesos.AgentID


class VirtualCluster:
    """A master, its queue and its agents. Times are in seconds from its start.

    A task runs from `on_launch` until it is given to `finish`, or until `on_kill` says that the
    master or the queue has ended it.
    """

    def __init__(
        self,
        scenario: Scenario,
        on_launch: Callable[[VirtualTask], None],
        on_kill: Callable[[VirtualTask], None],
    ) -> None:
        """Start the cluster. Raise a Refusal if the master refuses the roles' settings."""
        self._on_launch, self._on_kill = on_launch, on_kill
        self._now = _EPOCH
        self._tasks: dict[str, VirtualTask] = {}  # By task id.
        self._users: dict[str, str] = {}  # A trace's names need not be fit for Unix users.
        self._uuids = itertools.count(1)
        info = mesos.MasterInfo("replay", 0, 5050)
        self._master = Master(_master_settings(scenario), info, {}, self._now)
        self._session = QueueSession(self._master)
        # A trace may have more jobs waiting than a real queue would take.
        bounds = QueueBounds(unfinished_jobs=MAX_JOBS, spec_bytes=2**40)
        settings = QueueSettings(1, QUEUE_PRINCIPAL, bounds)
        self._history = HistoryStore(None)  # It stays empty, since nobody asks about ended jobs.
        self._queue = JobQueue(settings, {}, self._now, self._history)
        self._master_has_events = self._queue_has_events = True
        self._add_agents(scenario)
        self._set_quotas(scenario)

    def close(self) -> None:
        self._history.close()

    def set_time(self, seconds: float) -> None:
        self._now = _EPOCH + seconds
        self._master.set_time(self._now)

    def next_deadline(self) -> float:
        """Return when `settle` is next due, if nothing is submitted or finishes first."""
        parts = self._master, self._session, self._queue
        return min(part.next_deadline() for part in parts) - _EPOCH

    def define(self, roles: Collection[str]) -> None:
        """Define those of the roles that the queue would refuse as mistyped, or as unknown."""
        while unknown := [role for role in roles if not self._is_accepted(role)]:
            update = master.Call.UpdateWeights(tuple(mesos.WeightInfo(1, role) for role in unknown))
            self._operate(master.Call("UPDATE_WEIGHTS", update_weights=update))

    def _is_accepted(self, role: str) -> bool:
        try:
            admission.check_defined(self._queue.state, role)
        except Refusal:
            return False
        return True

    def submit(self, spec: Spec, user: str) -> int:
        """Give the queue a job, and return its id. Raises a Refusal."""
        job_id = self._queue.state.meta.next_job
        self._queue.submit(
            Submission(jobs=(spec,)), self._unix_name(user), lambda _: None, self._now
        )
        self._queue_has_events = True
        return job_id

    def finish(self, task: VirtualTask) -> None:
        self._report_end(task, "TASK_FINISHED")

    def settle(self) -> None:
        """Let the queue and the master answer each other, until neither has more to do now."""
        queue, session, now = self._queue, self._session, self._now
        while True:
            while message := session.poll(now):
                queue.handle(cast(QueueEvent, message), now)  # Only a server posts others.
                self._queue_has_events = True
            if self._queue_has_events or queue.next_deadline() <= now:
                self._tick_queue()
            elif session.has_calls_to_make:
                session.make_calls()
                self._master_has_events = True
            elif self._master_has_events or self._master.next_deadline() <= now:
                self._tick_master()
            else:
                return

    def _tick_queue(self) -> None:
        queue, now = self._queue, self._now
        effects = queue.tick(now)
        self._queue_has_events = bool(effects.writes or effects.history_rows)
        if effects.writes:
            queue.handle(Committed(None), now)
        if effects.history_rows:
            queue.handle(HistoryWritten(None), now)
        if effects.subscribe:
            self._session.subscribe(effects.subscribe)
        if effects.calls:
            self._session.call(effects.calls)
        if effects.subscribe or effects.calls:
            self._master_has_events = True

    def _tick_master(self) -> None:
        self._master.tick()
        outbox = self._master.take_effects()
        self._master_has_events = bool(outbox.commits)
        for commit in outbox.commits:
            self._master.commit_done(commit, None)
        for link, orders in outbox.orders.items():
            for order in orders:
                self._handle_order(link, order)
        outbox.deliver()

    # The operator

    def _add_agents(self, scenario: Scenario) -> None:
        total = to_wire(scenario.agent_resources())
        for number in range(scenario.agents):
            info = mesos.AgentInfo(f"agent-{number}", 5051, total)
            register = messages.Register(info, "127.0.0.1", total, runs_jobs=True)
            self._master.agent_messages(self._master.link_opened(ANYONE), [register])
        self.settle()

    def _set_quotas(self, scenario: Scenario) -> None:
        configs = []
        for role, quota in scenario.effective_quotas().items():
            policy = replace(
                quota.policy, members=tuple(map(self._unix_name, quota.policy.members))
            )
            configs.append(quota._replace(policy=policy).to_wire(role))
        if configs:
            update = master.Call.UpdateQuota(True, tuple(configs))
            self._operate(master.Call("UPDATE_QUOTA", update_quota=update))

    def _operate(self, call: master.Call) -> None:
        """Make an operator's call. Raises a Refusal."""
        answers: list[Refusal | None] = []
        self._master.operator_call(ANYONE, call, answers.append)
        self._master_has_events = True
        self.settle()
        if refusal := answers[0]:
            raise refusal

    def _unix_name(self, user: str) -> str:
        return self._users.setdefault(user, f"user{len(self._users)}")

    # The agents

    def _handle_order(self, link: int, order: messages.ToAgent) -> None:
        match order:
            case messages.LaunchTasks(framework, infos):
                assert framework.id
                for info in infos:
                    job_id = self._queue.state.runs[info.task_id.value].job.id
                    task = VirtualTask(
                        job_id, link, framework.id.value, info.task_id, info.agent_id
                    )
                    self._tasks[info.task_id.value] = task
                    self._on_launch(task)
            case messages.Kill(_, task_id) if task_id in self._tasks:
                self._kill(self._tasks[task_id], None)
            case messages.Preempt(_, task_id) if task_id in self._tasks:
                self._kill(self._tasks[task_id], "REASON_CONTAINER_PREEMPTED")

    def _kill(self, task: VirtualTask, reason: mesos.TaskStatusReason | None) -> None:
        self._report_end(task, "TASK_KILLED", reason)
        self._on_kill(task)

    def _report_end(
        self,
        task: VirtualTask,
        state: mesos.TaskState,
        reason: mesos.TaskStatusReason | None = None,
    ) -> None:
        """Send the task's only status. TASK_RUNNING would change nothing that is decided."""
        del self._tasks[task.task_id.value]
        status = mesos.TaskStatus(
            task.task_id,
            state,
            source="SOURCE_EXECUTOR",
            reason=reason,
            agent_id=task.agent_id,
            timestamp=self._now,
            uuid=next(self._uuids).to_bytes(16),
            job_end=_SUCCEEDED if state == "TASK_FINISHED" else _TERMINATED,
        )
        update = messages.StatusUpdate(task.framework_id, status, state)
        self._master.agent_messages(task.link, [update])
        self._master_has_events = True


def _master_settings(scenario: Scenario) -> MasterSettings:
    return dataclasses.replace(
        MasterConfig(registry="in_memory").core_settings(),
        weights=scenario.weights,
        offer_hold=scenario.offer_hold,
        usage_half_life=scenario.usage_half_life,
        preemption=scenario.preemption,
        agent_ping_timeout=_NEVER_SECONDS,
        registry_gc_interval=_NEVER_SECONDS,
        stores_usage=False,
    )
