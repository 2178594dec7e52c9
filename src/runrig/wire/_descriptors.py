"""Protobuf's description of the schema, derived from the message classes."""

import functools
from types import ModuleType

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    EnumValueDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    MessageOptions,
)

from runrig.wire import (
    _constraints,
    agent,
    allocator,
    executor,
    google,
    maintenance,
    master,
    mesos,
    quota,
    scheduler,
)
from runrig.wire._fields import EnumType, Field, enum_type, fields_of
from runrig.wire._schema import WireMessage

# Each module's package and file, after those that it imports.
_FILES = {
    google: ("google.protobuf", "google/protobuf/duration.proto"),
    _constraints: ("mesos.v1.scheduler", "mesos/v1/scheduler/constraints.proto"),
    mesos: ("mesos.v1", "mesos/v1/mesos.proto"),
} | {
    module: (f"mesos.v1.{name}", f"mesos/v1/{name}/{name}.proto")
    for module in (allocator, maintenance, quota, scheduler, executor, master, agent)
    for name in [module.__name__.rpartition(".")[2]]
}


@functools.cache
def files() -> list[FileDescriptorProto]:
    """Return a descriptor for each `.proto` file, after those that it imports."""
    return [_file(module) for module in _FILES]


def full_name(kind: EnumType | type[WireMessage]) -> str:
    """Return the name of a message or an enum, with its protobuf package."""
    local = kind.name if isinstance(kind, EnumType) else kind.__qualname__
    return f"{_FILES[_home(kind)][0]}.{local}"


def _home(kind: EnumType | type[WireMessage]) -> ModuleType:
    """Return the module whose protobuf file declares a message or an enum."""
    if isinstance(kind, EnumType):
        return next(m for m in _FILES if any(e.marker is kind.marker for e in _enums(m)))
    return next(m for m in _FILES if f"{kind.__module__}.".startswith(f"{m.__name__}."))


@functools.cache
def _enums(module: ModuleType) -> list[EnumType]:
    return [enum for value in vars(module).values() if (enum := enum_type(value))]


def _messages_in(scope: ModuleType | type) -> list[type[WireMessage]]:
    classes = [value for value in vars(scope).values() if isinstance(value, type)]
    return [
        value for value in classes if issubclass(value, WireMessage) and value is not WireMessage
    ]


def _file(module: ModuleType) -> FileDescriptorProto:
    package, path = _FILES[module]
    used: set[ModuleType] = set()
    messages = [_message(m, used) for m in _messages_in(module) if _home(m) is module]
    imports = sorted(_FILES[other][1] for other in used - {module})
    return FileDescriptorProto(
        name=path,
        package=package,
        syntax="proto2",
        message_type=messages,
        enum_type=_enums_under(module, ""),
        dependency=imports,
        # Whoever imports scheduler.proto finds there all that Mesos's has.
        public_dependency=[imports.index(_FILES[_constraints][1])] if module is scheduler else [],
    )


def _enums_under(module: ModuleType, scope: str) -> list[EnumDescriptorProto]:
    return [
        EnumDescriptorProto(
            name=enum.name.rpartition(".")[2],
            value=[EnumValueDescriptorProto(name=k, number=n) for k, n in enum.numbers.items()],
        )
        for enum in _enums(module)
        if enum.name.rpartition(".")[0] == scope
    ]


def _message(message: type[WireMessage], used: set[ModuleType]) -> DescriptorProto:
    """Describe a message, and add the modules that its fields need to `used`."""
    described = DescriptorProto(
        name=message.__name__,
        nested_type=[_message(nested, used) for nested in _messages_in(message)],
        enum_type=_enums_under(_home(message), message.__qualname__),
    )
    for field in sorted(fields_of(message).values(), key=lambda field: field.number):
        if not isinstance(field.type, str):
            used.add(_home(field.type))
        if field.label == "map":
            entry = _map_entry(field)
            described.nested_type.append(entry)
            described.field.add(
                name=field.name,
                number=field.number,
                label="LABEL_REPEATED",
                type="TYPE_MESSAGE",
                type_name=f".{full_name(message)}.{entry.name}",
            )
            continue
        described.field.append(_field(field))
        if field.oneof:  # No message has two.
            if not described.oneof_decl:
                described.oneof_decl.add(name=field.oneof.name)
            described.field[-1].oneof_index = 0
    return described


def _map_entry(field: Field) -> DescriptorProto:
    """Describe the nested message that protobuf represents a map with."""
    key = Field("key", 1, "optional", "string", None, None)
    value = Field("value", 2, "optional", field.type, None, None)
    return DescriptorProto(
        name=field.name.title().replace("_", "") + "Entry",
        field=[_field(key), _field(value)],
        options=MessageOptions(map_entry=True),
    )


def _field(field: Field) -> FieldDescriptorProto:
    described = FieldDescriptorProto(
        name=field.name,
        number=field.number,
        label=FieldDescriptorProto.Label.Value(f"LABEL_{field.label.upper()}"),
    )
    if isinstance(field.type, str):
        described.type = FieldDescriptorProto.Type.Value(f"TYPE_{field.type.upper()}")
    else:
        is_enum = isinstance(field.type, EnumType)
        described.type = described.TYPE_ENUM if is_enum else described.TYPE_MESSAGE
        described.type_name = f".{full_name(field.type)}"
    if field.default:
        value = field.default.value
        text = value if isinstance(value, str) else str(value).lower().removesuffix(".0")
        described.default_value = text
    return described
