"""Exact resource arithmetic, and the forms in which resources are written."""

from runrig._internal.resources.amounts import Items, Ranges, ResourceError, to_thousandths
from runrig._internal.resources.bag import NOTHING, Resources
from runrig._internal.resources.kind import Kind
from runrig._internal.resources.quantities import Quantities
from runrig._internal.resources.wire_format import Format, from_wire, to_wire

__all__ = [
    "NOTHING",
    "Format",
    "Items",
    "Kind",
    "Quantities",
    "Ranges",
    "ResourceError",
    "Resources",
    "from_wire",
    "to_thousandths",
    "to_wire",
]
