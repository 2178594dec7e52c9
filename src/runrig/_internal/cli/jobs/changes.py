"""The commands that change a job before its end: `update`, `hold`, `release` and `requeue`."""

import argparse
import time
from collections.abc import Iterator

from runrig._internal.base.units import short_duration_text
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.phrases import count_text, summary, title
from runrig._internal.cli.jobs.selection import add_filters, given_selection, no_match_text
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.jobs.submit import add_job_options, given_spec, uploaded
from runrig._internal.cli.output import add_json_option, note, print_json, say
from runrig._internal.jobs.client.queue import Document, QueueClient, reference, runs_elsewhere
from runrig._internal.jobs.client.specs import Spec
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.jobs.options.table import OPTIONS

_MOST_LINES = 20
_OF_NO_TASK = ("--begin", "--parallel", "--force")  # A running task has no old value of these.


def update(arguments: list[str]) -> int:
    parser = job_parser(
        "update",
        "Change a job's options, all of them or none. Tasks that have yet to start take any, and"
        " running ones --time and --priority. A time with + adds to the limit.",
        [
            "train --time +12h",
            "sweep --mem 8G --parallel 100",
            "sweep.7 --time 4h",
            "41 --begin now",
        ],
    )
    add_json_option(parser)
    add_job_options(parser, "update")
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        before = _unfinished(queue, options.job)
        changes = given_spec(options, runs_elsewhere=runs_elsewhere(before["job"]))
        if not changes.keys() - {"force"}:
            raise CommandError("give an option to change, such as --time +1h or --priority 5")
        updated = queue.update(reference(before), uploaded(queue, changes))
    (job,) = updated["jobs"]
    if options.json:
        print_json(updated)
    else:
        say(f"{title(job, before['index'])}: updated{_new_times(job, before['index'], changes)}")
    for remark in _remarks(before, updated, changes):
        note(remark)
    return 0


def _new_times(job: Document, index: int | None, changes: Spec) -> str:
    """Say what the times that were given have come to."""
    text = ""
    if "time" in changes and index is None and job["time_seconds"]:
        text += f"; its time limit is {short_duration_text(job['time_seconds'])}"
    if "begin" in changes and job["begin_at"] > time.time() + 1:
        text += time.strftime("; it begins at %Y-%m-%d %H:%M %Z", time.localtime(job["begin_at"]))
    return text


def _remarks(before: Document, updated: Document, changes: Spec) -> Iterator[str]:
    """Yield a remark on each thing that the update did not do, and the user may have expected."""
    (job,) = updated["jobs"]
    later = [OPTIONS[name].flag for name in changes if OPTIONS[name].changes == "waiting"]
    later = [flag for flag in later if flag not in _OF_NO_TASK]
    if later and (running := min(before["job"]["counts"]["running"], job["counts"]["running"])):
        yield f"{count_text(running, 'running task')} will keep the old {', '.join(later)}"
    if others := ", ".join(before["namesakes"]):
        yield f"other unfinished jobs named {before['job']['name']} are unchanged: {others}"


def hold(arguments: list[str]) -> int:
    options = _parse_holding(
        "hold",
        "Keep these jobs or tasks from starting until they are released. Running tasks go on.",
        arguments,
    )
    _change_holds("hold", options, "held")
    return 0


def release(arguments: list[str]) -> int:
    options = _parse_holding(
        "release",
        "Let held jobs or tasks start. Only an operator lifts an operator's hold.",
        arguments,
    )
    changed = _change_holds("release", options, "released")
    kept = [job["id"] for job in changed["jobs"] if job["hold"] or job["held_tasks"]]
    if kept and not options.job:
        raise CommandError(f"only an operator can release what one has held: {', '.join(kept)}")
    return 0


def _parse_holding(command: str, description: str, arguments: list[str]) -> argparse.Namespace:
    examples = ["sweep", "41 42", "sweep.7", "--name 'fit-*'", "--user ann"]
    parser = job_parser(command, description, examples, nargs="*")
    add_json_option(parser)
    add_filters(parser)
    return parser.parse_args(arguments)


def _change_holds(call: str, options: argparse.Namespace, done: str) -> Document:
    """Hold or release what is named, or the jobs that match the filters, and report that."""
    selection = given_selection(options)
    with queue_at(master_of(options)) as queue:
        named = [_unfinished(queue, job) for job in options.job]
        if selection is None:
            changed = queue.change_named(call, [reference(each) for each in named])
        else:
            changed = queue.change_selected(call, selection)
    if selection and not changed["total"]:
        note(no_match_text(selection, "held" if call == "release" else "unfinished"))
    if options.json:
        print_json(changed)
        return changed
    for job in changed["jobs"][:_MOST_LINES]:
        own = [each for each in named if each["job"]["id"] == job["id"]]
        if job["kind"] != "array" or not own or any(each["index"] is None for each in own):
            say(f"{title(job)}: {_hold_text(job, done)}")
            continue
        for task in own:
            text = done if task["state"] in UNFINISHED else "has already ended"
            goes_on = call == "hold" and task["state"] == "running"
            say(f"{title(job, task['index'])}: {text}{'; this attempt will go on' * goes_on}")
    if (more := changed["total"] - _MOST_LINES) > 0:
        say(f"and {count_text(more, 'more job')}")
    return changed


def _hold_text(job: Document, done: str) -> str:
    """Say how a job stands after a hold or a release of all of it."""
    if job["state"] not in UNFINISHED:
        return "has already ended"
    if done == "released" and job["held_tasks"] and job["held_tasks"] < job["tasks"]:
        return f"an operator still holds {count_text(job['held_tasks'], 'waiting task')}"
    if not job["hold"]:
        return done
    text = "held by an operator" if job["hold"] == "operator" else "held"
    running = job["counts"]["running"]
    return f"{text}; {count_text(running, 'running task')} will go on" if running else text


def requeue(arguments: list[str]) -> int:
    parser = job_parser(
        "requeue",
        "Stop the running tasks of these jobs, and queue them again. That spends no retry, and"
        " jobs that wait for them wait on.",
        ["train", "sweep.7", "41 42"],
        nargs="+",
    )
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with queue_at(master_of(options)) as queue:
        found = [_unfinished(queue, job) for job in options.job]
        jobs = queue.requeue([reference(each) for each in found])
    if options.json:
        print_json({"jobs": jobs})
    else:
        for job in jobs:
            say(f"requeued {summary(job)}")
    return 0


def _unfinished(queue: QueueClient, job: str) -> Document:
    """Look up a job or a task. A name means the newest unfinished job that has it."""
    return queue.read("/wait", job=job, unfinished=1)
