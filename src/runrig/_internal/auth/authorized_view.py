"""What a reader may see of either server's state."""

import functools
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from runrig._internal.auth.acls import QUEUE_PRINCIPAL, Action, Caller
from runrig._internal.resources import Resources
from runrig.wire import mesos


class AuthorizedView:
    """Tests and filters for what one caller may see. Make one for each answer.

    A caller who may see everything costs no test for each item.
    """

    def __init__(self, caller: Caller) -> None:
        self.caller = caller
        self.all_roles = caller.may_all("view_roles")
        self.all_tasks = caller.may_all("view_tasks")
        self._may: Callable[[Action, str], bool] = functools.cache(caller.may)

    def framework(self, info: mesos.FrameworkInfo) -> bool:
        if self.caller.is_local and info.principal == QUEUE_PRINCIPAL:  # It runs their jobs.
            return self.caller.acls.allows(None, "view_frameworks", info.user)
        return self._may("view_frameworks", info.user)

    def task(self, framework: mesos.FrameworkInfo, task: mesos.Task) -> bool:
        return self._may("view_tasks", task.user or framework.user)

    def tasks(
        self, framework: mesos.FrameworkInfo, tasks: Iterable[mesos.Task]
    ) -> list[mesos.Task]:
        return list(tasks) if self.all_tasks else [t for t in tasks if self.task(framework, t)]

    def executor(self, framework: mesos.FrameworkInfo, executor: mesos.ExecutorInfo) -> bool:
        return self._may("view_executors", user_of(framework, executor))

    def role(self, name: str | None) -> bool:
        return self.all_roles or name in (None, "*") or self._may("view_roles", name or "")

    def resources(self, resources: Resources) -> Resources:
        """Return the resources without those that are reserved for roles which are hidden."""
        return resources if self.all_roles else resources.where(lambda kind: self.role(kind.role))

    def resource(self, resource: mesos.Resource) -> bool:
        """Return whether every role that the resource names may be seen."""
        stamp = resource.allocation_info
        roles = [
            resource.role,
            stamp.role if stamp else None,
            *(r.role for r in resource.reservations),
        ]
        return all(map(self.role, roles))

    def agent_info(self, info: mesos.AgentInfo) -> mesos.AgentInfo:
        """Return the agent's info without the resources that may not be seen."""
        if self.all_roles:
            return info
        return replace(info, resources=tuple(filter(self.resource, info.resources)))

    def operation(self, operation: mesos.Operation) -> bool:
        """Return whether every resource in the operation may be seen."""
        info = operation.info
        resize = info.grow_volume or info.shrink_volume
        reservation, volumes = info.reserve or info.unreserve, info.create or info.destroy
        resources = [
            *([resize.volume] if resize else ()),
            *(reservation.resources if reservation else ()),
            *(info.reserve.source if info.reserve else ()),
            *(volumes.volumes if volumes else ()),
        ]
        return all(map(self.resource, resources))


def user_of(framework: mesos.FrameworkInfo, executor: mesos.ExecutorInfo) -> str:
    """Return the user that an executor runs as."""
    return (executor.command and executor.command.user) or framework.user
