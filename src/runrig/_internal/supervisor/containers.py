"""Starting, signalling and reaping.

Each container's first process is made a subreaper, so whatever it starts stays beneath it, however
it detaches itself. When it ends, the rest falls to the supervisor. So any child that the supervisor
did not start is an orphan from a container that has ended. A job's are given time to finish, and
all others are strays, which are killed.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from runrig._internal.supervisor.console import Console
from runrig._internal.supervisor.container import PATIENCE_SECONDS, AdoptedProcess, Container
from runrig._internal.supervisor.helpers import Helpers
from runrig._internal.supervisor.job_task import JobTask
from runrig._internal.supervisor.lease import Lease
from runrig._internal.supervisor.linux.markers import ProcessScan, markers_of
from runrig._internal.supervisor.linux.processes import (
    children,
    send_signal,
    session_of,
    start_time_of,
)
from runrig._internal.supervisor.output.relays import Relays
from runrig._internal.supervisor.start.spares import KEPT_SECONDS, Spares

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from runrig._internal.supervisor.journal import Journal
    from runrig._internal.supervisor.poller import Poller

    Message = dict[str, Any]

_CENSUS_SECONDS = 5.0
_QUICK_SECONDS = 0.1
_PLANNED = ("umask", "logs", "results", "is_pausable", "has_input")


class Containers:
    def __init__(self, journal: Journal, poller: Poller, tell: Callable[[Message], None]) -> None:
        self.by_name: dict[str, Container] = {}  # Until its end is reported.
        self._journal, self._poller, self._tell = journal, poller, tell
        self._spares, self._helpers = Spares(), Helpers()
        self._relays = Relays(self._helpers, poller, journal)
        self._children: dict[int, Container] = {}
        self._adopted: list[Container] = []
        self._ending: list[Container] = []
        self._strays: dict[int, float] = {}  # When each was killed.
        self._owners: dict[int, JobTask] = {}  # Of the orphans that are no strays.
        self._bereaved: set[Container] = set()  # A process of each has ended since the last look.
        self._without_input: list[JobTask] = []
        self._census_at = time.monotonic() + _CENSUS_SECONDS
        running = [entry for entry in journal.entries.values() if "wait_status" not in entry]
        self._lease = Lease(has_tasks=bool(running))
        self._stop_again_at = self._stop_again_after = 0.0
        census = ProcessScan()
        for entry in running:
            self._adopt(entry, census)

    @property
    def longest_wait(self) -> float | None:
        left = self._lease.seconds_left
        waits = (
            _QUICK_SECONDS if self._ending or self._without_input else None,
            KEPT_SECONDS if self._spares.lines else None,
            _CENSUS_SECONDS if self._adopted else None,
            self._relays.longest_wait,
            min(left if left > 0 else self._stop_again_after, 3600) if self.by_name else None,
        )
        return min((wait for wait in waits if wait is not None), default=None)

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
            container.kill()
        elif "force" in order:
            container.terminate()
        elif "signal" in order and container.is_running:
            send_signal(-container.pid, order["signal"])
        elif "window" in order and container.console:
            container.console.resize(order["window"])
        elif "input" in order:
            if not container.write(order["input"]):
                self._tell({"id": name, "consumed": True})
        elif isinstance(container, JobTask):
            self._obey_for_job(container, order)

    def renew_lease(self, until: float) -> None:
        """One that ran out unseen, as on a frozen machine, has its effect first."""
        self._keep_to_the_lease()
        self._lease.renew(until)
        self._stop_again_at = self._stop_again_after = 0.0

    def lose_agent(self) -> None:
        for container in self.by_name.values():
            if not container.durable:
                container.kill()
            elif isinstance(container, JobTask):
                self._break_input(container, even_unused=False)

    def attend(self) -> None:
        self._reap()
        self._keep_to_the_lease()
        self._spares.dismiss_if_idle()
        if self._ending:
            self._clear_up()
        self._relays.attend()
        while self._without_input and time.monotonic() > (self._without_input[0].input_due_by or 0):
            self._without_input.pop(0).give_up_on_input()
        if self._adopted and time.monotonic() > self._census_at:
            for container in self._adopted:
                assert container.adoptee
                container.adoptee.take_census()
            self._census_at = time.monotonic() + _CENSUS_SECONDS

    def close(self) -> None:
        self._spares.dismiss()
        self._relays.dismiss()

    def _obey_for_job(self, task: JobTask, order: Message) -> None:
        if "notice" in order:
            task.notify(order["notice"], order["seconds"])
        elif "input_broke" in order:
            self._break_input(task, even_unused=True)
        elif "resume" in order and self._lease.seconds_left > 0:
            task.resume()
        elif "resume" in order and task.paused_at:
            self._tell({"id": task.name, "paused": task.paused_at})

    def _break_input(self, task: JobTask, even_unused: bool) -> None:
        task.break_input(even_unused)
        if task.input_due_by and task not in self._without_input:
            self._without_input.append(task)

    def _keep_to_the_lease(self) -> None:
        """Paused tasks are stopped again, ever more seldom, in case a process was missed."""
        if self._lease.seconds_left > 0 or time.monotonic() < self._stop_again_at:
            return
        for container in self.by_name.values():
            if isinstance(container, JobTask):
                self._pause(container)
        self._stop_again_after = min(2 * self._stop_again_after or 0.01, _CENSUS_SECONDS)
        self._stop_again_at = time.monotonic() + self._stop_again_after

    def _pause(self, task: JobTask) -> None:
        if task.needs_lease:
            was_paused = task.paused_at
            task.pause()
            if not was_paused:
                self._tell({"id": task.name, "paused": task.paused_at})

    def _start(self, order: Message) -> None:
        name, plan = order["id"], _plan_of(order)
        container = self._new_container(name, order["durable"], plan)
        try:
            container.pid, container.report = self._fork(container, order)
        except OSError as error:
            failure = f"Cannot start a process: {error.strerror}"
            self._conclude(name, {"wait_status": None, "failure": failure})
            return
        self.by_name[name] = self._children[container.pid] = container
        container.birth = start_time_of(container.pid)
        entry: Message = {
            "pid": container.pid,
            "birth": container.birth,
            "durable": container.durable,
        }
        if isinstance(container, JobTask):
            entry |= {"job": plan, "logs": container.logs.record}
        self._journal.note(name, entry)
        self._poller.watch(container.report, lambda: self._read_report(container))
        if isinstance(container, JobTask) and self._lease.seconds_left <= 0:
            self._pause(container)

    def _new_container(self, name: str, durable: bool, plan: Message | None) -> Container:
        if plan:
            return JobTask(name, durable, plan, self._journal, self._helpers)
        return Container(name, durable)

    def _fork(self, container: Container, order: Message) -> tuple[int, int]:
        logs = self._relays.open(container.logs) if isinstance(container, JobTask) else []
        try:
            if order.get("terminal") or order.get("stdin"):
                consumed = {"id": container.name, "consumed": True}
                container.console = Console(order, logs, self._poller, lambda: self._tell(consumed))
            console = container.console.theirs if container.console else None
            return self._spares.start(order, console, logs)
        except OSError:
            if container.console:
                container.console.close()
            if isinstance(container, JobTask):
                self._relays.close(container.logs)
            raise
        finally:
            for entrance in logs:
                os.close(entrance)

    def _adopt(self, entry: Message, census: ProcessScan) -> None:
        container = self._new_container(entry["id"], entry.get("durable", False), entry.get("job"))
        container.pid, container.birth = entry["pid"], entry["birth"]
        adoptee = container.adoptee = AdoptedProcess(container.pid, container.birth)
        container.outcome["adopted"] = True
        self.by_name[container.name] = container
        if adoptee.pidfd is None:
            container.is_running = False
            self._ending.append(container)
        else:
            self._adopted.append(container)
            self._poller.watch(adoptee.pidfd, lambda: self._on_adoptee_exit(container))
        if isinstance(container, JobTask):
            container.restore(entry, self._relays, census)

    def _read_report(self, container: Container) -> None:
        if container.report is None:
            return
        try:
            failure = os.read(container.report, 8192)
        except ConnectionError:  # It was killed before it had read its order.
            failure = b""
        self._poller.unwatch(container.report)
        os.close(container.report)
        container.report = None
        if failure:
            container.outcome["failure"] = failure[1:].decode(errors="replace")
            container.outcome["start_failure"] = failure[0] or None
        else:
            self._tell({"id": container.name, "pid": container.pid})

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, wait_status, usage = reaped
                self._strays.pop(pid, None)
                self._spares.forget(pid)
                self._helpers.pids.discard(pid)
                if owner := self._owners.pop(pid, None):
                    owner.orphans.discard(pid)
                    self._bereaved.add(owner)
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
        container.on_exit()
        container.report_by = time.monotonic() + PATIENCE_SECONDS
        self._ending.append(container)
        self._bereaved.add(container)

    def _clear_up(self) -> None:
        """Kill the strays, and report a container's end once its processes are gone."""
        now = time.monotonic()
        orphans = set(children(os.getpid(), os.getpid())).difference(
            self._children, self._spares.lines, self._helpers.pids, self._owners
        )
        if newcomers := orphans - self._strays.keys():
            self._take_in(newcomers)
        self._bereaved.clear()
        settled = all(now > since + PATIENCE_SECONDS for since in self._strays.values())
        census = ProcessScan()
        for container in list(self._ending):
            if isinstance(container, JobTask):
                if container.clear_up(self._relays, census):
                    self._finish(container)
            elif container.adoptee:
                if _has_cleared_up(container, container.adoptee):
                    container.outcome["wait_status"] = container.adoptee.close()
                    self._finish(container)
            elif container.in_grace & orphans:
                container.report_by = now + PATIENCE_SECONDS
            elif settled or now > container.report_by:
                self._finish(container)

    def _take_in(self, orphans: set[int]) -> None:
        unreaped = []
        if _has_exited(os.P_ALL, 0):
            unreaped = [each for pid, each in self._children.items() if _has_exited(os.P_PID, pid)]
        suspects = [each for each in (*self._ending, *unreaped) if not each.adoptee]
        spared = set().union(*(container.in_grace for container in self.by_name.values()))
        for pid, owner in _owners_of(orphans, suspects, self._bereaved.union(unreaped)).items():
            if isinstance(owner, JobTask):
                self._owners[pid] = owner
                owner.orphans.add(pid)
            elif pid not in spared:
                self._strays[pid] = time.monotonic()
                send_signal(pid, signal.SIGKILL)

    def _finish(self, container: Container) -> None:
        self._ending.remove(container)
        del self.by_name[container.name]
        if container.console:
            container.console.close()
        self._conclude(container.name, container.outcome)

    def _conclude(self, name: str, outcome: Message) -> None:
        self._journal.note(name, outcome)
        self._tell({"id": name, **outcome})


def _plan_of(order: Message) -> Message | None:
    """What a job's task needs of its order from its start on, also under the next supervisor."""
    if not (job := order["job"]):
        return None
    plan = {"directory": order["directory"], "account": order["account"]}
    return plan | {"is_enclosed": "runc" in order["setup"]} | {key: job[key] for key in _PLANNED}


def _has_exited(kind: int, pid: int) -> bool:
    return os.waitid(kind, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _owners_of(
    orphans: set[int], suspects: list[Container], bereaved: set[Container]
) -> dict[int, Container | None]:
    """Which of the containers that are ending each orphan comes from.

    One that has shed every mark is put down to the last that began before it, of those that have
    just lost a process.
    """
    tasks = [suspect for suspect in suspects if isinstance(suspect, JobTask)]
    if len(suspects) == 1 or not tasks:
        return dict.fromkeys(orphans, tasks[0] if tasks else None)
    known = {pid: each for each in suspects for pid in (each.pid, *each.in_grace)}
    marked = {mark: task for task in tasks for mark in task.marks()}

    def owner_of(pid: int) -> Container | None:
        if owner := known.get(pid) or known.get(session_of(pid) or 0):
            return owner
        for mark in markers_of(pid) & marked.keys():
            return marked[mark]
        birth = start_time_of(pid) or 0
        elders = [suspect for suspect in suspects if (suspect.birth or 0) <= birth]
        return max(elders, key=lambda each: (each in bereaved, each.birth or 0), default=None)

    return {pid: owner_of(pid) for pid in orphans}


def _has_cleared_up(container: Container, adoptee: AdoptedProcess) -> bool:
    survivors = adoptee.survivors()
    if container.in_grace & survivors:
        return False
    for pid in survivors:
        send_signal(pid, signal.SIGKILL)
    return not adoptee.awaits_reaping()
