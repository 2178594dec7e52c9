"""Finding the attempts whose output is wanted."""

from collections.abc import Iterator

from runrig._internal.jobs.client.queue import Document, Queue, reference
from runrig._internal.net.discovery.errors import Refused


def attempt_of(queue: Queue, job: str, task: Document, number: int | None) -> Document | None:
    """A task's record lists only its latest attempts, so an earlier one is asked for."""
    if number is None:
        return None
    listed: list[Document] = task["attempts"]
    if listed and number < listed[0]["number"]:
        (task,) = queue.read("/tasks", job=f"{job}.{task['index']}", attempt=number)["tasks"]
        listed = task["attempts"]
    return next((each for each in listed if each["number"] == number), None)


def counted_attempt(queue: Queue, job: str, task: Document) -> Document | None:
    """The one whose output counts, or None if it has not run. Raises Refused if that is unknown."""
    attempt = attempt_of(queue, job, task, task["attempt"])
    if task["record_missing"] or (attempt is None and task["attempt"] is not None):
        raise Refused("its record is missing, so its output cannot be found")
    return attempt


def tasks_that_ran(queue: Queue, found: Document) -> Iterator[Document]:
    """By index, with those that may have. The many waiting tasks of an array are never listed."""
    tasks: dict[int, Document] = {}
    changes: Document = {"cursor": 0, "more": True}
    while changes["more"]:
        changes = queue.changes(reference(found), changes["cursor"], 0)
        tasks |= {task["index"]: task for task in changes["tasks"]}
    states = [task["state"] for task in tasks.values()]
    counts = changes["job"]["counts"] if found["index"] is None else {found["state"]: 1}
    for state in ("succeeded", "failed", "cancelled"):
        if states.count(state) < counts.get(state, 0):
            for task in queue.tasks(reference(found), state=state):
                if task["record_missing"]:
                    tasks[task["index"]] = task
                elif not task["attempts"]:  # The queue knows that those without records never ran.
                    break
    return (tasks[index] for index in sorted(tasks))
