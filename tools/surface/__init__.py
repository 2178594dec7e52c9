"""Everything that is public, derived from the code, one promise to a line."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

import runrig
from runrig._internal.agent.core import stored_state
from runrig._internal.agent.isolators.images import store as images
from runrig._internal.jobs import api
from runrig._internal.master.core.state import registry
from runrig._internal.queue import history_store
from runrig._internal.store import archive, namespace
from runrig._internal.store.zookeeper import nodes
from runrig._internal.supervisor import journal
from tools.command_lines import command_lines
from tools.surface import python, served

LIST = Path(__file__).parents[2] / "docs/surface.txt"
PRIVATE_VARIABLES = {"RUNRIG_VALUE_"}


def derive() -> list[str]:
    parts = (python.lines(), _commands(), _variables(), _job_bodies(), served.lines(), _formats())
    return [line for part in parts for line in sorted(set(part))]


def _commands() -> Iterator[str]:
    for name, line in command_lines().items():
        yield f"command {name}"
        if name != "local":  # It takes the flags of both servers.
            yield from (f"command {name} {option.form}" for option in line.options())


def _variables() -> Iterator[str]:
    for path in Path(runrig.__file__).parent.rglob("*.py"):
        names = set(re.findall(r'"(RUNRIG_\w+)', path.read_text())) - PRIVATE_VARIABLES
        yield from (f"variable {name}" for name in names)


def _job_bodies() -> Iterator[str]:
    for body in served.job_bodies():
        for field in msgspec.inspect.type_info(body).fields:  # type: ignore[attr-defined]
            optional = "" if field.required else "?"
            yield f"json {body.__qualname__}.{field.name}{optional}: {_json_type(field.type)}"
    yield f"json header {api.FIELD_HEADER}"


def _json_type(kind: msgspec.inspect.Type) -> str:
    match kind:
        case msgspec.inspect.UnionType(types):
            return " | ".join(sorted(map(_json_type, types)))
        case msgspec.inspect.LiteralType(values):
            return " | ".join(sorted(map(repr, values)))
        case msgspec.inspect.VarTupleType(item):
            return f"[{_json_type(item)}, ...]"
        case msgspec.inspect.TupleType(items):
            return f"[{', '.join(map(_json_type, items))}]"
        case msgspec.inspect.DictType(_, value):
            return f"{{*: {_json_type(value)}}}"
        case msgspec.inspect.StructType(body):
            return body.__qualname__
    return type(kind).__name__.removesuffix("Type").lower().replace("none", "null")


def _formats() -> Iterator[str]:
    versions = {
        "master-store": namespace.FORMAT_VERSION,
        "registry": registry.FORMAT_VERSION,
        "jobs": api.FORMAT_VERSION,
        "history": history_store.FORMAT_VERSION,
        "zookeeper": nodes.FORMAT_VERSION,
        "backup": archive.FORMAT_VERSION,
        "agent-store": stored_state.FORMAT_VERSION,
        "journal": journal.FORMAT,
        "images": int(images.FORMAT.split()[-1]),
    }
    for name, newest in versions.items():
        yield from (f"format {name} {version}" for version in range(1, newest + 1))
