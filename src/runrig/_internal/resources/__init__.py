"""Exact resource arithmetic, and the forms in which resources are written.

There are two values. `Resources` (in `arithmetic`, where to start reading) keeps reservations,
volumes and ports apart, and is what agents, offers and tasks have. `Quantities` is a plain dict of
totals by name, for quota, shares and accounts. Scalars are integers in thousandths, so sums never
drift.

`fitting` and `constraints` say whether a task may go on an agent. `conversions` is what RESERVE,
CREATE and the other operations do. `wire_format`, `text` and `summary` read and write resources,
and `names` checks the names of roles and ids.
"""

from runrig._internal.resources.amounts import Items, Ranges, ResourceError, to_thousandths
from runrig._internal.resources.arithmetic import NOTHING, Resources, pooled, unreserved, unshared
from runrig._internal.resources.kind import ResourceKind
from runrig._internal.resources.quantities import Quantities
from runrig._internal.resources.wire_format import Format, from_wire, to_wire

__all__ = [
    "NOTHING",
    "Format",
    "Items",
    "Quantities",
    "Ranges",
    "ResourceError",
    "ResourceKind",
    "Resources",
    "from_wire",
    "pooled",
    "to_thousandths",
    "to_wire",
    "unreserved",
    "unshared",
]
