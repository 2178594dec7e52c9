"""`run --tty`: joining this terminal to the task's."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.jobs.phrases import title
from runrig._internal.cli.jobs.printing import Printer, Screen
from runrig._internal.cli.jobs.unread import Unread
from runrig._internal.cli.run.input_call import RECORDIO
from runrig._internal.cli.run.keyboard import Keyboard, window_size
from runrig._internal.jobs.client.logs import catch_up
from runrig._internal.jobs.client.options import Spec
from runrig._internal.jobs.client.queue import Document, Queue
from runrig._internal.jobs.client.reader import Reader
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.net.discovery.errors import ClientError
from runrig._internal.net.http_client.protocol import quoted

_PAUSE_SECONDS = 0.5
_QUIET_SECONDS = 60.0


def with_terminal(spec: Spec) -> Spec:
    if spec.keys() & {"array", "each", "grid", "nodes", "service"}:
        raise CommandError("--tty needs a job of one task, which is not a service")
    kind = {"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}
    return spec | {"tty": window_size() or True, "env": kind | spec.get("env", {})}


def attach(
    queue: Queue, job: Document, each_round: Callable[[Document], None]
) -> tuple[Document, Document | None]:
    """Until the job ends. Returns it, and its last attempt."""
    attempt, cursor, number = None, 0, 0
    screen, reader = Screen(), Reader(queue.transport, job, is_following=True)
    unread = Unread(screen.make_way)
    with contextlib.ExitStack() as session:
        while job["state"] in UNFINISHED:
            changes = queue.changes(job["id"], cursor, _PAUSE_SECONDS)
            job, cursor = changes["job"], changes["cursor"]
            attempts = [each for task in changes["tasks"] for each in task["attempts"]]
            attempt = attempts[-1] if attempts else attempt
            each_round(job)
            if attempt is None or attempt["started_at"] is None:
                continue
            if attempt["number"] != number:
                session.close()
                number, printer = attempt["number"], Printer(screen, 0, attempt, prefixed=False)
                if attempt["ended_at"] is None:
                    session.enter_context(Keyboard(queue.transport, attempt))
            printer.attempt = attempt
            if attempt["ended_at"] is None:
                _show(reader, printer, unread)
            else:
                session.close()
                _print_news(reader, printer, unread, once=False)
    if unread.exit_code and job["state"] == "succeeded":
        raise CommandError(f"{title(job)} succeeded, but some of its output could not be read")
    return job, attempt


def _print_news(reader: Reader, printer: Printer, unread: Unread, *, once: bool) -> None:
    for _, failures in catch_up(reader, [printer], once=once):
        unread.note(0, printer.attempt, failures)


def _show(reader: Reader, printer: Printer, unread: Unread) -> None:
    """Until the task ends or the connection breaks.

    The stream only says when to read the log, whose offsets let a new connection repeat nothing.
    """
    attempt = printer.attempt

    def on_news(stream: Iterator[bytes]) -> None:
        for _ in stream:
            _print_news(reader, printer, unread, once=True)

    container = {"container_id": {"value": attempt["container_id"]}}
    call = {"type": "ATTACH_CONTAINER_OUTPUT", "attach_container_output": container}
    with contextlib.suppress(ClientError):  # The queue will say what became of it.
        _print_news(reader, printer, unread, once=True)
        reader.transport.consume(
            f"/agents/{quoted(attempt['agent_id'])}/api/v1",
            on_news,
            json.dumps(call).encode(),
            headers={"Accept": RECORDIO, "Message-Accept": "application/json"},
            wait=_QUIET_SECONDS,
            timeout=0,
        )
