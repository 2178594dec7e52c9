"""Exact resource arithmetic, and the forms in which resources are written."""

from runrig.resources.amounts import Items, Ranges, ResourceError, to_thousandths
from runrig.resources.bag import NOTHING, Resources
from runrig.resources.kind import Kind
from runrig.resources.quantities import Quantities
from runrig.resources.wire_format import Format, from_wire, to_wire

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
