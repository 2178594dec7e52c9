"""Jobs and tasks as `runrig status` shows them."""

import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from runrig._internal.base.units import short_duration_text
from runrig._internal.cli.amounts import amount_text
from runrig._internal.cli.jobs.phrases import counts_text, killed_text, size_text, summary
from runrig._internal.cli.output import printable, table
from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.options.table import DURATION, OPTIONS, RESOURCES, SIZE, Option

_WIDEST_ITEM = 60
_SHOWN_APART = ("command", "name", "role")  # Options that a job's heading has elsewhere.


def jobs_table(jobs: Sequence[Document], reasons: dict[str, str]) -> str:
    """`reasons` says, by id, why some of them wait."""
    rows = [
        {
            "JOB": job["id"],
            "NAME": job["name"],
            "USER": job["user"],
            "ROLE": job["role"],
            "STATE": job["state"],
            "TASKS": counts_text(job),
            "TIME": _elapsed(job),
            "CAUSE": reasons.get(job["id"]) or job["cause"] or "",
        }
        for job in jobs
    ]
    return _without_empty_columns(rows)


def job_heading(job: Document, why: str | None) -> str:
    killed = killed_text(job["killed_processes"]) if job["killed_processes"] else None
    details = [shlex.join(job["command"]), "; ".join(_settings(job)), _kept(job), killed, why]
    return "\n  ".join(map(printable, [summary(job), *filter(None, details)]))


def tasks_table(job: Document, tasks: Sequence[Document]) -> str:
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
                "CAUSE": _remarks(task["cause"], attempt),
            }
        )
    return _without_empty_columns(rows)


def attempts_table(attempts: Sequence[Document]) -> str:
    rows = [
        {"ATTEMPT": str(each["number"]), **_attempt_cells(each), "CAUSE": _remarks(None, each)}
        for each in attempts
    ]
    return _without_empty_columns(rows)


def _attempt_that_counts(task: Document) -> Document | None:
    attempts: list[Document] = task["attempts"]
    counted = [each for each in attempts if each["number"] == task["attempt"]]
    return (counted or attempts)[-1] if attempts else None


def _remarks(cause: str | None, attempt: Document | None) -> str:
    if attempt is None:
        return cause or ""
    killed = killed_text(attempt["killed_processes"]) if attempt["killed_processes"] else None
    return "; ".join(filter(None, [cause or attempt["cause"], killed]))


def _kept(job: Document) -> str:
    parts = [f"keeps {size_text(job['kept_mb'])} of output"] if job["kept_mb"] else []
    if (expiry := job["expires_at"]) is not None:
        parts.append(f"expires on {time.strftime('%Y-%m-%d at %H:%M', time.localtime(expiry))}")
    return "; ".join(parts)


def _settings(job: Document) -> Iterator[str]:
    yield f"user {job['user']}, role {job['role']}"
    yield " ".join(
        words
        for option in OPTIONS.values()
        if option.view_field and option.name not in _SHOWN_APART
        for words in _as_flags(option, job.get(option.view_field))
    )
    if digest := job.get("image_digest"):
        host = job.get("image_cached_on")
        remark = f", as cached on {host}, since its registry could not be reached" if host else ""
        yield f"image {digest}{remark}"
    if job["cwd"]:
        yield f"in {job['cwd']}"


def _as_flags(option: Option, value: Any) -> list[str]:
    """Return an option's value in a job's view as the flags that give it. An empty one has none."""
    if not value:
        return []
    if not option.metavar:
        return [option.flag]
    if option.type is RESOURCES:
        texts = [f"{name}={amount_text(name, amount)}" for name, amount in value.items()]
    elif option.type is SIZE:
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
        return dict.fromkeys(("HOST", "PORTS", "HEALTH", "TIME", "PEAK-MEM", "EXIT"), "")
    is_running, peak = attempt["ended_at"] is None, attempt["peak_memory_mb"]
    ports = ",".join(f"{name}={port}" for name, port in attempt["ports"].items())
    health = {True: "healthy", False: "unhealthy", None: ""}[attempt["healthy"]]
    return {
        "HOST": attempt["host"],
        "PORTS": ports if is_running else "",
        "HEALTH": health if is_running else "",
        "TIME": _elapsed(attempt),
        "PEAK-MEM": amount_text("mem", round(peak, 1)) if peak else "",
        "EXIT": "" if attempt["exit_code"] is None else str(attempt["exit_code"]),
    }


def _elapsed(timed: Document) -> str:
    if timed["started_at"] is None:
        return ""
    return short_duration_text((timed["ended_at"] or time.time()) - timed["started_at"])


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_ITEM else f"...{text[3 - _WIDEST_ITEM :]}"


def _without_empty_columns(rows: list[dict[str, str]]) -> str:
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return table(header, [[row[name] for name in header] for row in rows])
