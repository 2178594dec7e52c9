"""`runrig top --jobs`: what each running job and framework uses, beside what it holds."""

from collections.abc import Iterable, Sequence

from runrig._internal.cli.amounts import amount_text, from_scalars
from runrig._internal.cli.jobs.phrases import idle_text
from runrig._internal.cli.jobs.use import use_cells
from runrig._internal.cli.output import table
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.resources.use import UseSum
from runrig.client import Operator
from runrig.wire.master import Response

_HEADER = (
    *("JOB", "NAME", "USER", "ROLE", "TASKS", "CPUS", "CPUS-USED", "MEM", "MEM-USED"),
    *("GPUS", "GPU-UTIL", "GPU-MEM"),
)


def read(operator: Operator, queue: QueueClient) -> dict[str, list[Document]]:
    """Return the running jobs, and each framework's tasks in each role, as --json prints them."""
    groups: dict[tuple[str, str], list[Response.GetUse.Task]] = {}
    for task in operator.use():
        groups.setdefault((task.framework_id.value, task.role), []).append(task)
    return {
        "jobs": _largest_first(map(_job, queue.jobs(state="running"))),
        "frameworks": _largest_first(map(_framework, groups.values())),
    }


def text(document: dict[str, list[Document]]) -> str:
    entries = [(job["id"], job) for job in document["jobs"]]
    entries += [("framework", each) for each in document["frameworks"]]
    if not entries:
        return "Nothing is running."
    notes = ["NOTE"] if any(entry["idle_gpus"] for _, entry in entries) else []
    rows = (_row(label, entry) for label, entry in entries)
    header = [*_HEADER, *notes]
    return table(header, ([row[name] for name in header] for row in rows))


def _job(job: Document) -> Document:
    running = job["counts"]["running"]
    return {
        **{field: job[field] for field in ("id", "name", "user", "role")},
        "tasks": running,
        "held": {field: running * job[field] for field in ("cpus", "mem_mb", "gpus")},
        "use": job["use"],
        "idle_gpus": job["idle_gpus"],
    }


def _framework(tasks: Sequence[Response.GetUse.Task]) -> Document:
    held, use = [from_scalars(task.held) for task in tasks], UseSum()
    for task, amounts in zip(tasks, held, strict=True):
        use.add(task.use, int(amounts.get("gpus", 0)))
    flags = {task.task_id.value: task.idle_gpus for task in tasks if task.idle_gpus}
    return {
        "id": tasks[0].framework_id.value,
        "name": tasks[0].framework_name,
        "user": tasks[0].user,
        "role": tasks[0].role,
        "tasks": len(tasks),
        "held": {
            field: sum(amounts.get(name, 0) for amounts in held)
            for field, name in (("cpus", "cpus"), ("mem_mb", "mem"), ("gpus", "gpus"))
        },
        "use": {
            "cpus": use.amounts.get("cpus"),
            "mem_mb": use.amounts.get("mem"),
            "gpu_utilization": use.gpu_utilization,
            "gpu_mem_mb": use.amounts.get("gpu_mem"),
        },
        "idle_gpus": {
            "tasks": len(flags),
            "since": min(flag.since for flag in flags.values()),
            "ends_at": min((flag.ends_at for flag in flags.values() if flag.ends_at), default=None),
            "task_ids": list(flags),
        }
        if flags
        else None,
    }


def _largest_first(entries: Iterable[Document]) -> list[Document]:
    """Sort so that what a short screen cuts off matters least: flagged, then by GPUs and CPUs."""
    return sorted(
        entries,
        key=lambda each: (not each["idle_gpus"], -each["held"]["gpus"], -each["held"]["cpus"]),
    )


def _row(label: str, entry: Document) -> dict[str, str]:
    held = entry["held"]
    return {
        "JOB": label,
        **{field.upper(): str(entry[field]) for field in ("name", "user", "role", "tasks")},
        "CPUS": amount_text("cpus", held["cpus"]),
        "MEM": amount_text("mem", held["mem_mb"]),
        "GPUS": amount_text("gpus", held["gpus"]) if held["gpus"] else "",
        **use_cells(entry["use"]),
        "NOTE": idle_text(entry["idle_gpus"], counts_tasks=entry["tasks"] > 1),
    }
