"""Jobs and times in words."""

import time

from runrig._internal.jobs.client.queue import UNFINISHED, Document

_STATES = ("failed", "running", "waiting", "cancelled", "skipped", "succeeded")
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def title(job: Document, index: int | None = None) -> str:
    subject = f"job {job['id']}" if index is None else f"task {job['id']}.{index}"
    return f"{subject} ({job['name']})"


def counts_text(job: Document) -> str:
    counts = job["counts"]
    return ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])


def ended_count(job: Document) -> int:
    return sum(count for state, count in job["counts"].items() if state not in UNFINISHED)


def summary(job: Document) -> str:
    counts = f" ({counts_text(job)})" if job["tasks"] > 1 else ""
    cause = f": {job['cause']}" if job["cause"] else ""
    return f"{title(job)}: {job['state']}{counts}{cause}"


def set_aside_text(job: Document, agent: Document) -> str:
    """`agent` is one of the job's `set_aside`."""
    news = f"was set aside for {title(job)}"
    if job["state"] in UNFINISHED:
        pause = time_text(agent["until"] - time.time())
        news = f"is set aside for {title(job)}, and is tried again in {pause}"
    failures = count_text(agent["failures"], "such task")
    return f"{agent['host']} {news}; it failed {failures} in a row, the last: {agent['cause']}"


def count_text(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count} {noun}{ending}"


def size_text(mebibytes: float) -> str:
    """A few bytes do not show as none."""
    size = mebibytes * 2**20
    for unit in "BKMG":
        if size < 1024:
            return f"{round(size, 0 if unit == 'B' else 1):g}{unit}"
        size /= 1024
    return f"{round(size, 1):g}T"


def killed_text(count: int) -> str:
    return f"killed {count_text(count, 'process')} that outlived the command"


def time_text(seconds: float) -> str:
    """In the form that --time takes, to its two largest units."""
    if seconds < 10:
        return f"{round(max(seconds, 0), 1):g}s"
    left, parts = round(seconds), list[str]()
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])
