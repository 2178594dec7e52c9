"""The phrases in which the commands speak of jobs."""

import time

from runrig._internal.base.units import short_duration_text, short_size_text
from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.constants import FAILURES_FIRST, UNFINISHED


def title(job: Document, index: int | None = None) -> str:
    """Return the likes of `job 7 (fit)`, or `task 7.2 (fit)`."""
    subject = f"job {job['id']}" if index is None else f"task {job['id']}.{index}"
    return f"{subject} ({job['name']})"


def state_text(view: Document) -> str:
    """Return the state of a job or a task, with any hold on it."""
    if not view.get("hold"):
        return str(view["state"])
    return "held" if view["state"] == "waiting" else f"{view['state']}, held"


def counts_text(job: Document) -> str:
    """Return the likes of `1 failed, 3 running`."""
    counts = job["counts"]
    return ", ".join(f"{counts[state]} {state}" for state in FAILURES_FIRST if counts[state])


def ended_count(job: Document) -> int:
    return sum(count for state, count in job["counts"].items() if state not in UNFINISHED)


def elapsed_text(timed: Document) -> str:
    """Return how long a job or an attempt has run."""
    if timed["started_at"] is None:
        return ""
    return short_duration_text((timed["ended_at"] or time.time()) - timed["started_at"])


def moment_text(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M", time.localtime(moment))


def summary(job: Document) -> str:
    """Return a job's title, state and cause on one line."""
    counts = f" ({counts_text(job)})" if job["tasks"] > 1 else ""
    cause = f": {job['cause']}" if job["cause"] else ""
    return f"{title(job)}: {job['state']}{counts}{cause}"


def set_aside_text(job: Document, agent: Document) -> str:
    """Say why an agent, which is one of the job's `set_aside`, takes no more of its tasks."""
    news = f"was set aside for {title(job)}"
    if job["state"] in UNFINISHED:
        pause = short_duration_text(agent["until"] - time.time())
        news = f"is set aside for {title(job)}, and is tried again in {pause}"
    failures = count_text(agent["failures"], "such task")
    return f"{agent['host']} {news}; it failed {failures} in a row, the last: {agent['cause']}"


def count_text(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count} {noun}{ending}"


def size_text(mebibytes: float) -> str:
    """Return a size in MiB in its largest unit, so that a few bytes do not show as none."""
    return short_size_text(mebibytes * 2**20)


def killed_text(count: int) -> str:
    """Say that processes were killed after the task's command had ended."""
    return f"killed {count_text(count, 'process')} that outlived the command"


def idle_text(flag: Document | None, *, counts_tasks: bool = False) -> str:
    """Say for how long a job or an attempt has left its GPUs unused, and when that ends it."""
    if not flag:
        return ""
    now, count = time.time(), flag["tasks"]
    where = f" in {count} task{'s' * (count > 1)}" if counts_tasks else ""
    text = f"idle GPUs{where}: unused for {short_duration_text(now - flag['since'])}"
    if flag["ends_at"] is None:
        return text
    left = flag["ends_at"] - now
    when = f"in {short_duration_text(left)}" if left >= 1 else "now"
    return f"warning: {text}; to be ended {when} by the role's --idle-gpu-limit"


def job_idle_text(job: Document) -> str:
    return idle_text(job.get("idle_gpus"), counts_tasks=job["tasks"] > 1)
