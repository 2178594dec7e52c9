"""Holding a custom executor to the time limits that the master has given its tasks.

Mesos leaves `max_completion_time` to the executor, which is the user's own program. Where a role's
time limit is at stake, the agent ends the task itself. An executor holds resources of its own, so
one that has no task is shut down once the last limit has passed.
"""

from __future__ import annotations

import math

from runrig._internal.agent.core.executors.command import OUT_OF_TIME
from runrig._internal.agent.core.framework import Executor, Task
from runrig._internal.agent.core.kill_policy import seconds
from runrig._internal.agent.core.stored_state import SavedDeadlines

_GRACE_SECONDS = 5.0


class TimeKeeper:
    """The deadlines of one executor and its tasks, in Unix time, so that they outlast a restart."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._by_task: dict[str, float] = {}  # Those still to come.
        self._last: float | None = None  # None if its latest task has no limit.

    def saved(self) -> SavedDeadlines | None:
        return SavedDeadlines(dict(self._by_task), self._last) if self._has_any else None

    def restore(self, saved: SavedDeadlines | None) -> None:
        if saved:
            self._by_task, self._last = dict(saved.by_task), saved.last

    def add(self, task: Task) -> None:
        """Start the clock of a new task."""
        info, had_any = task.info, self._has_any
        if info.enforce_completion_time and info.max_completion_time:
            due = self._executor.context.unix_time + seconds(info.max_completion_time)
            self._by_task[task.id], self._last = due, max(due, self._last or due)
        else:
            self._last = None
        if had_any or self._has_any:
            self._executor.note_change()
            self.watch()

    def remove(self, task: Task) -> None:
        """Forget a task that has ended."""
        if self._by_task.pop(task.id, None):
            self._executor.note_change()
        self.watch()

    def watch(self) -> None:
        """Set the timer for the next deadline, if there is one."""
        executor, context = self._executor, self._executor.context
        if not self._has_any or executor.exited:
            return
        due = min(self._by_task.values(), default=math.inf)
        if self._last and not (self._by_task or executor.live_tasks):
            due = self._last
        if due < math.inf:
            context.timers.at(due - context.unix_offset, self._enforce)

    def stop(self) -> None:
        self._executor.context.timers.cancel(self._enforce)

    @property
    def _has_any(self) -> bool:
        return bool(self._by_task or self._last)

    def _enforce(self) -> None:
        executor = self._executor
        now = executor.context.unix_time + 0.001  # The two clocks round differently.
        for task_id in [task_id for task_id, due in self._by_task.items() if due <= now]:
            self._by_task.pop(task_id, None)
            if (task := executor.tasks.get(task_id)) and not task.ended:
                executor.evict(task, OUT_OF_TIME, _GRACE_SECONDS)
        if self._last and self._last <= now and not executor.live_tasks:
            executor.shut_down(_GRACE_SECONDS)
        else:
            self.watch()
