"""The commands that report on jobs: `status` and `why`."""

import argparse
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from runrig._internal.base.units import short_duration_text
from runrig._internal.cli.amounts import amount_text
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.listing import jobs_table
from runrig._internal.cli.jobs.phrases import (
    elapsed_text,
    idle_text,
    job_idle_text,
    killed_text,
    moment_text,
    set_aside_text,
    size_text,
    state_text,
    summary,
)
from runrig._internal.cli.jobs.selection import add_filters, given_filters
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.jobs.use import COLUMNS, use_cells
from runrig._internal.cli.output import add_json_option, note, print_json, printable, say, table_of
from runrig._internal.jobs.client.queue import Document, QueueClient, reference
from runrig._internal.jobs.client.selection import as_query
from runrig._internal.jobs.constants import FAILURES_FIRST, UNFINISHED
from runrig._internal.jobs.options.table import DURATION, GPU_SIZE, OPTIONS, RESOURCES, SIZE, Option

_MOST_ROWS = 100
_WIDEST_ITEM = 60
_SHOWN_APART = ("command", "name", "role")  # Options that a job's heading has elsewhere.


def status(arguments: list[str]) -> int:
    parser = job_parser(
        "status",
        "Show agents, unfinished jobs and recent failures on one screen; or the jobs that match"
        " filters; or a job's tasks, failures first.",
        ["", "--state failed --since 1d", "--user ann --name 'fit-*'", "sweep", "sweep.7 --json"],
        nargs="?",
    )
    parser.add_argument(
        "--all", action="store_true", help="list every agent and job, with ids, or every task"
    )
    add_json_option(parser)
    add_filters(parser, changes=False)
    options = parser.parse_args(arguments)
    selection = given_filters(options)
    if options.job is not None and selection.keys() - {"states"}:
        raise CommandError("of the filters, only --state goes with JOB, and then chooses its tasks")
    with queue_at(master_of(options)) as queue:
        if options.job is not None:
            _show_job(queue, options, as_query(selection))
        elif selection:
            _show_matches(queue, options, as_query(selection))
        else:
            _show_cluster(queue, options)
    return 0


def _show_cluster(queue: QueueClient, options: argparse.Namespace) -> None:
    from runrig._internal.cli import screenful
    from runrig._internal.cli.cluster.operator import open_operator
    from runrig._internal.cli.cluster.overview import ClusterOverview

    with open_operator(options) as operator:
        cluster = ClusterOverview(operator, queue.transport)
    if options.json:
        print_json(cluster.document() | {"jobs": _all_jobs(queue)})
        return
    if not options.all:
        screenful.show(cluster, queue)
        return
    jobs: list[Document] = []
    try:
        jobs = _all_jobs(queue)
    finally:  # The agents are shown even if the queue does not answer.
        print(cluster.text(jobs), end="\n\n", flush=True)
    print(jobs_table(queue, jobs) if jobs else "No jobs.")


def _show_matches(queue: QueueClient, options: argparse.Namespace, query: Document) -> None:
    if options.json:
        print_json({"jobs": _all_jobs(queue, **query)})
        return
    page = queue.read("", limit=_MOST_ROWS, **query)
    jobs = _all_jobs(queue, **query) if options.all else page["jobs"]
    print(jobs_table(queue, jobs) if jobs else "No job matches.")
    _mention_the_rest(page, "jobs", len(jobs))


def _show_job(queue: QueueClient, options: argparse.Namespace, query: Document) -> None:
    page = queue.read("/tasks", job=options.job, limit=_MOST_ROWS, **query)
    job, tasks = page["job"], page["tasks"]
    if (options.all or options.json) and len(tasks) < page["total"]:
        every = queue.tasks(reference(page), **query)
        tasks = sorted(every, key=lambda task: FAILURES_FIRST.index(task["state"]))
    reason = queue.read("/why", job=reference(page))["text"] if job["counts"]["waiting"] else None
    if options.json:
        print_json({"job": job, "why": reason, "tasks": tasks})
        return
    set_aside = (printable(set_aside_text(job, agent)) for agent in job["set_aside"])
    print(job_heading(job, reason), *set_aside, sep="\n  ")
    print(f"\n{_tasks_table(job, tasks) if tasks else 'No task matches.'}")
    if len(tasks) == 1 and len(attempts := tasks[0]["attempts"]) > 1:
        print(f"\n{_attempts_table(attempts)}")
    _mention_the_rest(page, "tasks", len(tasks))


def _all_jobs(queue: QueueClient, **query: object) -> list[Document]:
    jobs = queue.jobs(**query)
    return sorted(jobs, key=lambda job: (job["state"] not in UNFINISHED, -int(job["id"])))


def _mention_the_rest(page: Document, noun: str, shown: int) -> None:
    """Say on stderr how many entries of the page were not shown."""
    if (rest := page["total"] - shown) > 0:
        print(end="", flush=True)
        note(f"... and {rest} more {noun}, which --all lists")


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
                "STATE": state_text(task),
                "ITEM": _shortened(task["item"] or ""),
                "ATTEMPT": str(attempt["number"]) if attempt else "",
                **_attempt_cells(attempt),
                "CAUSE": _cause_cell(task["cause"], attempt),
            }
        )
    return table_of(rows)


def _attempts_table(attempts: Sequence[Document]) -> str:
    rows = [
        {"ATTEMPT": str(each["number"]), **_attempt_cells(each), "CAUSE": _cause_cell(None, each)}
        for each in attempts
    ]
    return table_of(rows)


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
    elif option.name == "begin":
        texts = [moment_text(value)]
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
        "TIME": elapsed_text(attempt),
        **use,
        "PEAK-MEM": amount_text("mem", round(peak, 1)) if peak else "",
        "EXIT": "" if attempt["exit_code"] is None else str(attempt["exit_code"]),
    }


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_ITEM else f"...{text[3 - _WIDEST_ITEM :]}"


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
