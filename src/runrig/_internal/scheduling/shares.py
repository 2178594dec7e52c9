"""Dominant shares, the measure by which Dominant Resource Fairness (DRF) compares claimants.

Somebody who holds 2 of 10 CPUs and 3 of 4 GPUs has a dominant share of 0.75. The allocator's fair
order, preemption, the metrics, the page and the job queue's order of users all take it from here.
In the master, call `Ledger.dominant_share`, which knows the capacity and the excluded names.
"""

from collections.abc import Container

from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.roles import Node


def dominant_share(
    amounts: Quantities, capacity: Quantities, excluded: Container[str] = ()
) -> float:
    """Return the largest fraction of `capacity` that `amounts` has of any one resource.

    `excluded` is `--fair_sharing_excluded_resource_names`. Pass it whenever the result decides who
    goes first, and leave it out to measure mere size. A name that `capacity` lacks does not count.
    """
    share = 0.0
    for name, amount in amounts.items():
        if (whole := capacity.get(name)) and name not in excluded:
            fraction = amount / whole
            if fraction > share:  # Hot, and faster than max().
                share = fraction
    return share


def weighted_share(node: Node, capacity: Quantities, excluded: Container[str]) -> float:
    """Return what ranks a role or a framework among its siblings. The lowest goes first.

    Offers count as well as tasks, or one framework would win every agent before it had answered.
    """
    held = node.allocated or node.offered
    if node.allocated and node.offered:
        held = held.copy()
        quantities.add(held, node.offered)
    return dominant_share(held, capacity, excluded) / node.weight
