"""The client for the calls under /jobs. Its documents are plain JSON, shaped as in `jobs.api`."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from runrig._internal.base.users import user_name
from runrig._internal.jobs.client.specs import (
    Spec,
    Warn,
    asked_variables,
    python_warning,
    submitter_fields,
)
from runrig._internal.jobs.client.transport import (
    RETRY_SECONDS,
    TOO_BUSY,
    OptionRefused,
    Transport,
)
from runrig._internal.jobs.constants import MAX_PAGE, UNFINISHED
from runrig._internal.jobs.options import begin
from runrig._internal.net.discovery import user_config
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import Refused, Unreachable
from runrig._internal.net.http_client.protocol import quoted

Document = dict[str, Any]

LONG_POLL_SECONDS = 30.0  # Less than middleboxes allow a connection to be idle.

_WAIT_RETRY_SECONDS = 600.0  # Outlasts a reboot of the master's machine.
_BINARY = {"Content-Type": "application/octet-stream"}
_PIECE_BYTES = 4 * 2**20
_MAX_UPLOAD_TRIES = 5  # Of one upload. Each restart or fail-over may lose it.
_PIECES_LOST = (404, 409)


class UploadedArchive:
    """The archive of a job's `send`, and its id. It is kept since a new leader may lack it."""

    def __init__(self, upload_id: str, archive: bytes) -> None:
        self.id, self.archive = upload_id, archive


class QueueClient:
    """A connection to the job queue, by way of the leading master.

    A call is repeated through a fail-over, so each is safe to repeat: those that would otherwise
    count twice carry a key by which the queue knows them again.
    """

    def __init__(self, master: str | Masters | None) -> None:
        self.transport = Transport(master)
        self.warn: Warn = python_warning
        self.takes_defaults = True  # Whether new jobs get those of the user's config.toml.
        self._user = user_name(os.geteuid())

    def close(self) -> None:
        self.transport.close()

    def submit(self, specs: Sequence[Spec]) -> list[Document]:
        """Submit jobs, all or none, and return them. Each `send` is an `UploadedArchive`."""
        role = {"role": name} if (name := os.environ.get("RUNRIG_ROLE")) else {}
        given = [role | spec for spec in specs]
        if not (self.takes_defaults and (config := user_config.load()).defaults):
            return self._submit(given)
        from runrig._internal.jobs.client.defaults import Defaults

        defaults = Defaults(config)
        try:
            return self._submit([defaults.under(spec) for spec in given])
        except OptionRefused as error:
            if error.option in defaults and error.option not in given[error.position]:
                raise defaults.mistake(error.option, error.message) from None
            raise

    def _submit(self, specs: Sequence[Spec]) -> list[Document]:
        submission = {
            "jobs": [self._options(spec, in_image="image" in spec) for spec in specs],
            "force": any(spec.get("force") for spec in specs),
        }
        body = submission | submitter_fields(specs) | _key()
        jobs: list[Document] = self._change_with_uploads("submit", body, specs)["jobs"]
        return jobs

    def retry(self, job: str, options: Spec) -> list[Document]:
        """Retry a job or a task. Return the job, and then the dependents that this revived."""
        jobs: list[Document] = self._change_options("retry", job, options)["jobs"]
        return jobs

    def update(self, job: str, options: Spec) -> Document:
        """Change the options of a job or a task, and warn of what fell short. Return `Updated`."""
        updated = self._change_options("update", job, options)
        if count := updated["unconfirmed"]:
            self.warn(
                f"the change is stored, but no agent has confirmed it for {count} of the running"
                " tasks; it takes effect when they answer, unless the old limit comes first"
            )
        if count := updated["too_late"]:
            self.warn(f"the new time came too late for {count} of the running tasks")
        if updated["lost_rank"]:
            self.warn("the priority that an operator gave it now ranks it only among your own jobs")
        return updated

    def requeue(self, jobs: Sequence[str]) -> list[Document]:
        """Stop what runs of these jobs or tasks, and queue it again."""
        return self._change("requeue", {"jobs": jobs} | _key())

    def change_named(self, call: str, jobs: Sequence[str]) -> Document:
        """Make a change, such as "hold", to these jobs. Return a `Jobs`."""
        answer: Document = self._call(call, {"jobs": jobs})
        return answer

    def cancel(self, jobs: Sequence[str], grace_seconds: float | None = None) -> list[Document]:
        """Cancel jobs or tasks. Their processes may not yet be gone when this returns."""
        return self._change("cancel", {"jobs": jobs, "grace_seconds": grace_seconds})

    def change_selected(self, call: str, selection: Document) -> Document:
        """Make a change, such as "cancel", to the jobs that match. Return a `Jobs`."""
        answer: Document = self._call(call, {"select": selection})
        return answer

    def remove(
        self, jobs: Sequence[str], older_than: str | None = None, selection: Document | None = None
    ) -> Document:
        """Remove those jobs, or else those that match and ended so long ago. Return a `Removed`."""
        removal: Document = {"jobs": [self.job_id(job) for job in jobs], "older_than": older_than}
        removal |= {"select": selection} if selection else {}
        removed, needed, kept_mb, more = list[str](), dict[str, None](), 0.0, True
        stranded: dict[str, None] = {}
        while more:
            answer = self._call("remove", removal)
            stranded |= dict.fromkeys(answer.get("stranded", ()))
            removed += answer["jobs"]
            needed |= dict.fromkeys(answer["needed"])
            kept_mb, more = kept_mb + answer["kept_mb"], answer["more"]
        spared = [job for job in needed if job not in removed]
        left = [job for job in stranded if job not in removed]
        return {"jobs": removed, "kept_mb": kept_mb, "needed": spared, "stranded": left}

    def job_id(self, job: str) -> str:
        """Return the id of a job that is given by id or name.

        A call that may be sent twice must hold ids, or it might take two jobs of one name.
        """
        if job.isascii() and job.isdigit():
            return job.lstrip("0") or "0"
        found = self.read("/wait", job=job)
        if found["index"] is not None:
            raise Refused(f"{job!r} is a task; name its whole job, {found['job']['id']}")
        return reference(found)

    def upload(self, archive: bytes, advance: Callable[[int], object]) -> UploadedArchive:
        """Upload an archive in pieces, and start over if the master loses them.

        `advance` is told of each piece's size, and of a negative size when pieces are lost.
        """
        upload_id, offset, tries = None, 0, 1
        while upload_id is None or offset < len(archive):
            piece = archive[offset : offset + _PIECE_BYTES]
            target = self._target("/uploads", id=upload_id, offset=offset)
            try:
                upload_id, step = self._post(target, piece, _BINARY)["id"], len(piece)
            except Refused as error:
                if not offset or error.status not in _PIECES_LOST or tries == _MAX_UPLOAD_TRIES:
                    raise
                upload_id, step, tries = None, -offset, tries + 1
            offset += step
            advance(step)
        return UploadedArchive(upload_id, archive)

    def read(
        self, route: str, *, wait: float = 0, timeout: float = RETRY_SECONDS, **query: object
    ) -> Document:
        """Return the answer to a GET of /jobs/ROUTE.

        The queue may hold it for `wait` seconds until there is news. An outage is waited out for
        `timeout` seconds.
        """
        target = self._target(route, wait=f"{wait:.3f}" if wait else None, **query)
        answer: Document = document(self.transport.request(target, wait=wait, timeout=timeout))
        return answer

    def jobs(self, **query: Any) -> Iterator[Document]:
        return self._pages("", "jobs", "id", **query)

    def tasks(self, job: str, **query: Any) -> Iterator[Document]:
        return self._pages("/tasks", "tasks", "index", job=job, **query)

    def wait(
        self, job: str, deadline: float | None = None, interval: float = LONG_POLL_SECONDS
    ) -> Iterator[Document]:
        """Yield how a job or a task stands after each interval, until its end or the deadline."""
        while True:
            waited = self.poll("/wait", deadline, interval, job=job)
            yield waited
            if waited["state"] not in UNFINISHED or has_passed(deadline):
                return

    def changes(
        self,
        job: str,
        cursor: int,
        interval: float,
        deadline: float | None = None,
        *,
        only_ended: bool = False,
    ) -> Document:
        """Return the tasks that have changed since `cursor`, waiting up to `interval` for one."""
        query = {
            "job": job,
            "cursor": cursor,
            "limit": MAX_PAGE,
            "ended": 1 if only_ended else None,
        }
        return self.poll("/changes", deadline, interval, **query)

    def poll(
        self, route: str, deadline: float | None, interval: float, **query: object
    ) -> Document:
        """Make one long poll, which outlasts a long outage.

        Raises TimeoutError if an outage lasts past the deadline, which is a monotonic time.
        """
        timeout = _WAIT_RETRY_SECONDS
        if deadline is not None:
            left = max(deadline - time.monotonic(), 0)
            interval, timeout = min(interval, left), min(timeout, left)
        try:
            return self.read(route, wait=interval, timeout=timeout, **query)
        except Unreachable as error:
            if has_passed(deadline):
                raise TimeoutError(str(error)) from None
            raise

    def _pages(
        self, route: str, field: str, key: str, first: int = 0, **query: Any
    ) -> Iterator[Document]:
        """Yield every entry of a listing from `first` on, ordered by `key`.

        In any other order, entries would change places while the pages are read.
        """
        while True:
            page = self.read(route, first=first, limit=MAX_PAGE, **query)
            yield from page[field]
            if len(page[field]) >= page["total"]:
                return
            first = int(page[field][-1][key]) + 1

    def _options(self, spec: Spec, *, in_image: bool) -> Document:
        """Return a job's options as the body of a request has them."""
        options = {name: value for name, value in spec.items() if name != "force"}
        if "begin" in spec and begin.has_passed(spec["begin"], time.time()):
            self.warn(f"the time to begin, {spec['begin']}, has passed, so the job will not wait")
        if options.pop("columns", False):
            from runrig._internal.jobs.client.sample_sheets import sheet_options

            options |= sheet_options(spec, self.warn)
        return options | asked_variables(spec, self.warn, in_image=in_image)

    def _change_options(self, call: str, job: str, options: Spec) -> Document:
        in_image = "env" in options and bool(
            options.get("image") or self.read("/wait", job=job)["job"]["image"]
        )
        body = {
            "job": job,
            "options": self._options(options, in_image=in_image),
            "force": options.get("force", False),
        }
        return self._change_with_uploads(call, body | _key(), [options])

    def _change_with_uploads(self, call: str, body: Document, specs: Sequence[Spec]) -> Document:
        """Make a change, and upload again whatever the queue turns out to lack for it."""
        uploads = {spec["send"] for spec in specs if "send" in spec}
        for _ in range(_MAX_UPLOAD_TRIES - 1 if uploads else 0):
            try:
                return dict(self._call(call, body))
            except OptionRefused as error:
                if error.option != "send":  # Otherwise the queue lacks the upload.
                    raise
            for upload in uploads:
                upload.id = self.upload(upload.archive, lambda size: None).id
        return dict(self._call(call, body))

    def _change(self, call: str, body: Document) -> list[Document]:
        jobs: list[Document] = self._call(call, body)["jobs"]
        return jobs

    def _call(self, call: str, body: Document) -> Any:
        """Post a call that changes something, and return its answer."""
        body = body | {"user": self._user}
        try:
            encoded = json.dumps(body, ensure_ascii=False, default=lambda sent: sent.id).encode()
        except UnicodeEncodeError:
            raise Refused("a job's name, a time or RUNRIG_ROLE is not UTF-8 text") from None
        try:
            return self._post(f"/jobs/{call}", encoded)
        except Unreachable as error:
            if error.outcome_unknown:
                error.add_note(f"the {call} may have taken effect, so look at `runrig status`")
            raise

    def _post(self, target: str, body: bytes, headers: dict[str, str] | None = None) -> Any:
        """Post a body, and return the answer. A queue that stays full counts as a refusal."""
        try:
            return document(self.transport.request(target, body, headers=headers))
        except Unreachable as error:
            if error.status == TOO_BUSY and not error.outcome_unknown:
                raise Refused(error.message, status=TOO_BUSY) from None
            raise

    def _target(self, route: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value is not None}
        pairs = [f"{name}={quoted(str(value))}" for name, value in given.items()]
        return f"/jobs{route}?{'&'.join([*pairs, f'user={quoted(self._user)}'])}"


def document(answer: bytes) -> Any:
    """Decode an answer, which is JSON if it came from a Runrig master."""
    try:
        return json.loads(answer)
    except ValueError:
        raise Unreachable("what answered is not a Runrig master") from None


def reference(answer: Document) -> str:
    """Return the JOB or JOB.INDEX that a query found, by id. A name may later mean another job."""
    job_id: str = answer["job"]["id"]
    return job_id if answer["index"] is None else f"{job_id}.{answer['index']}"


def runs_elsewhere(job: Document) -> bool:
    """Return whether a job's paths are those of an image or an upload, and not this machine's."""
    return bool(job["sent"] or job["image"])


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline


def _key() -> Document:
    """Return a new idempotency key, as a field of a body."""
    return {"key": os.urandom(16).hex()}
