"""Turning the measurements of containers into their tasks' use, and reporting that to the master.

The master says how often it wants reports, which is more seldom in a large cluster. Each has totals
since the task's start, so a lost one costs nothing. A task's last status has its final totals.
"""

import math
from collections.abc import Iterable, Mapping

from runrig._internal.agent.container_types import GpuMeasurement, Measurement
from runrig._internal.agent.core.container import Container
from runrig._internal.agent.core.context import Context
from runrig._internal.agent.core.framework import Executor, Task
from runrig._internal.agent.core.use_meter import UseMeter
from runrig._internal.net.link import messages
from runrig._internal.resources import from_wire
from runrig._internal.resources.use import UseSum

_YOUNGEST_SECONDS = 0.5  # A rate over less time says little.
_CHECKPOINT_SECONDS = 60.0
_SLACK_SECONDS = 0.5  # So that a report is not put off by a whole measurement.


class UseReporter:
    """Keeps the meters of all running tasks."""

    def __init__(self, context: Context, containers: Mapping[str, Container]) -> None:
        self._context = context
        self._containers = containers
        self.interval: float | None = None  # None until the master asks. An older one never does.
        self._last: dict[str, tuple[float, float | None]] = {}  # When, and its CPU time by then.
        self._reported_at = -math.inf
        self._checkpointed_at: float | None = None

    def unmeasured_since(self, now: float) -> dict[str, float]:
        """Return the ids of the containers to measure, each with when its last measurement was."""
        return {
            container.id: self._last.get(container.id, (container.started_at,))[0]
            for container in self._containers.values()
            if isinstance(container, Executor)
            and container.pid
            and container.started_at is not None
            and now - container.started_at >= _YOUNGEST_SECONDS
        }

    def total(self) -> UseSum:
        """Return what all running tasks use."""
        total = UseSum()
        for container_id in self._last:
            executor = self._containers.get(container_id)
            for task in executor.live_tasks if isinstance(executor, Executor) else ():
                if task.meter:
                    gpus = from_wire(task.info.resources).scalars.get("gpus", 0) // 1000
                    total.add(task.meter.use, gpus)
        return total

    def on_measured(self, measurements: Mapping[str, Measurement], at: float) -> None:
        self._last = {key: last for key, last in self._last.items() if key in self._containers}
        tasks: list[Task] = []
        for container_id, measurement in measurements.items():
            if isinstance(executor := self._containers.get(container_id), Executor):
                tasks += self._divide(executor, measurement, at)
        if self.interval is not None and at >= self._reported_at + self.interval - _SLACK_SECONDS:
            self._reported_at = at
            self._report(tasks)
        if self._checkpointed_at is None:
            self._checkpointed_at = at
        elif at >= self._checkpointed_at + _CHECKPOINT_SECONDS:
            self._checkpointed_at = at
            for task in tasks:
                task.note_change()

    def _divide(self, executor: Executor, measurement: Measurement, at: float) -> list[Task]:
        """Give a container's tasks their parts of it, by what each holds, and return them.

        Only a custom executor has several.
        """
        tasks = [task for task in executor.live_tasks if not task.queued]
        seconds, cpu_seconds, cpus = self._advance(executor, tasks, measurement.cpu_seconds, at)
        held = [from_wire(task.info.resources).scalars for task in tasks]
        parts = (
            _fractions([each.get(name, 0) for each in held]) for name in ("cpus", "mem", "gpus")
        )
        utilization, gpu_memory = measurement.gpus or GpuMeasurement()
        for task, scalars, of_cpus, of_mem, of_gpus in zip(tasks, held, *parts, strict=True):
            part = Measurement(
                _times(cpu_seconds, of_cpus),
                _times(measurement.memory, of_mem),
                GpuMeasurement(utilization, _times(gpu_memory, of_gpus)),
            )
            task.meter = task.meter or UseMeter()
            gpus = scalars.get("gpus", 0) // 1000
            task.meter.add(seconds, part, _times(cpus, of_cpus), gpus, executor.paused)
        return tasks

    def _advance(
        self, executor: Executor, tasks: list[Task], total: float | None, at: float
    ) -> tuple[float, float | None, float | None]:
        """Return the seconds since a container's last measurement, its new CPU time, and its rate.

        Of one that an earlier agent started, the time before now has gone unseen. Its CPU time
        still counts, if that is one task's.
        """
        assert executor.started_at is not None
        since, before = self._last.get(executor.id, (executor.started_at, 0.0))
        if executor.was_restored and executor.id not in self._last:
            meter = tasks[0].meter if tasks else None
            counted = (meter.use.cpu_seconds if meter else None) or 0.0
            since, before = at, total if executor.kind == "executor" else counted
        # The sum over processes falls when one leaves its parent.
        new = None if total is None or before is None else max(total - before, 0.0)
        self._last[executor.id] = at, before if total is None else total
        return at - since, new, new / (at - since) if new is not None and at > since else None

    def _report(self, tasks: list[Task]) -> None:
        entries = []
        for task in tasks:
            assert task.meter
            task.meter.reported = task.meter.use
            entries.append(messages.MeasuredTask(task.framework.id, task.id, task.meter.use))
        if entries:
            self._context.send(messages.UseReport(tuple(entries)))


def reported_use(tasks: Iterable[Task]) -> tuple[messages.MeasuredTask, ...]:
    """Return what `Register` says of the use that masters have been told of."""
    return tuple(
        messages.MeasuredTask(task.framework.id, task.id, task.meter.reported)
        for task in tasks
        if task.meter and task.meter.reported
    )


def _fractions(amounts: list[int]) -> list[float]:
    """Return each amount as a fraction of them all. If all are nothing, they are equal."""
    total = sum(amounts)
    return [amount / total if total else 1 / len(amounts) for amount in amounts]


def _times(amount: float | None, fraction: float) -> float | None:
    return None if amount is None else amount * fraction
