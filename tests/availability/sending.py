"""Uploads and rows of the history, to be looked for after something has gone wrong."""

import contextlib
import io
import os
import tarfile

from runrig._internal.queue.core.model.history_rows import SPEC, HistoryRow
from runrig._internal.queue.history_store import HistoryStore
from runrig._internal.queue.uploads import MAX_STORED_BYTES
from tests.support.builders import serial
from tests.support.waiting import eventually

TOO_LARGE_FOR_THE_STORE = MAX_STORED_BYTES + 1000
NOWHERE = {"on": {"rack": "none"}}


def archive_of(data):
    packed, member = io.BytesIO(), tarfile.TarInfo("work/data")
    member.size = len(data)
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=0) as tar:
        tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def send(master, size=TOO_LARGE_FOR_THE_STORE, **options):
    """Submit a job that succeeds if it gets its upload. Returns both ids, and the upload."""
    archive = archive_of(os.urandom(size))
    upload = master.request("POST", "/jobs/uploads", archive).json()["id"]
    job = {"command": f"test $(wc -c < data) = {size}", "send": upload, "mem": "64M"} | options
    answer = master.request("POST", "/jobs/submit", {"jobs": [job], "force": True})
    assert answer.status == 200, answer
    return answer.json()["jobs"][0]["id"], upload, archive


def ended(master, job_id):
    def job_if_ended():
        job = master.get("/jobs/wait", job=job_id, wait=5)["job"]
        return job["ended_at"] and job

    return eventually(job_if_ended)


def file_of(master, upload):
    return master.work_dir / "snapshots" / f"{upload}.tar.gz"


def download(master, upload):
    return master.request("GET", f"/jobs/snapshots/{upload}.tar.gz")


def add_history(master, count=1):
    """As the queue's process does. The next upload's submit has it copied. Returns the rows."""
    rows = [HistoryRow(10**6 + next(serial), SPEC, "", 1, os.urandom(100)) for _ in range(count)]
    with contextlib.closing(HistoryStore(master.work_dir / "history.db")) as history:
        history.write(rows)
    return rows


def has_history(master, rows, name="history.db"):
    if not (path := master.work_dir / name).exists():
        return False
    with contextlib.closing(HistoryStore(path)) as history:
        return all(history.value(row.job, row.kind) == row.value for row in rows)
