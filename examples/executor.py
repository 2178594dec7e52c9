"""A custom executor: one process that serves many tasks, each a number to factorise.

An agent starts it. To see it work, run executor_framework.py.
"""

from runrig.client import Executor
from runrig.wire.mesos import TaskInfo


def factorise(number: int) -> list[int]:
    factors, divisor = [], 2
    while divisor * divisor <= number:
        while number % divisor == 0:
            factors.append(divisor)
            number //= divisor
        divisor += 1
    return [*factors, number] if number > 1 or not factors else factors


def run_task(executor: Executor, task: TaskInfo) -> None:
    executor.update(task.task_id, "TASK_RUNNING")
    try:
        factors = factorise(int(task.data or b""))
    except ValueError as error:
        executor.update(task.task_id, "TASK_FAILED", message=str(error))
    else:
        executor.update(task.task_id, "TASK_FINISHED", data=" x ".join(map(str, factors)).encode())


if __name__ == "__main__":
    with Executor() as executor:
        for event in executor.events():  # Ends after SHUTDOWN.
            if event.launch:
                # Longer work belongs in a thread, so that a KILL event can be heard meanwhile.
                run_task(executor, event.launch.task)
