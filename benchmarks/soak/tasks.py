"""A checkpointing framework that keeps tasks running, and knows what should become of each."""

import contextlib
import getpass
import random
import threading
import time
from collections import Counter
from dataclasses import dataclass

from runrig.client import Scheduler, Unreachable, command_task, scalars, totals
from runrig.wire import mesos
from runrig.wire.scheduler import Event
from tests.support.framework import TERMINAL
from tests.support.waiting import FOREVER
from tests.support.zookeeper import Ensemble

AT_ONCE = 12
OVERDUE_SECONDS = 10
# What reconciling says of a task whose launch was lost.
NEVER_STARTED = {"TASK_DROPPED", "TASK_GONE", "TASK_UNKNOWN"}
# It leaves a daemon behind, which the agent has to end.
SCRIPT = "echo {id} >> {journal}; (setsid sleep 3600 &); sleep {seconds}; exit {code}"


@dataclass
class Record:
    info: mesos.TaskInfo
    code: int
    launched_at: float
    due_at: float
    end: mesos.TaskStatus | None = None
    ended_at: float = 0.0


class Launcher:
    def __init__(self, cluster: Ensemble, chance: random.Random) -> None:
        self._cluster, self._chance = cluster, chance
        self._journal = cluster.root / "framework-starts"
        self._journal.touch()
        self._records: dict[str, Record] = {}
        self._open: dict[str, Record] = {}
        self._faults: list[str] = []
        self._launching, self._reconciled_at = True, 0.0
        info = mesos.FrameworkInfo(
            getpass.getuser(),
            "soak",
            role="soak",
            failover_timeout=FOREVER,
            checkpoint=True,
            capabilities=(mesos.FrameworkInfo.Capability("PARTITION_AWARE"),),
        )
        self._scheduler = Scheduler(info, cluster.url)
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self) -> None:
        self._scheduler.close()
        self._thread.join()

    def counts(self) -> dict[str, int]:
        return dict(Counter(r.end.state if r.end else "open" for r in self._records.values()))

    def settle(self, deadline: float) -> list[str]:
        self._launching = False
        while self._open and time.monotonic() < deadline:
            time.sleep(0.2)
        return [f"{task_id} never ended" for task_id in list(self._open)]

    def audit(self, supervisor_kills: dict[str, list[float]]) -> list[str]:
        starts = Counter(self._journal.read_text().split())
        for task_id, record in self._records.items():
            kills = supervisor_kills[record.info.agent_id.value]
            # The agent needs a moment to replace a supervisor.
            lost_one = any(record.launched_at - 1 < at < record.ended_at for at in kills)
            if record.end and not is_right(record, starts[task_id], lost_one):
                self._faults.append(
                    f"{task_id}, which exits with {record.code}, started {starts[task_id]} times"
                    f" and ended as {record.end.state}: {record.end.message}"
                )
        if not self._records:
            self._faults.append("the framework launched nothing")
        if left := self._left_at_the_master():
            self._faults.append(f"the master still has the tasks {left}")
        return self._faults

    def _left_at_the_master(self) -> dict[str, str]:
        for _ in range(60):  # A last update may still be waiting for its acknowledgement.
            self._cluster.await_leader()
            if not (left := self._cluster.tasks()):
                break
            time.sleep(1)
        return left

    def _run(self) -> None:
        try:
            for event in self._scheduler.events():
                with contextlib.suppress(Unreachable):
                    self._handle(event)
        except Exception as error:
            self._faults.append(f"the framework failed: {error!r}")

    def _handle(self, event: Event) -> None:
        if event.update:
            self._note(event.update.status)
        for offer in event.offers.offers if event.offers else ():
            wanted = self._launching and len(self._open) < AT_ONCE
            fits = totals(offer.resources)["cpus"] >= 1 and totals(offer.resources)["mem"] >= 64
            tasks = [self._new_task(offer) for _ in range(2 if wanted and fits else 0)]
            self._scheduler.launch(offer, tasks, refuse_seconds=1)
        if (now := time.monotonic()) > self._reconciled_at + OVERDUE_SECONDS:
            self._reconciled_at = now
            if overdue := [r.info for r in self._open.values() if r.due_at < now]:
                self._scheduler.reconcile(overdue)

    def _new_task(self, offer: mesos.Offer) -> mesos.TaskInfo:
        task_id, now = f"task-{len(self._records)}", time.monotonic()
        seconds, code = self._chance.choice([0, 0, 0.5, 2, 5, 15]), self._chance.choice([0, 0, 7])
        script = SCRIPT.format(id=task_id, journal=self._journal, seconds=seconds, code=code)
        info = command_task(offer, task_id, script, resources=scalars(cpus=0.1, mem=32))
        record = Record(info, code, now, now + seconds + OVERDUE_SECONDS)
        self._records[task_id] = self._open[task_id] = record
        return info

    def _note(self, status: mesos.TaskStatus) -> None:
        record = self._records[task_id := status.task_id.value]
        # Any other end also comes from the agent, with its cause.
        if not (status.state in NEVER_STARTED or (status.state in TERMINAL and status.uuid)):
            return
        if record.end is None:
            record.end, record.ended_at = status, time.monotonic()
            del self._open[task_id]
        elif status.uuid and status.state != record.end.state:
            self._faults.append(f"{task_id} ended as {record.end.state}, then as {status.state}")


def is_right(record: Record, starts: int, lost_its_supervisor: bool) -> bool:
    state, message = record.end.state, record.end.message or ""
    if state in NEVER_STARTED:
        return starts == 0
    if state == "TASK_FAILED" and "supervisor" in message:
        return lost_its_supervisor and starts <= 1
    if record.code:
        return (state, starts) == ("TASK_FAILED", 1) and f"status {record.code}" in message
    return (state, starts) == ("TASK_FINISHED", 1)
