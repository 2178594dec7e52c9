"""Dominant shares, the measure by which Dominant Resource Fairness (DRF) compares claimants.

Somebody who holds 2 of 10 CPUs and 3 of 4 GPUs has a dominant share of 0.75. The allocator's fair
order, preemption, the metrics, the page and the job queue's order of users all take it from here.
In the master, call `Ledger.dominant_share`, which knows the capacity and the excluded names.

These are the formulas alone. `fair_share` applies them to the usage in the ledger.
"""

from collections.abc import Container, Mapping

from runrig._internal.resources import Quantities, quantities
from runrig._internal.scheduling.roles import Node

_LEAST_USAGE_FACTOR = 0.01


def dominant_share(
    amounts: Mapping[str, float], capacity: Quantities, excluded: Container[str] = ()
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
    """Return the share of a role or a framework, over the weight that is set for it.

    Offers count as well as tasks, or one framework would win every agent before it had answered.
    """
    held = node.allocated or node.offered
    if node.allocated and node.offered:
        held = held.copy()
        quantities.add(held, node.offered)
    return dominant_share(held, capacity, excluded) / node.weight


def share_with_past(
    held: Quantities, past: Mapping[str, float], capacity: Quantities, excluded: Container[str]
) -> float:
    """Return what ranks a user within a role. `past` is from `fair_share.past_as_held`."""
    both = dict(past)
    for name, amount in held.items():
        both[name] = both.get(name, 0.0) + amount
    return dominant_share(both, capacity, excluded)


def usage_factor(weight_fraction: float, usage_fraction: float) -> float:
    """Return a role's effective weight, W + (W - U) but above zero, as a multiple of W."""
    return max(2 - usage_fraction / weight_fraction, _LEAST_USAGE_FACTOR)
