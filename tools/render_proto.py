"""Write the `.proto` files that ship in the package, from the message classes: `make proto`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

from runrig.wire import _descriptors

DESTINATION = Path(__file__).parents[1] / "src/runrig/wire/proto"

HEADER = """\
// The v1 API as Runrig speaks it. Generated from runrig.wire by `make proto`; do not edit.
//
// The schema is that of Apache Mesos 1.12.0 (https://mesos.apache.org), by the Apache Software
// Foundation, under the Apache License 2.0. Comments mark what Runrig adds or changes.
"""
ADDED = "  // Added by Runrig."
RELAXED = "  // Required in Mesos. Runrig takes either this or target."
FIRST_ADDED_NUMBER = 1000
NUMBERED_FROM_1000_BY_MESOS = ".mesos.v1.CapabilityInfo.Capability"


def render() -> dict[str, str]:
    """Return the text of each file, by its path. Google's own file comes with every protoc."""
    files = [file for file in _descriptors.files() if file.package.startswith("mesos.")]
    return {file.name: "\n".join(_file(file)) + "\n" for file in files}


def _file(file: FileDescriptorProto) -> Iterator[str]:
    yield HEADER
    yield f'syntax = "{file.syntax}";\n'
    yield f"package {file.package};"
    if file.dependency:
        yield ""
    for index, path in enumerate(file.dependency):
        yield f'import {"public " * (index in file.public_dependency)}"{path}";'
    scope = f".{file.package}"
    for enum in file.enum_type:
        yield from ["", *_enum(enum, scope)]
    for message in file.message_type:
        yield from ["", *_message(message, scope)]


def _block(opening: str, lines: Iterable[str], comment: str = "") -> list[str]:
    return [f"{opening} {{{comment}", *(line and f"  {line}" for line in lines), "}"]


def _enum(enum: EnumDescriptorProto, scope: str) -> list[str]:
    extensible = f"{scope}.{enum.name}" != NUMBERED_FROM_1000_BY_MESOS
    members = [
        f"{member.name} = {member.number};"
        + ADDED * (extensible and member.number >= FIRST_ADDED_NUMBER)
        for member in enum.value
    ]
    return _block(f"enum {enum.name}", members)


def _message(message: DescriptorProto, scope: str, comment: str = "") -> list[str]:
    scope = f"{scope}.{message.name}"
    added = {field.type_name for field in message.field if field.number >= FIRST_ADDED_NUMBER}
    lines = []
    for enum in message.enum_type:
        lines += [*_enum(enum, scope), ""]
    for nested in message.nested_type:
        if not nested.options.map_entry:
            lines += [*_message(nested, scope, ADDED * (f"{scope}.{nested.name}" in added)), ""]
    alternatives = [field for field in message.field if field.HasField("oneof_index")]
    lines += [_field(field, message) for field in message.field if field not in alternatives]
    for oneof in message.oneof_decl:
        lines += _block(f"oneof {oneof.name}", [_field(field, message) for field in alternatives])
    return _block(f"message {message.name}", lines, comment)


def _field(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    default = field.default_value
    if default and field.type == field.TYPE_STRING:
        default = f'"{default}"'
    options = f" [default = {default}]" if default else ""
    line = f"{_labelled_type(field, message)} {field.name} = {field.number}{options};"
    if message.name in ("GrowVolume", "ShrinkVolume") and field.name in ("addition", "subtract"):
        return line + RELAXED
    return line + ADDED * (field.number >= FIRST_ADDED_NUMBER)


def _labelled_type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    if field.HasField("oneof_index"):
        return _type(field)
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            return f"map<{', '.join(map(_type, entry.field))}>"
    return f"{field.Label.Name(field.label).removeprefix('LABEL_').lower()} {_type(field)}"


def _type(field: FieldDescriptorProto) -> str:
    return field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()


if __name__ == "__main__":
    for name, text in render().items():
        (DESTINATION / name).parent.mkdir(parents=True, exist_ok=True)
        (DESTINATION / name).write_text(text)
