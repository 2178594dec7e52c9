"""The calls under /jobs. Their documents are plain JSON, in the shapes of `runrig.jobs._api`."""

import json
import os
import pwd
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from runrig._discovery.errors import Refused, Unreachable
from runrig.jobs._client.connection import quoted
from runrig.jobs._client.options import Spec, is_utf8
from runrig.jobs._client.transport import PATIENCE_SECONDS, TOO_BUSY, Transport

Document = dict[str, Any]

UNFINISHED = ("waiting", "running")
LONG_POLL_SECONDS = 30.0  # Less than middleboxes allow a connection to be idle.

_WAITERS_PATIENCE_SECONDS = 600.0  # Outlasts a reboot of the master's machine.
_PAGE = 1000
_BINARY = {"Content-Type": "application/octet-stream"}
_PIECE_BYTES = 4 * 2**20
_INHERITED = ("PATH", "LANG")


class Queue:
    def __init__(self, master: str | None) -> None:
        self.transport = Transport(master)
        self._user = _login_name()

    def close(self) -> None:
        self.transport.close()

    def submit(self, specs: Sequence[Spec]) -> list[Document]:
        """All are taken or none. Each `send` must be an upload's id by now."""
        role = {"role": name} if (name := os.environ.get("RUNRIG_ROLE")) else {}
        submission = {
            "jobs": [role | _without_force(spec) for spec in specs],
            "force": any(spec.get("force") for spec in specs),
            "directory": _current_directory(specs),
            "environment": {name: os.environ[name] for name in _INHERITED if name in os.environ},
        }
        return self._change("submit", submission | _key())

    def retry(self, job: str, options: Spec) -> list[Document]:
        """The job, and then the dependents that it revived."""
        retry = {"options": _without_force(options), "force": options.get("force", False)}
        return self._change("retry", {"job": job} | retry | _key())

    def cancel(self, jobs: Sequence[str], grace_seconds: float | None = None) -> list[Document]:
        """Returns once the order is stored, which may be before the processes are gone."""
        return self._change("cancel", {"jobs": jobs, "grace_seconds": grace_seconds})

    def upload(self, archive: bytes, advance: Callable[[int], object]) -> str:
        upload_id: str | None = None
        for offset in range(0, len(archive), _PIECE_BYTES):
            piece = archive[offset : offset + _PIECE_BYTES]
            target = self._target("/uploads", id=upload_id, offset=offset)
            upload_id = self._post(target, piece, _BINARY)["id"]
            advance(len(piece))
        assert upload_id, "even an empty archive has some bytes"
        return upload_id

    def read(
        self, route: str, *, wait: float = 0, patience: float = PATIENCE_SECONDS, **query: object
    ) -> Document:
        target = self._target(route, wait=f"{wait:.3f}" if wait else None, **query)
        answer: Document = document(self.transport.request(target, wait=wait, patience=patience))
        return answer

    def jobs(self) -> Iterator[Document]:
        return self._pages("", "jobs", "id")

    def tasks(self, job: str, **query: object) -> Iterator[Document]:
        return self._pages("/tasks", "tasks", "index", job=job, **query)

    def runs_elsewhere(self, job: str) -> bool:
        """Whether its paths are those of an image or of what was sent, and not this machine's."""
        found = self.read("/wait", job=job)["job"]
        return bool(found["sent"] or found["image"])

    def wait(
        self, job: str, deadline: float | None = None, interval: float = LONG_POLL_SECONDS
    ) -> Iterator[Document]:
        """How it stands after each interval. The last has ended, unless the deadline came first."""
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
        query = {"job": job, "cursor": cursor, "limit": _PAGE, "ended": 1 if only_ended else None}
        return self.poll("/changes", deadline, interval, **query)

    def poll(
        self, route: str, deadline: float | None, interval: float, **query: object
    ) -> Document:
        """Raises TimeoutError if an outage lasts past the deadline, which is a monotonic time."""
        patience = _WAITERS_PATIENCE_SECONDS
        if deadline is not None:
            left = max(deadline - time.monotonic(), 0)
            interval, patience = min(interval, left), min(patience, left)
        try:
            return self.read(route, wait=interval, patience=patience, **query)
        except Unreachable as error:
            if has_passed(deadline):
                raise TimeoutError(str(error)) from None
            raise

    def _pages(self, route: str, field: str, key: str, **query: Any) -> Iterator[Document]:
        """By `key`, since entries change places in any other order while the pages are read."""
        first = 0
        while True:
            page = self.read(route, first=first, limit=_PAGE, **query)
            yield from page[field]
            if len(page[field]) >= page["total"]:
                return
            first = int(page[field][-1][key]) + 1

    def _change(self, call: str, body: Document) -> list[Document]:
        try:
            encoded = json.dumps(body | {"user": self._user}, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            problem = "a job's name, PATH, LANG or RUNRIG_ROLE"
            raise Refused(f"{problem} is not UTF-8 text") from None
        try:
            jobs: list[Document] = self._post(f"/jobs/{call}", encoded)["jobs"]
        except Unreachable as error:
            if error.outcome_unknown:
                error.add_note(f"the {call} may have taken effect, so look at `runrig status`")
            raise
        return jobs

    def _post(self, target: str, body: bytes, headers: dict[str, str] | None = None) -> Any:
        """A queue that stays full has refused."""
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
    try:
        return json.loads(answer)
    except ValueError:
        raise Unreachable("what answered is not a Runrig master") from None


def reference(answer: Document) -> str:
    """The id of what a query named. A name may later come to mean another job."""
    job_id: str = answer["job"]["id"]
    return job_id if answer["index"] is None else f"{job_id}.{answer['index']}"


def has_passed(deadline: float | None) -> bool:
    return deadline is not None and time.monotonic() >= deadline


def _key() -> Document:
    return {"key": os.urandom(16).hex()}


def _without_force(spec: Spec) -> Spec:
    return {name: value for name, value in spec.items() if name != "force"}


def _login_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # No passwd entry, as in many containers.
        return str(os.geteuid())


def _current_directory(specs: Sequence[Spec]) -> str | None:
    if all(spec.keys() & {"cwd", "send", "image"} for spec in specs):
        return None
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise Refused("the current directory no longer exists; change it, or give --cwd") from None
    if not is_utf8(directory):
        raise Refused("the current directory's name is not UTF-8 text; give --cwd")
    return directory
