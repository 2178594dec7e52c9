"""`runrig status`: agents and jobs, or one job's tasks."""

import argparse

from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs import views
from runrig._internal.cli.jobs.phrases import set_aside_text
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.output import add_json_option, note, print_json, printable
from runrig._internal.jobs.client.queue import Document, Queue, reference
from runrig._internal.jobs.constants import FAILURES_FIRST, UNFINISHED

_MOST_ROWS = 100
_MOST_REASONS = 10


def main(arguments: list[str]) -> int:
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


def _show_cluster(queue: Queue, options: argparse.Namespace) -> None:
    from runrig._internal.cli.cluster.operator import open_operator
    from runrig._internal.cli.cluster.overview import ClusterStatus

    with open_operator(options) as operator:
        cluster = ClusterStatus(operator, queue.transport)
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
    print(views.jobs_table(jobs, reasons) if jobs else "No jobs.")
    _mention_the_rest(page, "jobs", len(jobs))


def _show_job(queue: Queue, options: argparse.Namespace) -> None:
    page = queue.read("/tasks", job=options.job, limit=_MOST_ROWS)
    job, tasks = page["job"], page["tasks"]
    if (options.all or options.json) and len(tasks) < page["total"]:
        tasks = sorted(queue.tasks(reference(page)), key=lambda t: FAILURES_FIRST.index(t["state"]))
    why = _why(queue, reference(page)) if job["counts"]["waiting"] else None
    if options.json:
        print_json({"job": job, "why": why, "tasks": tasks})
        return
    set_aside = (printable(set_aside_text(job, agent)) for agent in job["set_aside"])
    print(views.job_heading(job, why), *set_aside, sep="\n  ")
    print(f"\n{views.tasks_table(job, tasks)}")
    if len(tasks) == 1 and len(attempts := tasks[0]["attempts"]) > 1:
        print(f"\n{views.attempts_table(attempts)}")
    _mention_the_rest(page, "tasks", len(tasks))


def _all_jobs(queue: Queue) -> list[Document]:
    return sorted(queue.jobs(), key=lambda job: (job["state"] not in UNFINISHED, -int(job["id"])))


def _why(queue: Queue, job: str) -> str:
    return str(queue.read("/why", job=job)["text"])


def _mention_the_rest(page: Document, noun: str, shown: int) -> None:
    if (rest := page["total"] - shown) > 0:
        print(end="", flush=True)
        note(f"... and {rest} more {noun}, which --all lists")
