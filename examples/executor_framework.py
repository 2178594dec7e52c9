"""Has executor.py factorise each argument: python executor_framework.py 2026 1001

The agent must see this directory and this Python at the same paths, as `runrig local` does.
"""

import getpass
import shlex
import sys
from pathlib import Path

from runrig.client import Scheduler, scalars, totals
from runrig.wire.mesos import (
    CommandInfo,
    ExecutorID,
    ExecutorInfo,
    FrameworkInfo,
    Offer,
    TaskID,
    TaskInfo,
)
from runrig.wire.states import TERMINAL_TASK_STATES

SCRIPT = Path(__file__).resolve().with_name("executor.py")
EXECUTOR = ExecutorInfo(
    ExecutorID("factoriser"),
    command=CommandInfo(value="exec " + shlex.join([sys.executable, str(SCRIPT)])),
    resources=scalars(cpus=0.1, mem=64),
)


def task(offer: Offer, index: int, number: str) -> TaskInfo:
    resources = scalars(cpus=0.1, mem=32)
    return TaskInfo(
        number, TaskID(str(index)), offer.agent_id, resources, EXECUTOR, data=number.encode()
    )


def run(numbers: list[str]) -> bool:
    waiting = list(enumerate(numbers))
    ended: dict[str, str] = {}
    with Scheduler(FrameworkInfo(getpass.getuser(), "factoriser")) as scheduler:
        for event in scheduler.events():
            for offer in event.offers.offers if event.offers else ():
                free = totals(offer.resources)
                if waiting and free["cpus"] >= 0.2 and free["mem"] >= 96:
                    scheduler.launch(offer, [task(offer, *waiting.pop(0))], refuse_seconds=0)
                else:
                    scheduler.decline(offer)
                if not waiting:
                    scheduler.suppress()
            if event.update and (status := event.update.status).state in TERMINAL_TASK_STATES:
                result = f"= {status.data.decode()}" if status.data else f"failed: {status.message}"
                print(numbers[int(status.task_id.value)], result)
                ended[status.task_id.value] = status.state
                if len(ended) == len(numbers):
                    scheduler.teardown()  # This shuts the executor down.
    return set(ended.values()) == {"TASK_FINISHED"}


if __name__ == "__main__":
    sys.exit(0 if run(sys.argv[1:] or ["2026"]) else 1)
