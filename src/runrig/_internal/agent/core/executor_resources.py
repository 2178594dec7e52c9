"""The resources and limits of an executor together with its live tasks."""

from runrig._internal.resources import from_wire
from runrig.wire import mesos


class ExecutorResources:
    """A running sum, kept up task by task, since an executor may have thousands."""

    def __init__(self, own: tuple[mesos.Resource, ...]) -> None:
        self.resources = from_wire(own)
        self._tasks: set[str] = set()
        self._headroom: dict[str, dict[str, float]] = {}  # Of the tasks that have limits.

    @property
    def limits(self) -> dict[str, float]:
        """The executor's limits. Where any task has one, the others count with their requests."""
        limits: dict[str, float] = {}
        for headroom in self._headroom.values():
            for name, extra in headroom.items():
                limits[name] = limits.get(name, self.resources.scalars.get(name, 0) / 1000) + extra
        return limits

    def add(self, task: mesos.TaskInfo) -> None:
        if (key := task.task_id.value) in self._tasks:
            return
        self._tasks.add(key)
        self.resources += (request := from_wire(task.resources))
        if task.limits:
            self._headroom[key] = {
                name: limit.value - request.scalars.get(name, 0) / 1000
                for name, limit in task.limits.items()
            }

    def remove(self, task: mesos.TaskInfo) -> None:
        if (key := task.task_id.value) in self._tasks:
            self._tasks.remove(key)
            self._headroom.pop(key, None)
            self.resources = self.resources.without(from_wire(task.resources))
