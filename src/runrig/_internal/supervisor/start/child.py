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
from runrig._internal.supervisor.messages import Account, ProcessSetup, StartContainer, StartFailed
from runrig._internal.supervisor.protocol import encode, receive_only_message
from runrig._internal.supervisor.start import exec_session, job_setup, shared_memory
from runrig._internal.supervisor.start.keeper import keep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_SOCKET = 3
_LONGEST_MESSAGE_BYTES = 4096


def await_order(connection: int, console: int | None, highest_descriptor: int) -> NoReturn:
    """Wait for a `StartContainer`, and become that container's first process.

    `connection` closes once the program runs, or else is sent `StartFailed`. `console` is a
    terminal, or a pipe for standard input.
    """
    try:
        signal.set_wakeup_fd(-1)
        if console is not None:
            os.dup2(console, 0)
        os.dup2(connection, _SOCKET, inheritable=False)
        os.closerange(_SOCKET + 1, highest_descriptor + 1)
        os.setsid()
        become_subreaper()
        supervisor = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, _SOCKET)
        _become_task(*receive_only_message(supervisor))
    except StartFailure as failure:
        text = str(failure).encode(errors="replace")[:_LONGEST_MESSAGE_BYTES]
        failed = StartFailed(text.decode(errors="replace"), failure.code, failure.errno)
        os.write(_SOCKET, encode(failed))
    finally:
        os._exit(127)


def _become_task(order: StartContainer, logs: list[int]) -> None:
    """Go through the steps of a start, in order. It returns only by an exception."""
    setup = order.setup
    if order.exec:
        exec_session.begin(order, order.exec, _SOCKET)
    _join_cgroups(setup.cgroups)
    if order.exec:
        exec_session.enter_namespaces(order, order.exec)
    with doing("enter the sandbox"):
        os.fchdir(open_sandbox(order.sandbox, order.id))
    if order.job or order.exec:
        job_setup.reset_inherited_limits()
    has_own_mounts = setup.runc is not None or setup.own_shm is not None
    if has_own_mounts:  # What it makes for its user is made first, on the machine's file systems.
        with acting_as(order.account):
            _prepare_files(order, logs)
    if setup.own_shm is not None:
        shared_memory.make_own(setup.own_shm, order.account)
    if setup.runc:
        keep(order, setup.runc, _SOCKET)
    _limit(setup)
    _become_user(order.account)
    if not has_own_mounts:
        _prepare_files(order, logs)
    if directory := order.working_directory:
        with doing(f"enter the working directory {directory[:200]!r}"):
            os.chdir(directory)
    if order.job or order.exec:
        job_setup.execute(order)
    _execute(order)


def _join_cgroups(paths: tuple[str, ...]) -> None:
    with doing("join its cgroup"):
        for path in paths:
            os.write(descriptor := os.open(path, os.O_WRONLY), b"0")
            os.close(descriptor)


def _limit(setup: ProcessSetup) -> None:
    for name, soft, hard in setup.rlimits:
        with doing(f"set {name}"):
            resource.setrlimit(kernel.RLIMIT_NUMBERS[name], (soft, hard))
    if setup.no_new_privileges:
        kernel.forgo_new_privileges()


def _become_user(account: Account | None) -> None:
    if account:
        uid, gid, groups = account
        with doing(f"become user {uid}"):
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)


def _prepare_files(order: StartContainer, logs: list[int]) -> None:
    """Open the output streams, and make a job's files and the volumes' links, as the user."""
    if order.exec:  # It has its streams, and needs no file.
        return
    with doing("open stdout and stderr"):
        _set_streams(order, logs)
    if order.job:
        job_setup.prepare_files(order.job, order.script)
    for source, target in order.setup.links:
        with doing(f"link the volume {target[:200]!r}"):
            if not os.path.exists(source):
                os.makedirs(source, exist_ok=True)
            os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
            os.symlink(source, target)


def _set_streams(order: StartContainer, logs: list[int]) -> None:
    """Set stdout and stderr. `logs` are a job's pipes: one for each stream, or one for both."""
    if order.terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        sources = [0]
    else:
        paths = [os.devnull] if order.discards_output else ["stdout", "stderr"]
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW
        sources = logs or [os.open(path, flags) for path in paths]
    os.dup2(sources[0], 1)
    os.dup2(sources[-1], 2)


def _execute(order: StartContainer) -> None:
    program, arguments, environment = order.program, order.arguments, order.environment
    with doing(f"run {program[:200]!r}"):
        if "/" in program:
            os.execve(program, arguments, environment)
        # `os.execvpe` converts the environment anew for each miss, so it gets only the failures.
        for place in environment.get("PATH", os.defpath).split(":"):
            if os.access(path := f"{place or '.'}/{program}", os.X_OK):
                with suppress(OSError):
                    os.execve(path, arguments, environment)
        os.execvpe(program, arguments, environment)
