"""The program that starts, signals and reaps an agent's processes.

A fork costs in proportion to the memory that a process has, and to how much of it both halves then
touch. So this runs under `python -I -S`, imports little and keeps to plain system calls. Its
standard input is a socket to the agent. When that closes, it kills everything and exits.

Each container's first process is made a subreaper, so whatever it starts stays beneath it, however
it detaches itself. When it ends, the rest falls to the supervisor. So any child that the supervisor
did not start is a stray from a container that has ended.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import select
import signal
import time
import warnings  # noqa: F401 (else `os.execvpe` imports it in every child)
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    Message = dict[str, Any]

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 2.0  # With a process that SIGKILL does not end.
_prctl = ctypes.CDLL(None).prctl


def frame(message: Message) -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(4) + data


def _children(pid: int, thread: int | str) -> list[int]:
    with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as file:
        return list(map(int, file.readall().split()))
    return []


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    members = [pid]
    for member in members:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{member}/task"):
                members += _children(member, thread)
    return members


def send_signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _become_task(order: Message, report: int) -> NoReturn:
    doing, program = "enter the sandbox", order["program"]
    try:
        os.setsid()
        _become_subreaper()
        os.chdir(order["directory"])
        if order["account"]:
            uid, gid, groups = order["account"]
            doing = f"become user {uid}"
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
        doing = "open stdout and stderr"
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for target, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), target)
        doing = ""
        execute = os.execve if "/" in program else os.execvpe
        execute(program, order["arguments"], order["environment"])
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        doing = doing or f"run {program[:200]!r}"
        os.write(report, f"Cannot {doing}: {cause}".encode(errors="replace"))
    finally:
        os._exit(127)


class _Container:
    def __init__(self, name: str, pid: int, report: int) -> None:
        self.name, self.pid = name, pid
        self.report: int | None = report  # Closes on exec, or says why that failed.
        self.failure = ""
        self.wait_status = 0
        self.in_grace: set[int] = set()  # These had SIGTERM, and may outlast the first process.
        self.report_by = 0.0


class _Supervisor:
    def __init__(self) -> None:
        self._input = bytearray()
        self._output: list[Message] = []
        self._containers: dict[str, _Container] = {}
        self._running: dict[int, _Container] = {}
        self._ending: list[_Container] = []
        self._strays: dict[int, float] = {}  # When each was killed.
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._connected = True

    def run(self) -> None:
        _become_subreaper()
        wakeups, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        # Tasks would inherit a signal that is ignored, as Python has the last two, but no handler.
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, lambda *_: None)
        self._watch(wakeups, lambda: os.read(wakeups, 256))
        self._watch(0, self._read_orders)
        while self._connected or self._containers:
            for descriptor, _ in self._poll.poll(100 if self._ending else None):
                self._readers[descriptor]()
            self._reap()
            if self._ending:
                self._clear_up()
            self._flush()

    def _watch(self, descriptor: int, reader: Callable[[], object]) -> None:
        self._readers[descriptor] = reader
        self._poll.register(descriptor, select.POLLIN)

    def _unwatch(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._poll.unregister(descriptor)

    def _read_orders(self) -> None:
        try:
            data = os.read(0, 2**16)
        except OSError:
            data = b""
        if not data:
            self._connected = False
            self._unwatch(0)
            for container in self._containers.values():
                self._kill(container)
        self._input += data
        while len(self._input) >= (end := 4 + int.from_bytes(self._input[:4])):
            order = marshal.loads(self._input[4:end])
            del self._input[:end]
            self._obey(order)

    def _obey(self, order: Message) -> None:
        if "program" in order:
            self._start(order)
        elif (container := self._containers.get(order["id"])) is None:
            return
        elif order.get("force"):
            self._kill(container)
        elif self._running.get(container.pid) is not container:
            return
        elif "signal" in order:
            send_signal(-container.pid, order["signal"])
        else:
            self._terminate(container)

    def _flush(self) -> None:
        if self._output:
            data = b"".join(map(frame, self._output))
            self._output.clear()
            with suppress(OSError):
                while data:
                    data = data[os.write(0, data) :]

    def _start(self, order: Message) -> None:
        try:
            pid, report = _fork(order)
        except OSError as error:
            failure = f"Cannot start a process: {error.strerror}"
            self._output.append({"id": order["id"], "failure": failure})
            return
        container = _Container(order["id"], pid, report)
        self._containers[container.name] = self._running[pid] = container
        self._watch(report, lambda: self._read_report(container))

    def _read_report(self, container: _Container) -> None:
        if container.report is None:
            return
        container.failure = os.read(container.report, 8192).decode(errors="replace")
        self._unwatch(container.report)
        os.close(container.report)
        container.report = None
        if not container.failure:
            self._output.append({"id": container.name, "pid": container.pid})

    def _terminate(self, container: _Container) -> None:
        """Each process gets the signal once, and the group's newest do not miss it."""
        container.in_grace = set(family(container.pid))
        for pid in container.in_grace:
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != container.pid:
                    send_signal(pid, signal.SIGTERM)
        send_signal(-container.pid, signal.SIGTERM)

    def _kill(self, container: _Container) -> None:
        container.in_grace.clear()
        if self._running.get(container.pid) is container:
            send_signal(container.pid, signal.SIGKILL)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, wait_status, _ = reaped
                self._strays.pop(pid, None)
                if container := self._running.pop(pid, None):
                    self._read_report(container)
                    container.wait_status = wait_status
                    container.report_by = time.monotonic() + _PATIENCE_SECONDS
                    self._ending.append(container)
                    if not container.in_grace:
                        send_signal(-pid, signal.SIGKILL)

    def _clear_up(self) -> None:
        """Kill the strays, and report a container's end once they are gone."""
        now = time.monotonic()
        orphans = set(_children(os.getpid(), os.getpid())) - self._running.keys()
        spared = set().union(*(container.in_grace for container in self._containers.values()))
        for pid in orphans - spared - self._strays.keys():
            self._strays[pid] = now
            send_signal(pid, signal.SIGKILL)
        settled = all(now > since + _PATIENCE_SECONDS for since in self._strays.values())
        for container in list(self._ending):
            if container.in_grace & orphans:
                container.report_by = now + _PATIENCE_SECONDS
            elif settled or now > container.report_by:
                self._ending.remove(container)
                del self._containers[container.name]
                outcome = {"failure": container.failure, "wait_status": container.wait_status}
                self._output.append({"id": container.name, **outcome})


def _fork(order: Message) -> tuple[int, int]:
    report, write_end = os.pipe()
    try:
        if not (pid := os.fork()):
            _become_task(order, write_end)
    except OSError:
        os.close(report)
        raise
    finally:
        os.close(write_end)
    return pid, report


if __name__ == "__main__":
    # Tasks would inherit what the agent's parent ignored, as under nohup.
    for ignored in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(ignored, signal.SIG_DFL)
    _Supervisor().run()
