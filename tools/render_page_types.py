"""Write the page's TypeScript types for the job queue's answers: `make reference`."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import inspect

from runrig._internal.jobs import api

DESTINATION = Path(__file__).parents[1] / "web/src/queue-types.ts"

_HEADER = "// The job queue's answers. `make reference` generates this from jobs/api.py.\n"
_ANSWERS = (api.Jobs, api.Tasks, api.Glance, api.Why)  # Those that the page asks for.
_PRIMITIVES = {
    inspect.StrType: "string",
    inspect.IntType: "number",
    inspect.FloatType: "number",
    inspect.BoolType: "boolean",
    inspect.NoneType: "null",
}
# The unions of strings, by the names that they have in `api`.
_ENUMS = {
    name: info
    for name, value in vars(api).items()
    if getattr(value, "__name__", "") == "Literal" and getattr(value, "__args__", None)
    if isinstance(info := inspect.type_info(value), inspect.LiteralType)
}


def render() -> str:
    enums = (
        f"export type {name} =\n" + "\n".join(f'  | "{value}"' for value in info.values) + ";\n"
        for name, info in _ENUMS.items()
    )
    structs = {
        struct.cls: struct for answer in _ANSWERS for struct in _structs(inspect.type_info(answer))
    }
    return "\n".join([_HEADER, *enums, *map(_interface, structs.values())])


def _structs(info: inspect.Type) -> Iterator[inspect.StructType]:
    """Yield the structs that this type is made of, each after those that it refers to."""
    match info:
        case inspect.StructType(_, fields):
            for field in fields:
                yield from _structs(field.type)
            yield info
        case inspect.VarTupleType(item) | inspect.DictType(_, item):
            yield from _structs(item)
        case inspect.UnionType(members) | inspect.TupleType(members):
            for member in members:
                yield from _structs(member)


def _interface(struct: inspect.StructType) -> str:
    fields = "".join(f"  {field.encode_name}: {_type(field.type)};\n" for field in struct.fields)
    return f"export interface {_type(struct)} {{\n{fields}}}\n"


def _type(info: inspect.Type) -> str:
    match info:
        case inspect.StructType(cls):
            return cls.__qualname__.replace(".", "")
        case inspect.LiteralType():
            return next(name for name, enum in _ENUMS.items() if enum == info)
        case inspect.UnionType(members):
            return " | ".join(dict.fromkeys(map(_type, members)))
        case inspect.VarTupleType(item):
            return (
                f"({_type(item)})[]" if isinstance(item, inspect.UnionType) else f"{_type(item)}[]"
            )
        case inspect.TupleType(members):
            return f"[{', '.join(map(_type, members))}]"
        case inspect.DictType(key, value):
            return f"Record<{_type(key)}, {_type(value)}>"
    return _PRIMITIVES[type(info)]


if __name__ == "__main__":
    DESTINATION.write_text(render())
