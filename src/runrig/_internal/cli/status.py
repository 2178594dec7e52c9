"""The commands that report on jobs: `status` and `why`."""

import argparse
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from runrig._internal.base.units import short_duration_text
from runrig._internal.cli.amounts import amount_text
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.phrases import (
    counts_text,
    idle_text,
    job_idle_text,
    killed_text,
    set_aside_text,
    size_text,
    summary,
)
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.jobs.use import COLUMNS, use_cells
from runrig._internal.cli.output import add_json_option, note, print_json, printable, say, table
from runrig._internal.jobs.client.queue import Document, QueueClient, reference
from runrig._internal.jobs.constants import FAILURES_FIRST, UNFINISHED
from runrig._internal.jobs.options.table import DURATION, GPU_SIZE, OPTIONS, RESOURCES, SIZE, Option

_MOST_ROWS = 100
_MOST_REASONS = 10
_WIDEST_ITEM = 60
_SHOWN_APART = ("command", "name", "role")  # Options that a job's heading has elsewhere.


def status(arguments: list[str]) -> int:
    parser = job_parser(
        "status",
        "Show agents, frameworks and jobs; or a job's tasks, failures first.",
        ["", "sweep", "sweep.7", "sweep --json"],
        nargs="?",
    )
    parser.add_argument(
        "--all", action="store_true", help=f"list more than {_MOST_ROWS} jobs or tasks"
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        if options.job is None:
            _show_cluster(queue, options)
        else:
            _show_job(queue, options)
    return 0


def _show_cluster(queue: QueueClient, options: argparse.Namespace) -> None:
    from runrig._internal.cli.cluster.operator import open_operator
    from runrig._internal.cli.cluster.overview import ClusterOverview

    with open_operator(options) as operator:
        cluster = ClusterOverview(operator, queue.transport)
    if options.json:
        print_json(cluster.document() | {"jobs": _all_jobs(queue)})
        return
    jobs: list[Document] = []
    try:
        page = queue.read("", limit=_MOST_ROWS)
        jobs = _all_jobs(queue) if options.all else page["jobs"]
    finally:  # The agents are shown even if the queue does not answer.
        print(cluster.text(jobs), end="\n\n", flush=True)
    waiting = [job["id"] for job in jobs if job["state"] == "waiting"][:_MOST_REASONS]
    reasons = {job: _why(queue, job) for job in waiting}
    print(_jobs_table(jobs, reasons) if jobs else "No jobs.")
    _mention_the_rest(page, "jobs", len(jobs))


def _show_job(queue: QueueClient, options: argparse.Namespace) -> None:
    page = queue.read("/tasks", job=options.job, limit=_MOST_ROWS)
    job, tasks = page["job"], page["tasks"]
    if (options.all or options.json) and len(tasks) < page["total"]:
        tasks = sorted(queue.tasks(reference(page)), key=lambda t: FAILURES_FIRST.index(t["state"]))
    reason = _why(queue, reference(page)) if job["counts"]["waiting"] else None
    if options.json:
        print_json({"job": job, "why": reason, "tasks": tasks})
        return
    set_aside = (printable(set_aside_text(job, agent)) for agent in job["set_aside"])
    print(job_heading(job, reason), *set_aside, sep="\n  ")
    print(f"\n{_tasks_table(job, tasks)}")
    if len(tasks) == 1 and len(attempts := tasks[0]["attempts"]) > 1:
        print(f"\n{_attempts_table(attempts)}")
    _mention_the_rest(page, "tasks", len(tasks))


def _all_jobs(queue: QueueClient) -> list[Document]:
    return sorted(queue.jobs(), key=lambda job: (job["state"] not in UNFINISHED, -int(job["id"])))


def _why(queue: QueueClient, job: str) -> str:
    return str(queue.read("/why", job=job)["text"])


def _mention_the_rest(page: Document, noun: str, shown: int) -> None:
    """Say on stderr how many entries of the page were not shown."""
    if (rest := page["total"] - shown) > 0:
        print(end="", flush=True)
        note(f"... and {rest} more {noun}, which --all lists")


def _jobs_table(jobs: Sequence[Document], reasons: dict[str, str]) -> str:
    """Return the table of jobs. `reasons` says, by id, why some of them wait."""
    rows = [
        {
            "JOB": job["id"],
            "NAME": job["name"],
            "USER": job["user"],
            "ROLE": job["role"],
            "STATE": job["state"],
            "TASKS": counts_text(job),
            "TIME": _elapsed(job),
            "CAUSE": reasons.get(job["id"]) or job_idle_text(job) or job["cause"] or "",
        }
        for job in jobs
    ]
    return _without_empty_columns(rows)


def job_heading(job: Document, reason: str | None) -> str:
    """Return the lines above a job's tasks. `reason` says why it waits."""
    killed = killed_text(job["killed_processes"]) if job["killed_processes"] else None
    details = [
        shlex.join(job["command"]),
        "; ".join(_settings(job)),
        _kept(job),
        killed,
        job_idle_text(job),
        reason,
    ]
    return "\n  ".join(map(printable, [summary(job), *filter(None, details)]))


def _tasks_table(job: Document, tasks: Sequence[Document]) -> str:
    rows = []
    for task in tasks:
        attempt = _attempt_that_counts(task)
        rows.append(
            {
                "TASK": f"{job['id']}.{task['index']}",
                "STATE": task["state"],
                "ITEM": _shortened(task["item"] or ""),
                "ATTEMPT": str(attempt["number"]) if attempt else "",
                **_attempt_cells(attempt),
                "CAUSE": _cause_cell(task["cause"], attempt),
            }
        )
    return _without_empty_columns(rows)


def _attempts_table(attempts: Sequence[Document]) -> str:
    rows = [
        {"ATTEMPT": str(each["number"]), **_attempt_cells(each), "CAUSE": _cause_cell(None, each)}
        for each in attempts
    ]
    return _without_empty_columns(rows)


def _attempt_that_counts(task: Document) -> Document | None:
    """Return the attempt whose output counts, or else the latest that is listed."""
    attempts: list[Document] = task["attempts"]
    counted = [each for each in attempts if each["number"] == task["attempt"]]
    return (counted or attempts)[-1] if attempts else None


def _cause_cell(cause: str | None, attempt: Document | None) -> str:
    """Return a task's cause, or else its attempt's, and any killed processes or idle GPUs."""
    if attempt is None:
        return cause or ""
    killed = killed_text(attempt["killed_processes"]) if attempt["killed_processes"] else None
    return "; ".join(
        filter(None, [cause or attempt["cause"], killed, idle_text(attempt.get("idle_gpus"))])
    )


def _kept(job: Document) -> str:
    """Say how much output the job keeps, and until when."""
    parts = [f"keeps {size_text(job['kept_mb'])} of output"] if job["kept_mb"] else []
    if (expiry := job["expires_at"]) is not None:
        parts.append(f"expires on {time.strftime('%Y-%m-%d at %H:%M', time.localtime(expiry))}")
    return "; ".join(parts)


def _settings(job: Document) -> Iterator[str]:
    """Yield the parts of the line that shows a job's owner, options and directory."""
    yield f"user {job['user']}, role {job['role']}"
    yield " ".join(
        words
        for option in OPTIONS.values()
        if option.view_field and option.name not in _SHOWN_APART
        for words in _as_flags(option, _given(job, option.view_field))
    )
    if digest := job.get("image_digest"):
        host = job.get("image_cached_on")
        remark = f", as cached on {host}, since its registry could not be reached" if host else ""
        yield f"image {digest}{remark}"
    if job["cwd"]:
        yield f"in {job['cwd']}"


def _given(job: Document, field: str) -> Any:
    """Return a field of a job's view. The models go with the number of GPUs, as they were given."""
    if field == "gpus" and job.get("gpu_models"):
        return f"{','.join(job['gpu_models'])}:{job['gpus']}"
    return job.get(field)


def _as_flags(option: Option, value: Any) -> list[str]:
    """Return an option's value in a job's view as the flags that give it. An empty one has none."""
    if not value and (value is None or option.name != "until_rank"):  # Rank 0 is one.
        return []
    if not option.metavar:
        return [option.flag]
    if option.type is RESOURCES:
        texts = [f"{name}={amount_text(name, amount)}" for name, amount in value.items()]
    elif option.type in (SIZE, GPU_SIZE):
        texts = [amount_text("mem", value)]
    elif option.type is DURATION:
        texts = [short_duration_text(value)]
    elif isinstance(value, float):
        texts = [f"{value:g}"]
    else:
        texts = value if isinstance(value, list) else [value]
    return [f"{option.flag} {text}" for text in texts]


def _attempt_cells(attempt: Document | None) -> dict[str, str]:
    if attempt is None:
        return dict.fromkeys(("HOST", "PORTS", "HEALTH", "TIME", *COLUMNS, "PEAK-MEM", "EXIT"), "")
    is_running, peak = attempt["ended_at"] is None, attempt["peak_memory_mb"]
    ports = ",".join(f"{name}={port}" for name, port in attempt["ports"].items())
    health = {True: "healthy", False: "unhealthy", None: ""}[attempt["healthy"]]
    use = use_cells(attempt.get("use"))
    if not is_running:
        use["MEM-USED"] = ""  # It would only repeat the peak.
    return {
        "HOST": attempt["host"],
        "PORTS": ports if is_running else "",
        "HEALTH": health if is_running else "",
        "TIME": _elapsed(attempt),
        **use,
        "PEAK-MEM": amount_text("mem", round(peak, 1)) if peak else "",
        "EXIT": "" if attempt["exit_code"] is None else str(attempt["exit_code"]),
    }


def _elapsed(timed: Document) -> str:
    """Return how long a job or an attempt has run."""
    if timed["started_at"] is None:
        return ""
    return short_duration_text((timed["ended_at"] or time.time()) - timed["started_at"])


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_ITEM else f"...{text[3 - _WIDEST_ITEM :]}"


def _without_empty_columns(rows: list[dict[str, str]]) -> str:
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return table(header, [[row[name] for name in header] for row in rows])


def why(arguments: list[str]) -> int:
    parser = job_parser(
        "why", "Say what a job waits for, behind whom, and what would fit now.", ["train", "42"]
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        answer = queue.read("/why", job=options.job)
    if options.json:
        print_json(answer)
    else:
        say(answer["text"])
    return 0
