"""Ideal shares and debts for one resource, down a tree of roles, after YARN's scheduler."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(slots=True)
class ShareNode:
    """`consumed` and `pending` include the children's."""

    name: str
    guarantee: float = 0
    consumed: float = 0
    pending: float = 0
    limit: float = math.inf
    weight: float = 1
    preemptible: bool = True
    children: list["ShareNode"] = field(default_factory=list)


class IdealShare(NamedTuple):
    ideal: float
    debt: float


def ideal_shares(
    queues: list[ShareNode], capacity: float, *, dead_zone: float, balance: bool
) -> dict[str, IdealShare]:
    """Divide `capacity` among sibling queues, and each one's share among its children."""
    shares: dict[str, IdealShare] = {}

    def most(queue: ShareNode) -> float:
        wanted = min(queue.consumed + queue.pending, queue.limit)
        if queue.children or balance:
            return wanted
        return min(wanted, max(queue.guarantee, queue.consumed))

    ideals = [min(queue.consumed, queue.guarantee) + _untouchable(queue) for queue in queues]
    _fill(ideals, queues, capacity, lambda q: q.guarantee, lambda q: min(q.guarantee, most(q)))
    _fill(ideals, queues, capacity, lambda q: q.weight, most)
    for queue, ideal in zip(queues, ideals, strict=True):
        keeps = max(ideal, min(queue.consumed + queue.pending, queue.guarantee))
        in_debt = queue.consumed > queue.guarantee * (1 + dead_zone)
        shares[queue.name] = IdealShare(ideal, max(0, queue.consumed - keeps) if in_debt else 0)
        if queue.children:
            shares |= ideal_shares(queue.children, ideal, dead_zone=dead_zone, balance=balance)
    return shares


def _untouchable(queue: ShareNode) -> float:
    """What it has beyond its guarantee that cannot be preempted."""
    return max(0, queue.consumed - queue.guarantee) - _touchable(queue)


def _touchable(queue: ShareNode) -> float:
    excess = max(0, queue.consumed - queue.guarantee)
    if queue.children:
        return min(excess, sum(map(_touchable, queue.children)))
    return excess if queue.preemptible else 0


def _fill(
    ideals: list[float],
    queues: list[ShareNode],
    capacity: float,
    weight_of: Callable[[ShareNode], float],
    most_of: Callable[[ShareNode], float],
) -> None:
    """Raise the ideals that are lowest for their weight, together, until `capacity` is used."""
    left = capacity - sum(ideals)
    rising = {
        index: (weight, most)
        for index, queue in enumerate(queues)
        if (most := most_of(queue)) > ideals[index] and (weight := weight_of(queue))
    }
    if left <= 0 or not rising:
        return
    # At each of these levels a queue starts or stops rising.
    changes = [(ideals[index] / weight, weight) for index, (weight, _) in rising.items()]
    changes += [(most / weight, -weight) for weight, most in rising.values()]
    level = rate = 0.0
    for next_level, change in sorted(changes):
        if rate > 0 and rate * (next_level - level) >= left:
            level += left / rate
            break
        left -= rate * (next_level - level)
        level, rate = next_level, rate + change
    for index, (weight, most) in rising.items():
        ideals[index] = min(most, max(ideals[index], level * weight))
