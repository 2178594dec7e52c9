"""Amounts of resources as people write and read them. Sizes are held in MB, as the APIs do."""

import re
from collections.abc import Mapping

from runrig._internal.base.units import parse_duration, parse_size, short_size_text
from runrig._internal.resources import to_thousandths
from runrig._internal.resources.amounts import scalar_text
from runrig.wire import mesos

Amounts = dict[str, float]

SIZES = ("mem", "disk")
_USUAL_ORDER = {"cpus": 0, "mem": 1, "disk": 2, "gpus": 3}
_HOURS = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:h|hrs?|hours?)")
_SIZE_HOURS = re.compile(r"(.*[KMGTB])-?h")


def parse_amount(name: str, text: str) -> float:
    """Return an amount of the resource `name`. A size needs a unit. Raises ValueError."""
    if name in SIZES and text != "0":
        amount = parse_size(text) / 2**20
    else:
        try:
            amount = float(text)
        except ValueError:
            raise ValueError("write a number, such as 4 or 0.5") from None
    thousandths = to_thousandths(amount, "the amount")
    if amount and not thousandths:
        raise ValueError("the amount is too small to count")
    return thousandths / 1000


def amount_text(name: str, amount: float, *, exact: bool = False) -> str:
    """Return an amount of the resource `name`, with a unit if it is a size.

    A size is rounded to a tenth of its unit. An `exact` one takes a smaller unit instead.
    """
    if name not in SIZES or not amount:
        return scalar_text(round(amount * 1000))
    if amount >= 2**10 and not exact:
        return short_size_text(amount * 2**20, "GT")
    for unit, scale in (("T", 2**20), ("G", 2**10)):
        if amount >= scale and round(amount / scale, 1) * scale == amount:
            return scalar_text(round(amount / scale * 1000)) + unit
    return scalar_text(round(amount * 1000)) + "M"


def amounts_text(amounts: Mapping[str, float], *, exact: bool = False) -> str:
    """Return amounts in the form that --guarantee takes: `cpus=4,mem=8G`."""
    names = sorted(amounts, key=usual_order)
    return ",".join(f"{name}={amount_text(name, amounts[name], exact=exact)}" for name in names)


def parse_budget(name: str, text: str) -> float:
    """Return the amount times seconds in `500h`, or for a size in `500Gh`. Raises ValueError."""
    if text == "0":
        return 0.0
    if name in SIZES:
        if not (match := _SIZE_HOURS.fullmatch(text)):
            raise ValueError("write a size times hours, such as 500Gh or 2Th")
        return round(parse_size(match[1]) / 2**20 * 3600, 3)
    if match := _HOURS.fullmatch(text):  # It may be far longer than any time.
        return round(float(match[1]) * 3600, 3)
    try:
        return round(parse_duration(text), 3)
    except ValueError:
        raise ValueError("write hours of use with their unit, such as 500h") from None


def budget_text(name: str, amount: float) -> str:
    """Return an amount times seconds as `parse_budget` takes it."""
    if not amount:
        return "0"
    if name in SIZES:
        return amount_text(name, amount / 3600, exact=True) + "h"
    unit, scale = next(
        (unit, scale)
        for unit, scale in (("h", 3600), ("m", 60), ("s", 1))
        if amount % scale == 0 or scale == 1
    )
    return scalar_text(round(amount / scale * 1000)) + unit


def usual_order(name: str) -> tuple[int, str]:
    """Return a sort key that puts cpus, mem, disk and gpus first."""
    return _USUAL_ORDER.get(name, len(_USUAL_ORDER)), name


def from_scalars(scalars: Mapping[str, mesos.Value.Scalar] | None) -> Amounts:
    return {name: scalar.value for name, scalar in (scalars or {}).items()}


def to_scalars(amounts: Amounts) -> dict[str, mesos.Value.Scalar] | None:
    return {name: mesos.Value.Scalar(amount) for name, amount in amounts.items()} or None
