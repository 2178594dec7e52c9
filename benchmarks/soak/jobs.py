"""A user who submits small arrays to the job queue all the while."""

import contextlib
import random
import threading
import time
from collections import Counter

from runrig.jobs import Client, ClientError, Job, Task, Unreachable
from tests.support.zookeeper import Ensemble

TASKS_PER_JOB = 4
SCRIPT = "echo $RUNRIG_JOB.$RUNRIG_INDEX >> {journal}; sleep {seconds}"


class Submitter:
    def __init__(self, cluster: Ensemble, chance: random.Random) -> None:
        self._chance = chance
        self._journal = cluster.root / "queue-starts"
        self._journal.touch()
        self._client = Client(cluster.addresses)
        self._jobs: list[Job] = []
        self._faults: list[str] = []
        self.counts: Counter[str] = Counter()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._client.close()
        self._thread.join()

    def settle(self, deadline: float) -> list[str]:
        """Every job whose id was given out ends, and each of its tasks has run once."""
        self._stopping.set()
        self._thread.join()
        tasks: dict[str, Task] = {}
        for job in self._jobs:
            try:
                job.wait(max(1.0, deadline - time.monotonic()))
                tasks |= {f"{job.id}.{task.index}": task for task in job.tasks()}
            except (ClientError, TimeoutError) as error:
                self._faults.append(f"job {job.id}: {error}")
        starts = Counter(self._journal.read_text().split())
        self._faults += [f"{name} ran {count} times" for name, count in starts.items() if count > 1]
        for name, task in tasks.items():
            self.counts[task.state] += 1
            ran = task.state == "succeeded" and starts[name]
            if not (ran or "supervisor" in (task.cause or "")):
                self._faults.append(f"{name} ran {starts[name]} times, {task.state}: {task.cause}")
        if len(tasks) != TASKS_PER_JOB * len(self._jobs) or not tasks:
            self._faults.append(f"{len(self._jobs)} jobs have {len(tasks)} tasks")
        return self._faults

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            script = SCRIPT.format(journal=self._journal, seconds=self._chance.choice([0, 1, 5]))
            try:
                with contextlib.suppress(Unreachable):
                    array = f"1-{TASKS_PER_JOB}"
                    self._jobs.append(self._client.submit(script, array=array, cpus=0.1, mem="32M"))
            except ClientError as error:
                self._faults.append(f"a submission was refused: {error}")
            pause = self._chance.uniform(2, 8)
