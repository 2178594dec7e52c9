"""The fields that job options have in requests, in the stored spec and in a job's view.

`make reference` generates this module from `table.py`, so change the table instead.
"""

from typing import Annotated

from msgspec import Meta, Struct

TerminalCells = Annotated[int, Meta(ge=0, le=65535)]


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The options that a retry can change. Values are written as on the command line."""

    role: str | None = None
    cpus: float | str | None = None
    mem: str | int | float | None = None
    time: str | int | float | None = None
    gpus: int | str | None = None
    gpu_mem: str | int | float | None = None
    resource: dict[str, float | str] | None = None
    on: dict[str, str | int | float] | None = None
    retries: int | str | None = None
    priority: int | str | None = None
    notice: str | int | None = None
    parallel: int | str | None = None
    check_grace: str | int | float | None = None
    image: str | None = None
    mount: tuple[str, ...] | None = None
    volume: tuple[str, ...] | None = None
    env: dict[str, str] | None = None
    env_all: dict[str, str] | None = None
    cwd: str | None = None
    send: str | None = None
    output: str | None = None
    error: str | None = None
    results: str | None = None
    no_requeue: bool | None = None


class UpdateOptions(Options, frozen=True, kw_only=True):
    """The options that an update can change."""

    name: str | None = None
    notify: tuple[str, ...] | None = None
    begin: str | None = None


class Spec(UpdateOptions, frozen=True, kw_only=True):
    """One job of a submission, with all of its options."""

    command: tuple[str, ...] | str
    script: bytes | None = None
    tty: bool | tuple[TerminalCells, TerminalCells] = False
    stdin: bool = False
    array: str | int | None = None
    each: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    grid: dict[str, tuple[str | int | float | bool, ...]] | None = None
    nodes: int | str | None = None
    until_rank: int | str | None = None
    service: bool = False
    port: tuple[str, ...] = ()
    check: str | None = None
    hold: bool = False
    after: tuple[str | int, ...] = ()
    after_any: tuple[str | int, ...] = ()
    after_fail: tuple[str | int, ...] = ()
    after_each: tuple[str | int, ...] = ()
    results_of: tuple[str | int, ...] = ()


class StoredOptions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The plain options of a `JobSpec`, once they are checked."""

    script: bytes | None = None
    tty: bool | tuple[int, int] = False
    stdin: bool = False
    seconds: float | None = None
    retries: int = 0
    priority: int = 0
    notify: tuple[str, ...] = ()
    items: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    grid: tuple[tuple[str, tuple[str, ...]], ...] = ()
    parallel: int | None = None
    until_rank: int | None = None
    service: bool = False
    ports: tuple[str, ...] = ()
    check: str | None = None
    check_grace: float | None = None
    image: str | None = None
    inherited: dict[str, str] = {}
    cwd: str | None = None
    send: str | None = None
    output: str | None = None
    error: str | None = None
    results: str | None = None
    no_requeue: bool = False


class ShownOptions(Struct, frozen=True, kw_only=True):
    """The plain options of an `api.Job`."""

    time_seconds: float | None
    retries: int
    priority: int
    notify: tuple[str, ...]
    parallel: int | None
    until_rank: int | None
    check_grace_seconds: float | None
    image: str | None
    output: str | None
    error: str | None
    results: str | None
    no_requeue: bool
