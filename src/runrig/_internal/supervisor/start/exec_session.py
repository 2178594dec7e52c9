"""The start of a `runrig exec`, and the process that stands for it.

That process stays outside the task's cgroups, as the command's parent. It passes signals on, and
when the command ends, or `END_SIGNAL` comes, it kills all that the command has started. So nothing
falls to the supervisor, which might take it for a task's and count it against that.
"""

from __future__ import annotations

import fcntl
import os
import signal
import termios
import time
from contextlib import suppress

from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.linux.markers import ProcessScan
from runrig._internal.supervisor.linux.privileges import doing
from runrig._internal.supervisor.linux.processes import (
    become_subreaper,
    children,
    is_same_file,
    kill_trees,
    read_proc,
    send_signal,
)
from runrig._internal.supervisor.start.keeper import end_with

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from runrig._internal.supervisor.messages import ExecSettings, StartContainer

END_SIGNAL = signal.SIGALRM  # Until it is blocked it kills, which then does as well.

_TITLE = "runrig-exec"
_SIGNALS = signal.valid_signals()
_KILL_SECONDS = 2.0
_NS_GET_USERNS = 0xB701


def begin(order: StartContainer, settings: ExecSettings, connection: int) -> None:
    """Fork, and return in the child, which then has its streams and is to become the command."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    with doing("start a process"):
        command = kernel.fork()
    if command:
        os.close(connection)
        _stand_for(command, order, settings)
    os.setsid()
    if order.setup.runc:
        become_subreaper()
    with doing("open its streams"):
        for number, (path, inode) in enumerate(settings.streams):
            _open_stream(number, path, inode, order)
        if order.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    os.umask(settings.umask)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def enter_namespaces(order: StartContainer, settings: ExecSettings) -> None:
    """Join the /dev/shm and the IPC objects that `shared_memory.make_own` gave the task.

    runc has the mounts of a task that it runs. A namespace that the task has made for itself is
    left alone: among mounts of a user's choosing, any setuid program would make that user root.
    """
    if os.geteuid() != 0:
        return
    for kind in ("ipc",) if order.setup.runc else ("ipc", "mnt"):
        path = f"/proc/{settings.task_pid}/ns/{kind}"
        with doing("enter the task's namespaces"), suppress(FileNotFoundError):
            namespace = os.open(path, os.O_RDONLY)
            pinned = f"/proc/self/fd/{namespace}"
            owner = f"/proc/self/fd/{fcntl.ioctl(namespace, _NS_GET_USERNS)}"
            is_new = not is_same_file(pinned, f"/proc/self/ns/{kind}")
            if is_new and is_same_file(owner, "/proc/self/ns/user"):
                kernel.enter_namespace(pinned)


def _open_stream(number: int, path: str, inode: int, order: StartContainer) -> None:
    """Open one of the agent's pipes, or its terminal, as this descriptor."""
    found = os.open(path, os.O_PATH)
    if os.fstat(found).st_ino != inode:  # The agent has died, and another process has its pid.
        raise ValueError("the agent has closed them")
    mode = os.O_RDWR if order.terminal else os.O_WRONLY if number else os.O_RDONLY
    stream = os.open(f"/proc/self/fd/{found}", mode | os.O_NOCTTY | os.O_NONBLOCK)
    os.set_blocking(stream, True)
    if order.account:  # Or it could not open /dev/stdout.
        os.fchown(stream, order.account[0], -1)
    os.dup2(stream, number)


def _stand_for(command: int, order: StartContainer, settings: ExecSettings) -> NoReturn:
    """See the command to its end, kill what it has left, and end as it did."""
    kernel.set_title(_TITLE)
    own = os.getpid()
    wait_status = _pass_signals(command)

    def left() -> set[int]:
        _reap(command)
        return {*children(own, own), *_left_in_container(order, settings)}

    kill_trees(left, time.monotonic() + _KILL_SECONDS)
    end_with(wait_status)


def _pass_signals(command: int) -> int:
    """Signal the command's group until it ends or is to be killed. Return its wait status."""
    while (wait_status := _reap(command)) is None:
        if (number := signal.sigwait(_SIGNALS)) == END_SIGNAL:
            return signal.SIGKILL
        if number != signal.SIGCHLD:
            send_signal(-command, number)
    return wait_status


def _reap(command: int) -> int | None:
    """Collect the children that have exited. Return the command's wait status, if it is one."""
    statuses = {}
    with suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[reaped[0]] = reaped[1]
    return statuses.get(command)


def _left_in_container(order: StartContainer, settings: ExecSettings) -> set[int]:
    """Return the command's orphans in a pid namespace, which fall to its process 1, not to us."""
    if not order.setup.runc:
        return set()
    markers: set[int | str] = {order.id, *(f"pipe:[{inode}]" for _, inode in settings.streams)}
    with suppress(OSError, ValueError), open(f"{order.setup.runc.workspace}/pid", "rb") as file:
        markers.add(int(file.read()))  # Its session.
    found = ProcessScan().processes_with(markers)
    return {pid for pid in found if read_proc(pid, "cmdline")}  # A zombie has none.
