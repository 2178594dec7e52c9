"""Starting, signalling and reaping.

Each container's first process is made a subreaper, so whatever it starts stays beneath it, however
it detaches itself. When it ends, the rest falls to the supervisor. So any child that the supervisor
did not start is a stray from a container that has ended.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from runrig._agent.supervisor.adoption import Adoptee
from runrig._agent.supervisor.console import Console
from runrig._agent.supervisor.spares import KEPT_SECONDS, Spares
from runrig._agent.supervisor.tree import birth_of, children, family, send_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from runrig._agent.supervisor.journal import Journal
    from runrig._agent.supervisor.poller import Poller

    Message = dict[str, Any]

_PATIENCE_SECONDS = 2.0  # With a process that SIGKILL does not end.
_CENSUS_SECONDS = 5.0


class Container:
    def __init__(self, name: str, pid: int, durable: bool) -> None:
        self.name, self.pid, self.durable = name, pid, durable
        self.report: int | None = None  # Closes on exec, or says why that failed.
        self.console: Console | None = None
        self.adoptee: Adoptee | None = None
        self.is_running = True
        self.had_sigterm = False
        self.in_grace: set[int] = set()  # These had SIGTERM, and may outlast the first process.
        self.report_by = 0.0
        self.outcome: Message = {}


class Containers:
    def __init__(self, journal: Journal, poller: Poller, tell: Callable[[Message], None]) -> None:
        self.by_name: dict[str, Container] = {}  # Until its end is reported.
        self._journal, self._poller, self._tell = journal, poller, tell
        self._spares = Spares()
        self._children: dict[int, Container] = {}
        self._adopted: list[Container] = []
        self._ending: list[Container] = []
        self._strays: dict[int, float] = {}  # When each was killed.
        self._census_at = time.monotonic() + _CENSUS_SECONDS
        for entry in journal.entries.values():
            if "wait_status" not in entry:
                self._adopt(entry)

    @property
    def longest_wait(self) -> float | None:
        if self._ending:
            return 0.1
        return KEPT_SECONDS if self._spares.lines else _CENSUS_SECONDS if self._adopted else None

    def reports(self) -> list[Message]:
        starting = {name for name, item in self.by_name.items() if item.report is not None}
        return [
            {**entry, "starting": True} if name in starting else entry
            for name, entry in self._journal.entries.items()
        ]

    def obey(self, order: Message) -> None:
        container = self.by_name.get(name := order["id"])
        if container is None:
            if "program" in order:
                self._start(order)
            elif "forget" in order and name in self._journal.entries:
                self._journal.note(name, {"forgotten": True})
        elif order.get("force"):
            self.kill(container)
        elif "force" in order:
            self.terminate(container)
        elif "signal" in order and container.is_running:
            send_signal(-container.pid, order["signal"])
        elif "window" in order and container.console:
            container.console.resize(order["window"])
        elif "input" in order and container.console:
            container.console.write(order["input"])
        elif "input" in order:
            self._tell({"id": name, "consumed": True})

    def terminate(self, container: Container) -> None:
        """Each process gets the signal once, and the group's newest do not miss it."""
        if container.had_sigterm or not container.is_running:
            return
        container.had_sigterm, container.in_grace = True, set(family(container.pid))
        if container.adoptee:
            container.adoptee.take_census()
        for pid in container.in_grace:
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != container.pid:
                    send_signal(pid, signal.SIGTERM)
        send_signal(-container.pid, signal.SIGTERM)

    def kill(self, container: Container) -> None:
        container.in_grace.clear()
        if container.is_running:
            if container.adoptee:
                container.adoptee.take_census()
            send_signal(container.pid, signal.SIGKILL)

    def attend(self) -> None:
        self._reap()
        self._spares.dismiss_if_idle()
        if self._ending:
            self._clear_up()
        if self._adopted and time.monotonic() > self._census_at:
            for container in self._adopted:
                assert container.adoptee
                container.adoptee.take_census()
            self._census_at = time.monotonic() + _CENSUS_SECONDS

    def close(self) -> None:
        self._spares.dismiss()

    def _start(self, order: Message) -> None:
        name, console = order["id"], None
        try:
            if order.get("terminal") or order.get("stdin"):
                consumed = {"id": name, "consumed": True}
                console = Console(order, self._poller, lambda: self._tell(consumed))
            pid, report = self._spares.start(order, console.theirs if console else None)
        except OSError as error:
            if console:
                console.close()
            failure = f"Cannot start a process: {error.strerror}"
            self._conclude(name, {"wait_status": None, "failure": failure})
            return
        container = self.by_name[name] = Container(name, pid, order["durable"])
        container.report, container.console = report, console
        self._journal.note(name, {"pid": pid, "birth": birth_of(pid), "durable": order["durable"]})
        self._children[pid] = container
        self._poller.watch(report, lambda: self._read_report(container))

    def _adopt(self, entry: Message) -> None:
        container = Container(entry["id"], entry["pid"], entry.get("durable", False))
        adoptee = container.adoptee = Adoptee(container.pid, entry["birth"])
        container.outcome["adopted"] = True
        self.by_name[container.name] = container
        if adoptee.pidfd is None:
            container.is_running = False
            self._ending.append(container)
        else:
            self._adopted.append(container)
            self._poller.watch(adoptee.pidfd, lambda: self._on_adoptee_exit(container))

    def _read_report(self, container: Container) -> None:
        if container.report is None:
            return
        try:
            failure = os.read(container.report, 8192).decode(errors="replace")
        except ConnectionError:  # It was killed before it had read its order.
            failure = ""
        self._poller.unwatch(container.report)
        os.close(container.report)
        container.report = None
        if failure:
            container.outcome["failure"] = failure
        else:
            self._tell({"id": container.name, "pid": container.pid})

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, wait_status, usage = reaped
                self._strays.pop(pid, None)
                self._spares.forget(pid)
                if container := self._children.pop(pid, None):
                    self._read_report(container)
                    container.outcome.update(
                        wait_status=wait_status, peak_memory=usage.ru_maxrss * 1024
                    )
                    self._on_exit(container)

    def _on_adoptee_exit(self, container: Container) -> None:
        assert container.adoptee and container.adoptee.pidfd is not None
        self._poller.unwatch(container.adoptee.pidfd)
        self._adopted.remove(container)
        self._on_exit(container)

    def _on_exit(self, container: Container) -> None:
        container.is_running = False
        container.report_by = time.monotonic() + _PATIENCE_SECONDS
        self._ending.append(container)
        if not container.in_grace:
            send_signal(-container.pid, signal.SIGKILL)

    def _clear_up(self) -> None:
        """Kill the strays, and report a container's end once they are gone."""
        now = time.monotonic()
        orphans = set(children(os.getpid(), os.getpid())).difference(
            self._children, self._spares.lines
        )
        spared = set().union(*(container.in_grace for container in self.by_name.values()))
        for pid in orphans - spared - self._strays.keys():
            self._strays[pid] = now
            send_signal(pid, signal.SIGKILL)
        settled = all(now > since + _PATIENCE_SECONDS for since in self._strays.values())
        for container in list(self._ending):
            if container.adoptee:
                if _has_cleared_up(container, container.adoptee):
                    container.outcome["wait_status"] = container.adoptee.close()
                    self._finish(container)
            elif container.in_grace & orphans:
                container.report_by = now + _PATIENCE_SECONDS
            elif settled or now > container.report_by:
                self._finish(container)

    def _finish(self, container: Container) -> None:
        self._ending.remove(container)
        del self.by_name[container.name]
        if container.console:
            container.console.close()
        self._conclude(container.name, container.outcome)

    def _conclude(self, name: str, outcome: Message) -> None:
        self._journal.note(name, outcome)
        self._tell({"id": name, **outcome})


def _has_cleared_up(container: Container, adoptee: Adoptee) -> bool:
    survivors = adoptee.survivors()
    if container.in_grace & survivors:
        return False
    for pid in survivors:
        send_signal(pid, signal.SIGKILL)
    return not adoptee.awaits_reaping()
