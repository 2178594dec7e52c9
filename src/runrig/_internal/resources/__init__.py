"""Exact resource arithmetic, and the forms in which resources are written."""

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
