"""The public modules' names. Signatures come from the source, to be alike on every Python."""

import ast
import importlib
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from types import ModuleType

import runrig
from runrig.wire._fields import EnumType, Field, enum_type, fields_of
from runrig.wire._schema import WireMessage
from tools.render_proto import FIRST_ADDED_NUMBER

PUBLIC_MODULES = ("runrig.client", "runrig.dask", "runrig.jobs", "runrig.wire")
MADE_ONLY_BY_RUNRIG = (
    "runrig.jobs.Forward.__init__",
    "runrig.jobs.Job.__init__",
)


def lines() -> Iterator[str]:
    yield "python runrig.__version__"
    for module in (each for name in PUBLIC_MODULES for each in _with_submodules(name)):
        yield f"python {module.__name__}"
        for name in getattr(module, "__all__", None) or _defined_in(module):
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))


def unmarked_modules(package: ModuleType = runrig) -> list[str]:
    """Return the modules directly in `package` whose names start with no underscore."""
    found = pkgutil.iter_modules(getattr(package, "__path__", []))
    return [f"{package.__name__}.{each.name}" for each in found if not each.name.startswith("_")]


def _with_submodules(name: str) -> Iterator[ModuleType]:
    yield (module := importlib.import_module(name))
    for submodule in unmarked_modules(module):
        yield from _with_submodules(submodule)


def _defined_in(module: ModuleType) -> Iterator[str]:
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            yield from _defined_in(importlib.import_module(str(node.module)))
        elif (name := _name_of(node)) and not name.startswith("_"):
            yield name


def _name_of(node: ast.AST) -> str | None:
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return None


def _described(path: str, value: object) -> Iterator[str]:
    """Yield the lines that promise this public value."""
    if enum := enum_type(value):
        yield from _enum(path, enum)
    elif isinstance(value, type):
        yield from _message(path, value) if issubclass(value, WireMessage) else _class(path, value)
    elif inspect.isfunction(value):
        yield f"python {path}{_signature(_source_of(value))}"
    else:
        yield f"python {path}"


def _source_of(value: object) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]  # type: ignore[arg-type]


def _signature(node: ast.stmt) -> str:
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    if any(ast.unparse(each).endswith("property") for each in node.decorator_list):
        return result.replace(" ->", ":", 1)
    return f"({ast.unparse(node.args)}){result}"


def _class(path: str, kind: type) -> Iterator[str]:
    bases = [base.__name__ for base in kind.__bases__ if base is not object]
    yield f"python {path}: class({', '.join(base for base in bases if base[0] != '_')})"
    members: dict[str, str] = {}
    for ancestor in reversed(kind.__mro__):
        if ancestor.__module__.startswith("runrig."):
            members |= _members(_source_of(ancestor))
    for name, rest in members.items():
        is_marked_private = name.startswith("_") and not name.endswith("__")
        if not is_marked_private and f"{path}.{name}" not in MADE_ONLY_BY_RUNRIG:
            yield f"python {path}.{name}{rest}"


def _members(definition: ast.stmt) -> dict[str, str]:
    assert isinstance(definition, ast.ClassDef)
    members = {
        node.attr: ""
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
    for node in definition.body:
        if isinstance(node, ast.AnnAssign):
            members[ast.unparse(node.target)] = f": {ast.unparse(node.annotation)}"
        elif name := _name_of(node):
            members[name] = "" if isinstance(node, ast.Assign | ast.ClassDef) else _signature(node)
    return members


def _message(path: str, message: type[WireMessage]) -> Iterator[str]:
    """Yield a message's lines. Mesos's fields share one, in order; each addition has its own."""
    fields = fields_of(message)
    own = [field for field in fields.values() if field.number < FIRST_ADDED_NUMBER]
    yield f"wire {path}({', '.join(field.name for field in own)})"
    for field in fields.values():
        if field not in own:
            yield f"wire {path}.{field.name} = {field.number}: {field.label} {_type_name(field)}"
    for name, value in vars(message).items():
        if not name.startswith("_") and name not in fields:
            yield from _described(f"{path}.{name}", value)


def _type_name(field: Field) -> str:
    if isinstance(field.type, EnumType):
        return field.type.name
    return field.type if isinstance(field.type, str) else field.type.__qualname__


def _enum(path: str, enum: EnumType) -> Iterator[str]:
    added = {name: n for name, n in enum.numbers.items() if n >= FIRST_ADDED_NUMBER}
    yield f"wire {path}: {' | '.join(name for name in enum.numbers if name not in added)}"
    yield from (f"wire {path} {name} = {number}" for name, number in added.items())
