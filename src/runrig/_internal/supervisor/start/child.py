"""What the supervisor's forked child does on its way to being a container's first process."""

from __future__ import annotations

import fcntl
import os
import resource
import signal
import socket
import termios
import warnings  # noqa: F401 (else `os.execvpe` imports it in every child)
from contextlib import suppress

from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.linux.privileges import (
    StartFailure,
    acting_as,
    doing,
    open_sandbox,
)
from runrig._internal.supervisor.linux.processes import become_subreaper
from runrig._internal.supervisor.protocol import read_message
from runrig._internal.supervisor.start import job_setup, shared_memory
from runrig._internal.supervisor.start.keeper import keep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_LINE = 3


def await_order(line: int, console: int | None, highest_descriptor: int) -> NoReturn:
    """`line` brings the order. It closes once the program runs, or is told why it does not:
    a byte for the failure's code, and its text. `console` is a terminal, or a pipe for standard
    input.
    """
    try:
        signal.set_wakeup_fd(-1)
        if console is not None:
            os.dup2(console, 0)
        os.dup2(line, _LINE, inheritable=False)
        os.closerange(_LINE + 1, highest_descriptor + 1)
        os.setsid()
        become_subreaper()
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, _LINE)
        _become_task(*read_message(connection))
    except StartFailure as failure:
        os.write(_LINE, bytes([failure.code]) + str(failure).encode(errors="replace")[:4096])
    finally:
        os._exit(127)


def _become_task(order: dict[str, Any], logs: list[int]) -> None:
    setup, is_job = order["setup"], bool(order["job"])
    _join_cgroups(setup.get("cgroups", ()))
    with doing("enter the sandbox"):
        os.fchdir(open_sandbox(order["directory"], order["id"]))
    if is_job:
        job_setup.shed_the_agents_settings()
    is_set_apart = "runc" in setup or "own_shm" in setup
    if is_set_apart:  # What it makes for its user is made first, on the machine's file systems.
        with acting_as(order["account"]):
            _furnish(order, logs)
    if "own_shm" in setup:
        shared_memory.make_own(setup["own_shm"], order["account"])
    if "runc" in setup:
        keep(order, _LINE)
    _limit(setup)
    _become_user(order["account"])
    if not is_set_apart:
        _furnish(order, logs)
    if directory := order.get("working_directory"):
        with doing(f"enter the working directory {directory[:200]!r}"):
            os.chdir(directory)
    if is_job:
        job_setup.execute(order)
    _execute(order)


def _join_cgroups(doors: list[str]) -> None:
    with doing("join its cgroup"):
        for door in doors:
            os.write(descriptor := os.open(door, os.O_WRONLY), b"0")
            os.close(descriptor)


def _limit(setup: dict[str, Any]) -> None:
    for name, soft, hard in setup.get("rlimits", ()):
        with doing(f"set {name}"):
            resource.setrlimit(kernel.RLIMIT_NUMBERS[name], (soft, hard))
    if setup.get("no_new_privileges"):
        kernel.forgo_new_privileges()


def _become_user(account: tuple[int, int, list[int]] | None) -> None:
    if account:
        uid, gid, groups = account
        with doing(f"become user {uid}"):
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)


def _furnish(order: dict[str, Any], logs: list[int]) -> None:
    with doing("open stdout and stderr"):
        _set_streams(order, logs)
    if order["job"]:
        job_setup.furnish(order["job"])
    for source, target in order["setup"].get("links", ()):
        with doing(f"link the volume {target[:200]!r}"):
            if not os.path.exists(source):
                os.makedirs(source, exist_ok=True)
            os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
            os.symlink(source, target)


def _set_streams(order: dict[str, Any], logs: list[int]) -> None:
    """`logs` are a job's pipes: one for each stream, or one for both."""
    if order["terminal"]:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        sources = [0]
    else:
        paths = [os.devnull] if order["quiet"] else ["stdout", "stderr"]
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
        sources = logs or [os.open(path, flags) for path in paths]
    os.dup2(sources[0], 1)
    os.dup2(sources[-1], 2)


def _execute(order: dict[str, Any]) -> None:
    program, arguments, environment = order["program"], order["arguments"], order["environment"]
    with doing(f"run {program[:200]!r}"):
        if "/" in program:
            os.execve(program, arguments, environment)
        # `os.execvpe` converts the environment anew for each miss, so it gets only the failures.
        for place in environment.get("PATH", os.defpath).split(":"):
            if os.access(path := f"{place or '.'}/{program}", os.X_OK):
                with suppress(OSError):
                    os.execve(path, arguments, environment)
        os.execvpe(program, arguments, environment)
