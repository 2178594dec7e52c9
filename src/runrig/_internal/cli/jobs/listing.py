"""The table of jobs that `status` prints."""

import contextlib
import time
from collections.abc import Sequence

from runrig._internal.base.units import short_duration_text
from runrig._internal.cli.jobs.phrases import counts_text, elapsed_text, job_idle_text, state_text
from runrig._internal.cli.output import clipped, table_of
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.jobs.options.table import DEFAULT_ROLE
from runrig._internal.net.errors import Refused

_MOST_REASONS = 10
_NAME_SHARE, _OWNER_SHARE = 0.3, 0.2  # The most of a limited width that such a column takes.


def jobs_table(queue: QueueClient, jobs: Sequence[Document], width: int | None = None) -> str:
    """Return a line for each job, with why the first few wait. With `width` the lines are cut."""
    waiting = [job["id"] for job in jobs if job["state"] == "waiting"][:_MOST_REASONS]
    reasons = {job: _reason(queue, job) for job in waiting}
    has_roles = any(job["role"] != DEFAULT_ROLE for job in jobs)

    def cut(text: str, share: float) -> str:
        return text if width is None else clipped(text, int(width * share))

    rows = [
        {
            "JOB": job["id"],
            "NAME": cut(job["name"], _NAME_SHARE),
            "USER": cut(job["user"], _OWNER_SHARE),
            "ROLE": cut(job["role"], _OWNER_SHARE) if has_roles else "",
            "STATE": state_text(job),
            "TIME": elapsed_text(job),
            "STARTS": _start(job),
            "NOTE": _note(job, reasons.get(job["id"])),
        }
        for job in jobs
    ]
    return table_of(rows, width)


def _reason(queue: QueueClient, job: str) -> str | None:
    with contextlib.suppress(Refused):  # It may have been removed since it was listed.
        return str(queue.read("/why", job=job)["text"]).removeprefix(f"Job {job} ")
    return None


def _start(job: Document) -> str:
    """Say when the job's next task is expected to start, or else how soon it may."""
    now = time.time()
    if job.get("hold") or not job["counts"]["waiting"]:
        return ""
    if (estimate := job.get("estimated_start")) is not None:
        return f"in {short_duration_text(estimate - now)}" if estimate >= now + 1 else "now"
    left = (job.get("begin_at") or now) - now
    return f"after {short_duration_text(left)}" if left > 0 else ""


def _note(job: Document, reason: str | None) -> str:
    counts = counts_text(job) if job["tasks"] > 1 else None
    held = f"{job['held_tasks']:,} held" if job.get("held_tasks") and not job["hold"] else None
    return "; ".join(filter(None, [counts, held, reason or job_idle_text(job) or job["cause"]]))
