"""Resources and attributes as people write them: `cpus:4;mem(dev):1024;ports:[31000-32000]`."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from runrig._internal.resources.amounts import Ranges, ResourceError
from runrig._internal.resources.arithmetic import Resources
from runrig._internal.resources.quantities import Quantities
from runrig._internal.resources.wire_format import Messages, from_wire
from runrig.wire import _json, mesos

_WELL_KNOWN = {
    "cpus": ("SCALAR", "a number, as in cpus:4"),
    "gpus": ("SCALAR", "a whole number, as in gpus:2"),
    "mem": ("SCALAR", "megabytes without a unit, as in mem:4096"),
    "disk": ("SCALAR", "megabytes without a unit, as in disk:10240"),
    "ports": ("RANGES", "ranges, as in ports:[31000-32000,33000-33000]"),
}
_ANY_AMOUNT = "a number from 0, ranges such as [1-5,8-9], or a set such as {a,b}"
_NAME_AND_ROLE = re.compile(r"([^\s(),=]+)\s*(?:\(([^()]+)\))?")
_SCALAR = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_SPAN = re.compile(r"(\d{1,19})-(\d{1,19})")
# A line break ends an entry too, unless it is within brackets.
_SEPARATOR = re.compile(r";|\n(?![^\[\]{}]*[\]}])")


@dataclass(frozen=True)
class DeclaredResources:
    """The value of `--resources`, as text and as messages. The default declares nothing."""

    text: str = ""
    messages: Messages = ()

    @property
    def names(self) -> frozenset[str]:
        """Every name that is mentioned, even with an amount of zero."""
        return frozenset(message.name for message in self.messages)

    def resources(self, default_role: str = "*") -> Resources:
        """Return the resources, with whatever names no role reserved for `default_role`."""
        return from_wire(
            tuple(
                message
                if message.role or message.reservations
                else replace(message, role=default_role)
                for message in self.messages
            )
        )


def parse_resources(text: str) -> DeclaredResources:
    """Parse the text form, or a JSON array of `Resource`. Raise `ResourceError` if it is bad."""
    if text.lstrip().startswith(("[", "{")):
        messages = _from_json(text)
    else:
        messages = tuple(_resource(*entry) for entry in _entries(text, "cpus:4;mem:4096"))
    for message in messages:
        _check_declarable(message)
    from_wire(messages)
    return DeclaredResources(text, messages)


def parse_quantities(text: str) -> Quantities:
    """Parse unreserved scalars, such as `cpus:1;mem:32`."""
    resources = from_wire(tuple(_resource(*entry) for entry in _entries(text, "cpus:1;mem:32")))
    if any(kind.role or kind.type != "SCALAR" for kind in resources):
        raise ResourceError("write only numbers, and no role, as in cpus:1;mem:32")
    return resources.scalars


def parse_attributes(text: str) -> tuple[mesos.Attribute, ...]:
    """Parse attributes, such as `rack:r1;level:3`."""
    attributes = tuple(_attribute(*entry) for entry in _entries(text, "rack:r1;level:3"))
    for attribute in attributes:
        if attribute.type == "SET":
            raise ResourceError(
                f"{attribute.name!r} cannot be a set: write a number, ranges or text"
            )
    return attributes


def attributes_text(attributes: tuple[mesos.Attribute, ...]) -> str:
    """Return the text that `parse_attributes` would read."""
    return ";".join(f"{attribute.name}:{_value_text(attribute)}" for attribute in attributes)


def _value_text(attribute: mesos.Attribute) -> str:
    if attribute.scalar:
        return f"{attribute.scalar.value:.15g}"
    if attribute.ranges:
        return "[" + ",".join(f"{span.begin}-{span.end}" for span in attribute.ranges.range) + "]"
    return attribute.text.value if attribute.text else ""


def _entries(text: str, example: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each `NAME:VALUE`. An error shows `example`."""
    for entry in filter(str.strip, _SEPARATOR.split(text)):
        name, _, value = entry.partition(":")
        name, value = name.strip(), "".join(value.split())  # Mesos drops a value's spaces.
        if not (name and value and (name + value).isprintable()):
            raise ResourceError(f"{entry.strip()!r} is not NAME:VALUE; write as in '{example}'")
        yield name, value


def _attribute(name: str, value: str) -> mesos.Attribute:
    """Parse a value, whose look gives its type: a number, ranges, a set, or else text."""
    if _SCALAR.fullmatch(value):
        if math.isinf(float(value)):
            raise ResourceError(f"{name!r} is too large; write a smaller number")
        return mesos.Attribute(name, "SCALAR", scalar=mesos.Value.Scalar(float(value)))
    if not set(value) & set("[]{}"):
        return mesos.Attribute(name, "TEXT", text=mesos.Value.Text(value))
    brackets, inside = value[0] + value[-1], value[1:-1]
    items = tuple(filter(None, inside.split(",")))
    if brackets == "{}" and not set(inside) & set("[]{}"):
        return mesos.Attribute(name, "SET", set=mesos.Value.Set(items))
    spans = [(int(span[1]), int(span[2])) for span in map(_SPAN.fullmatch, items) if span]
    if brackets != "[]" or len(spans) < len(items) or any(begin > end for begin, end in spans):
        raise ResourceError(
            f"{name!r} has {value!r}; write rising ranges, as in [1-5,8-8], or a set: {{a,b}}"
        )
    merged = tuple(mesos.Value.Range(*span) for span in Ranges.of(spans).spans)
    return mesos.Attribute(name, "RANGES", ranges=mesos.Value.Ranges(merged))


def _resource(label: str, amount: str) -> mesos.Resource:
    if not (match := _NAME_AND_ROLE.fullmatch(label)):
        raise ResourceError(f"{label!r} is not NAME or NAME(ROLE); write as in 'cpus(dev):3'")
    name, role = match.groups()
    if ":" in amount and not (amount.startswith("{") and amount.endswith("}")):
        raise ResourceError(f"put ';' between resources, as in 'cpus:4;mem:4096', not {amount!r}")
    value = _attribute(name, amount)
    if value.type == "TEXT":
        wanted = _WELL_KNOWN[name][1] if name in _WELL_KNOWN else _ANY_AMOUNT
        raise ResourceError(f"{name!r} has {amount!r}; write {wanted}")
    return mesos.Resource(
        name, value.type, scalar=value.scalar, ranges=value.ranges, set=value.set, role=role
    )


def _from_json(text: str) -> Messages:
    try:
        messages: Messages = _json.decode(tuple[mesos.Resource, ...], text.encode())
    except ValueError as error:
        raise ResourceError(f"write a JSON array of Resource objects: {error}") from None
    return messages


def _check_declarable(message: mesos.Resource) -> None:
    """Check that an agent may start with this resource, and not only come by it in an operation."""
    name, disk = message.name, message.disk
    if name in _WELL_KNOWN:
        expected_type, wanted = _WELL_KNOWN[name]
        part_of_a_gpu = name == "gpus" and message.scalar and message.scalar.value % 1
        if message.type != expected_type or part_of_a_gpu:
            raise ResourceError(f"for {name!r} write {wanted}")
    if message.reservation or any(r.type == "DYNAMIC" for r in message.reservations):
        raise ResourceError(
            f"{name!r} has a dynamic reservation; write a static one, or RESERVE it"
        )
    if message.revocable or message.allocation_info:
        raise ResourceError(f"{name!r} cannot be declared with revocable or allocation_info")
    if disk and disk.persistence:
        raise ResourceError(
            "a persistent volume cannot be declared; CREATE it on the running agent"
        )
    if disk and disk.source and disk.source.type in ("PATH", "MOUNT"):
        place = disk.source.path if disk.source.type == "PATH" else disk.source.mount
        if not (place and place.root):
            kind = disk.source.type
            raise ResourceError(f"a {kind} disk needs disk.source.{kind.lower()}.root")
