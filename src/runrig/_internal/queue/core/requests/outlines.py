"""The outline of a job: what users see of one another's, as in Slurm's `squeue`.

`_SHOWN` lists what an outline has. Every other field is left blank, so one that is added to the API
is private until it is listed here. An outline keeps the type of the whole view, so that a program
can read a listing which has both.
"""

import functools
from collections.abc import Container
from typing import TypeVar

from msgspec import Struct, inspect
from msgspec.structs import replace

from runrig._internal.jobs import api

_View = TypeVar("_View", bound=Struct)

_SHOWN: dict[type[Struct], tuple[str, ...]] = {
    api.Job: (
        *("id", "name", "user", "role", "kind", "priority"),
        *("after", "after_any", "after_fail", "after_each", "results_of"),
        *("state", "tasks", "counts", "submitted_at", "estimated_start", "started_at", "ended_at"),
        *("cpus", "mem_mb", "gpus", "resources", "time_seconds", "parallel"),
        *("hold", "held_tasks", "begin_at"),
        *("gpu_models", "gpu_mem_mb"),
    ),
    api.Task: ("index", "state", "hold", "attempts", "attempt"),
    api.Attempt: ("number", "task_id", "agent_id", "host", "launched_at", "started_at", "ended_at"),
    # The answers about one job.
    api.Tasks: ("job", "index", "tasks", "total"),
    api.Changes: ("job", "index", "tasks", "cursor", "more"),
    api.Waited: ("job", "index", "state"),
    api.Why: ("job", "text"),  # `why.py` chooses its words for the reader.
}
_BLANKS: dict[type[inspect.Type], object] = {
    inspect.BoolType: False,
    inspect.IntType: 0,
    inspect.FloatType: 0.0,
    inspect.StrType: "",
    inspect.VarTupleType: (),
    inspect.DictType: {},
}


def censored(answer: object, private: Container[str]) -> object:
    """Return an answer of the API, with the jobs of the `private` users reduced to outlines."""
    if isinstance(answer, api.Jobs):
        jobs = (_outline(job) if job.user in private else job for job in answer.jobs)
        return replace(answer, jobs=tuple(jobs))
    job = getattr(answer, "job", None)
    if isinstance(answer, Struct) and isinstance(job, api.Job) and job.user in private:
        return _outline(answer)
    return answer


def _outline(view: _View) -> _View:
    kind = type(view)
    fields = _blanks(kind) | {name: _outline_of_value(getattr(view, name)) for name in _SHOWN[kind]}
    if kind is api.Job:
        fields["outline"] = True
    return kind(**fields)


def _outline_of_value(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_outline_of_value, value))
    return _outline(value) if isinstance(value, Struct) else value


@functools.cache
def _blanks(kind: type[Struct]) -> dict[str, object]:
    """Return a value that says nothing for each field that is not shown, and has no default."""
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    return {
        field.name: _blank(field.type)
        for field in info.fields
        if field.required and field.name not in _SHOWN[kind]
    }


def _blank(info: inspect.Type) -> object:
    if isinstance(info, inspect.UnionType):
        return None if info.includes_none else _blank(info.types[0])
    return _BLANKS[type(info)]
