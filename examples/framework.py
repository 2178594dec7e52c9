"""Runs each argument as a shell command: python framework.py 'echo one' 'sleep 1; echo two'"""

import contextlib
import getpass
import sys

from runrig.client import Operator, Scheduler, Unreachable, command_task, scalars, totals
from runrig.wire.mesos import FrameworkInfo
from runrig.wire.states import TERMINAL_TASK_STATES


def run(scheduler: Scheduler, commands: list[str]) -> bool:
    waiting = {f"task-{index}": command for index, command in enumerate(commands)}
    ended: dict[str, str] = {}
    for event in scheduler.events():
        for offer in event.offers.offers if event.offers else ():
            free = totals(offer.resources)
            fitting = list(waiting)[: int(min(free["cpus"] // 0.5, free["mem"] // 64))]
            size = scalars(cpus=0.5, mem=64)
            tasks = [command_task(offer, id, waiting[id], resources=size) for id in fitting]
            with contextlib.suppress(Unreachable):  # They wait for the next offer.
                scheduler.launch(offer, tasks)
                waiting = {id: waiting[id] for id in waiting if id not in fitting}
            if not waiting:
                scheduler.suppress()  # Offers now go straight to those who can use them.
        if event.update and (status := event.update.status).state in TERMINAL_TASK_STATES:
            cause = "" if status.state == "TASK_FINISHED" else f": {status.message}"
            print(status.task_id.value, status.state + cause, flush=True)
            ended[status.task_id.value] = status.state
            if len(ended) == len(commands):
                scheduler.teardown()
    return set(ended.values()) == {"TASK_FINISHED"}


if __name__ == "__main__":
    if not all(sys.argv):
        sys.exit(__doc__)
    info = FrameworkInfo(getpass.getuser(), "example", failover_timeout=60)
    with Scheduler(info) as scheduler:  # The master is RUNRIG_MASTER, or 127.0.0.1:5050.
        try:
            sys.exit(0 if run(scheduler, sys.argv[1:] or ["echo hello"]) else 1)
        except KeyboardInterrupt:  # That ended the subscription, but not the tasks.
            if scheduler.framework.id:
                with Operator() as operator:
                    operator.teardown(scheduler.framework.id)
            sys.exit(130)
