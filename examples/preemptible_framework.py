"""Runs jobs on borrowed CPUs: python preemptible_framework.py FOLDER STEPS...

Each number is a job for counter.py, with a checkpoint in FOLDER. Agents must see both at the same
paths. When the master asks for CPUs back, the longest jobs make room, so short ones can finish.
"""

import contextlib
import getpass
import sys
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import counter

from runrig.client import Operator, Scheduler, Unreachable, command_task, scalars, totals
from runrig.wire.mesos import FrameworkInfo, Offer, Request, TaskID, TaskInfo, TaskStatus
from runrig.wire.scheduler import Event
from runrig.wire.states import TERMINAL_TASK_STATES

SIZE = {"cpus": 1, "mem": 64}


@dataclass
class Job:
    checkpoint: Path
    steps: int


@dataclass
class Attempt:
    job: Job
    task: TaskInfo
    released: bool = False


class Batch:
    """A framework that runs its jobs to the end, and gives CPUs back when the master asks."""

    def __init__(self, scheduler: Scheduler, jobs: list[Job]) -> None:
        self.scheduler = scheduler
        self.waiting = jobs
        self.running: dict[TaskID, Attempt] = {}
        self.failed = False

    def run(self) -> None:
        for event in self.scheduler.events():
            with contextlib.suppress(Unreachable):  # The next SUBSCRIBED puts things right.
                self.handle(event)
                if not (self.waiting or self.running):
                    self.scheduler.teardown()

    def handle(self, event: Event) -> None:
        if event.subscribed:
            self.state_demand()
            self.scheduler.reconcile(attempt.task for attempt in self.running.values())
        elif event.offers:
            for offer in event.offers.offers:
                self.launch(offer)
        elif event.update and event.update.status.state in TERMINAL_TASK_STATES:
            self.ended(event.update.status)
        elif event.preemption and (ask := self.scheduler.ask):
            self.make_room(ask)

    def state_demand(self) -> None:
        count = len(self.waiting)
        self.scheduler.request([Request(resources=scalars(**SIZE), count=count)] if count else [])

    def launch(self, offer: Offer) -> None:
        """Start as many jobs as fit. The master lowers the request's count by itself."""
        free = totals(offer.resources, reserved_for="*")
        fitting = int(min(free[name] // amount for name, amount in SIZE.items()))
        jobs, self.waiting = self.waiting[:fitting], self.waiting[fitting:]
        attempts = [Attempt(job, task_for(job, offer)) for job in jobs]
        self.running |= {attempt.task.task_id: attempt for attempt in attempts}
        tasks = [attempt.task for attempt in attempts]
        self.scheduler.launch(offer, tasks, refuse_seconds=0 if tasks else None)

    def ended(self, status: TaskStatus) -> None:
        if not (attempt := self.running.pop(status.task_id, None)):
            return  # A repeated update.
        print(attempt.task.name, status.state, flush=True)
        if status.state in ("TASK_FAILED", "TASK_ERROR"):
            self.failed = True
        elif status.state != "TASK_FINISHED":
            self.waiting.append(attempt.job)
            self.state_demand()

    def make_room(self, ask: Event.Preemption) -> None:
        """Kill the longest jobs. All have one size, so any on a victim's agent can stand in."""
        leaving_anyway = {victim.task_id for victim in ask.strict}
        for agent_id, count in Counter(victim.agent_id for victim in ask.negotiable).items():
            there = [
                attempt
                for task_id, attempt in self.running.items()
                if attempt.task.agent_id == agent_id and task_id not in leaving_anyway
            ]
            # The ask is repeated until the room is free, so those already released count first.
            there.sort(key=lambda attempt: (attempt.released, attempt.job.steps), reverse=True)
            for attempt in there[:count]:
                attempt.released = True
                self.scheduler.kill(attempt.task.task_id)


def task_for(job: Job, offer: Offer) -> TaskInfo:
    return command_task(
        offer,
        f"{job.checkpoint.name}-{uuid.uuid4()}",
        [sys.executable, counter.__file__, str(job.checkpoint), str(job.steps)],
        resources=scalars(**SIZE),
        name=job.checkpoint.name,
        notice_signal=counter.NOTICE,
    )


def main(folder: Path, lengths: list[int]) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    jobs = [Job(folder / f"job-{index}", steps) for index, steps in enumerate(lengths)]
    info = FrameworkInfo(
        getpass.getuser(),
        "preemptible",
        role="batch",
        failover_timeout=60,
        capabilities=(
            FrameworkInfo.Capability("DEMAND_DRIVEN"),
            FrameworkInfo.Capability("PREEMPTION_AWARE"),
        ),
    )
    with Scheduler(info) as scheduler:
        batch = Batch(scheduler, jobs)
        try:
            batch.run()
        except KeyboardInterrupt:  # The jobs save their places, so the next run resumes.
            if scheduler.framework.id:
                with Operator() as operator:
                    operator.teardown(scheduler.framework.id)
            return 130
    return int(batch.failed)


if __name__ == "__main__":
    if len(sys.argv) < 3 or not all(word.isdecimal() for word in sys.argv[2:]):
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]).absolute(), [int(word) for word in sys.argv[2:]]))
