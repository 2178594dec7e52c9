"""The few messages that every framework builds or reads."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from runrig.wire import mesos


def scalars(**amounts: float) -> tuple[mesos.Resource, ...]:
    """Return unreserved resources, as in `scalars(cpus=0.5, mem=128)`. Sizes are in MB."""
    return tuple(
        mesos.Resource(name, "SCALAR", scalar=mesos.Value.Scalar(amount))
        for name, amount in amounts.items()
    )


def totals(
    resources: Iterable[mesos.Resource], *, reserved_for: str | None = None
) -> defaultdict[str, float]:
    """Return the amounts by name, with 0 for any other. Ranges and sets count their members.

    `reserved_for` counts only one role's reservations, or with "*" only what is unreserved.
    """
    found: defaultdict[str, float] = defaultdict(float)
    for resource in resources:
        role = resource.reservations[-1].role if resource.reservations else resource.role
        if reserved_for in (None, role or "*"):
            found[resource.name] = round(found[resource.name] + _amount(resource), 3)
    return found


def command_task(
    offer: mesos.Offer,
    task_id: str,
    command: str | Sequence[str],
    *,
    resources: Iterable[mesos.Resource],
    name: str | None = None,
    priority: int | None = None,
    notice_signal: int | None = None,
    gang_id: str | None = None,
) -> mesos.TaskInfo:
    """Return a task for the offer's agent. A string is run by a shell, and a list without one."""
    if not command:
        raise ValueError("the command is empty")
    if isinstance(command, str):
        info = mesos.CommandInfo(value=command)
    else:
        info = mesos.CommandInfo(shell=False, value=command[0], arguments=tuple(command))
    return mesos.TaskInfo(
        name or task_id,
        mesos.TaskID(task_id),
        offer.agent_id,
        tuple(resources),
        command=info,
        priority=priority,
        notice_signal=None if notice_signal is None else int(notice_signal),  # Or it is an enum.
        gang_id=gang_id,
    )


def _amount(resource: mesos.Resource) -> float:
    if resource.ranges:
        return sum(span.end - span.begin + 1 for span in resource.ranges.range)
    if resource.set:
        return len(resource.set.item)
    return resource.scalar.value if resource.scalar else 0


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
