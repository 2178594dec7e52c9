"""What the supervisor's forked child does on its way to being a container's first process."""

from __future__ import annotations

import fcntl
import os
import resource
import signal
import termios
import warnings  # noqa: F401 (else `os.execvpe` imports it in every child)
from contextlib import suppress

from runrig._agent.supervisor import kernel
from runrig._agent.supervisor.keeper import keep
from runrig._agent.supervisor.protocol import read_message
from runrig._agent.supervisor.rights import Failure, acting_as, doing
from runrig._agent.supervisor.sandbox import open_sandbox
from runrig._agent.supervisor.tree import become_subreaper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_LINE = 3


def await_order(line: int, console: int | None, highest_descriptor: int) -> NoReturn:
    """`line` brings the order. It closes once the program runs, or is told why it does not.
    `console` is a terminal, or a pipe for standard input.
    """
    try:
        signal.set_wakeup_fd(-1)
        if console is not None:
            os.dup2(console, 0)
        os.dup2(line, _LINE, inheritable=False)
        os.closerange(_LINE + 1, highest_descriptor + 1)
        os.setsid()
        become_subreaper()
        _become_task(read_message(_LINE))
    except Failure as failure:
        os.write(_LINE, str(failure).encode(errors="replace")[:4096])
    finally:
        os._exit(127)


def _become_task(order: dict[str, Any]) -> None:
    setup = order["setup"]
    _join_cgroups(setup.get("cgroups", ()))
    with doing("enter the sandbox"):
        os.fchdir(open_sandbox(order["directory"], order["id"]))
    if "runc" in setup:
        with acting_as(order["account"]):
            _furnish(order)
        keep(setup["runc"], order["account"], _LINE)
    _limit(setup)
    _become_user(order["account"])
    _furnish(order)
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


def _furnish(order: dict[str, Any]) -> None:
    with doing("open stdout and stderr"):
        _set_streams(order)
    for source, target in order["setup"].get("links", ()):
        with doing(f"link the volume {target[:200]!r}"):
            if not os.path.exists(source):
                os.makedirs(source, exist_ok=True)
            os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
            os.symlink(source, target)


def _set_streams(order: dict[str, Any]) -> None:
    if order["terminal"]:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
    for target, name in ((1, "stdout"), (2, "stderr")):
        path = os.devnull if order["quiet"] else name
        os.dup2(0 if order["terminal"] else os.open(path, flags), target)


def _execute(order: dict[str, Any]) -> None:
    program, arguments, environment = order["program"], order["arguments"], order["environment"]
    if directory := order.get("working_directory"):
        with doing(f"enter the working directory {directory[:200]!r}"):
            os.chdir(directory)
    with doing(f"run {program[:200]!r}"):
        if "/" in program:
            os.execve(program, arguments, environment)
        # `os.execvpe` converts the environment anew for each miss, so it gets only the failures.
        for place in environment.get("PATH", os.defpath).split(":"):
            if os.access(path := f"{place or '.'}/{program}", os.X_OK):
                with suppress(OSError):
                    os.execve(path, arguments, environment)
        os.execvpe(program, arguments, environment)
