"""`run --tty`: joining this terminal to the task's."""

import contextlib
import json
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Self

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.jobs.following import LogPrinter, MissingOutput, Screen
from runrig._internal.cli.jobs.phrases import title
from runrig._internal.cli.run.stdin import RECORDIO, InputCall
from runrig._internal.cli.streams import raw_terminal, window_size
from runrig._internal.jobs.client.logs import catch_up
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.jobs.client.reader import OutputReader
from runrig._internal.jobs.client.specs import Spec
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.net.errors import ClientError
from runrig._internal.net.http_client.protocol import quoted

_PAUSE_SECONDS = 0.5
_QUIET_SECONDS = 60.0


_RECONNECT_SECONDS = 0.5


def with_terminal(spec: Spec) -> Spec:
    """Return the spec with a terminal of this one's size and type."""
    if spec.keys() & {"array", "each", "grid", "nodes", "service"}:
        raise CommandError("--tty needs a job of one task, which is not a service")
    kind = {"TERM": os.environ["TERM"]} if "TERM" in os.environ else {}
    return spec | {"tty": window_size() or True, "env": kind | spec.get("env", {})}


def attach(
    queue: QueueClient, job: Document, each_round: Callable[[Document], None]
) -> tuple[Document, Document | None]:
    """Join this terminal to each attempt in turn. Return the ended job, and its last attempt."""
    attempt, cursor, number = None, 0, 0
    screen, reader = Screen(), OutputReader(queue.transport, job, is_following=True)
    missing = MissingOutput(screen.make_way)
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
                number, printer = attempt["number"], LogPrinter(screen, 0, attempt, prefixed=False)
                if attempt["ended_at"] is None:
                    session.enter_context(Keyboard(queue.transport, attempt))
            printer.attempt = attempt
            if attempt["ended_at"] is None:
                _show(reader, printer, missing)
            else:
                session.close()
                _print_new_output(reader, printer, missing, once=False)
    if missing.exit_code and job["state"] == "succeeded":
        raise CommandError(f"{title(job)} succeeded, but some of its output could not be read")
    return job, attempt


def _print_new_output(
    reader: OutputReader, printer: LogPrinter, missing: MissingOutput, *, once: bool
) -> None:
    for _, failures in catch_up(reader, [printer], once=once):
        missing.note(0, printer.attempt, failures)


def _show(reader: OutputReader, printer: LogPrinter, missing: MissingOutput) -> None:
    """Print the task's output until it ends or the connection breaks.

    The stream only says when to read the log, whose offsets let a new connection repeat nothing.
    """
    attempt = printer.attempt

    def on_output(stream: Iterator[bytes]) -> None:
        for _ in stream:
            _print_new_output(reader, printer, missing, once=True)

    container = {"container_id": {"value": attempt["container_id"]}}
    call = {"type": "ATTACH_CONTAINER_OUTPUT", "attach_container_output": container}
    with contextlib.suppress(ClientError):  # The queue will say what became of it.
        _print_new_output(reader, printer, missing, once=True)
        reader.transport.consume(
            f"/agents/{quoted(attempt['agent_id'])}/api/v1",
            on_output,
            json.dumps(call).encode(),
            headers={"Accept": RECORDIO, "Message-Accept": "application/json"},
            wait=_QUIET_SECONDS,
            timeout=0,
        )


class Keyboard:
    """A context in which our stdin and our window's size are passed on to a task's terminal.

    Meanwhile our terminal is raw, so that Ctrl-C too goes to the task.
    """

    def __init__(self, transport: Transport, attempt: Document) -> None:
        self._transport = transport
        self._attempt = attempt
        self._stopped = threading.Event()
        self._restoring = contextlib.ExitStack()

    def __enter__(self) -> Self:
        wakeup, self._wakeup_writer = os.pipe()
        self._restoring.callback(os.close, self._wakeup_writer)
        usual = signal.signal(signal.SIGWINCH, lambda *_: self._wake())
        self._restoring.callback(signal.signal, signal.SIGWINCH, usual)
        self._restoring.enter_context(raw_terminal())
        threading.Thread(target=self._keep_passing, args=(wakeup,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._restoring.close()

    def _wake(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # Stdin has ended, and the thread with it.
            os.write(self._wakeup_writer, b".")

    def _keep_passing(self, wakeup: int) -> None:
        """Pass input on, and connect again whenever the call breaks."""
        while not self._stopped.is_set():
            try:
                with contextlib.closing(InputCall(self._transport, self._attempt)) as agent:
                    self._pass(agent, wakeup)
                break
            except ClientError:
                self._stopped.wait(_RECONNECT_SECONDS)
        os.close(wakeup)

    def _pass(self, agent: InputCall, wakeup: int) -> None:
        """Pass input on until stdin ends or we stop. `wakeup` is readable after a resize."""
        agent.begin()
        _send_size(agent)
        while True:
            ready, _, _ = select.select([0, wakeup, agent.fileno()], [], [])
            if self._stopped.is_set():
                return
            if agent.fileno() in ready:
                raise ClientError("the agent has ended the call")
            if wakeup in ready:
                os.read(wakeup, 4096)
                _send_size(agent)
            elif not _send_keys(agent):
                agent.end()
                agent.answer()  # To hang up sooner might lose what is on its way.
                return


def _send_size(agent: InputCall) -> None:
    if size := window_size():
        agent.resize(*size)


def _send_keys(agent: InputCall) -> bool:
    """Send what was typed. Return False at the end of stdin, of which the task is told too."""
    try:
        keys = os.read(0, 2**16)
    except OSError:  # The terminal has hung up.
        keys = b""
    agent.send(keys)
    return bool(keys)
