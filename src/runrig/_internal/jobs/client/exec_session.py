"""Running a command inside a job's task."""

import contextlib
import json
import signal
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from runrig._internal.jobs import exec_protocol
from runrig._internal.jobs.client import tunnel
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.jobs.exec_protocol import STDERR, STDIN, STDOUT
from runrig._internal.net.duplex.protocol import MAX_MESSAGE_BYTES
from runrig._internal.net.errors import Refused, Unreachable

Window = tuple[int, int]  # A terminal's rows and columns.
Sink = Callable[[bytes], object]


class Exit(NamedTuple):
    """How a command ended."""

    code: int  # As a shell's.
    cause: str | None  # Why it could not run, or was killed.


class ExecSession:
    """A command in a task, which is killed when this is closed.

    `environment` is added to the task's. With a `window` the command has a terminal, all of whose
    output is its stdout. Raises ValueError for a bad command, or a ClientError.
    """

    def __init__(
        self,
        transport: Transport,
        task: tunnel.RunningTask,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        window: Window | None = None,
    ) -> None:
        start = _start_message(arguments, environment, window)
        self._task = task
        self._failure: Exception | None = None
        self._agent = tunnel.connect(
            transport, task, exec_protocol.PATH, exec_protocol.PROTOCOL, len(exec_protocol.STREAMS)
        )
        self._agent.send_message(start)

    def communicate(
        self, source: Iterable[bytes], stdout: Sink, stderr: Sink, deadline: float | None = None
    ) -> Exit:
        """Pass the command its input and hand on its output, each in a thread, until it has ended.

        If a sink raises BrokenPipeError, the command meets a broken pipe. Any other exception of
        a sink or of `source` kills the command, and is raised here, as is a ClientError, and
        TimeoutError at the `deadline`, a monotonic time.
        """
        self._in_thread(lambda: self._feed(source))  # It is not awaited: it may never end.
        outputs = [
            self._in_thread(lambda: self._drain(STDOUT, stdout)),
            self._in_thread(lambda: self._drain(STDERR, stderr)),
        ]
        end, loss = None, None
        try:
            end = json.loads(self._agent.receive_message(deadline))
        except ConnectionError as error:
            loss = error
        except TimeoutError:
            self._fail(TimeoutError("the command did not end within the timeout, and is killed"))
        for thread in outputs:
            thread.join()
        if self._failure:
            raise self._failure
        if end is None:
            where = f"{self._task.name} on {self._task.attempt['host']}"
            message = f"lost the connection to {where} ({loss}), which ends the command"
            raise Unreachable(message, outcome_unknown=True)
        if end["exit_code"] is None:
            raise Refused(end["cause"])
        return Exit(end["exit_code"], end["cause"])

    def send_signal(self, number: int) -> None:
        """Signal the command's process group, with one of `exec_protocol.SIGNALS`."""
        self._agent.send_message(json.dumps({"signal": signal.Signals(number).name}).encode())

    def resize(self, window: Window) -> None:
        self._agent.send_message(json.dumps({"window": window}).encode())

    def close(self) -> None:
        self._agent.close()

    def _fail(self, error: Exception) -> None:
        """Kill the command, and have `communicate` raise this."""
        self._failure = self._failure or error
        self.close()

    def _in_thread(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._fail(error)

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread

    def _feed(self, source: Iterable[bytes]) -> None:
        for data in source:
            try:
                self._agent.write(STDIN, data)
            except ConnectionError:  # The command wants no more, or `communicate` will say.
                return
        self._agent.write_eof(STDIN)

    def _drain(self, number: int, sink: Sink) -> None:
        while data := self._read(number):
            try:
                sink(data)
            except BrokenPipeError:
                self._agent.close_stream(number)
                return

    def _read(self, number: int) -> bytes:
        with contextlib.suppress(ConnectionError):
            return self._agent.read(number)
        return b""


def _start_message(
    arguments: Sequence[str], environment: Mapping[str, str], window: Window | None
) -> bytes:
    """Return the first message to the agent. Raises ValueError."""
    if not (arguments and arguments[0]):
        raise ValueError("the command is empty")
    if any("\0" in text for text in (*arguments, *environment, *environment.values())):
        raise ValueError("the command or a variable has a null character")
    if bad := [name for name in environment if not name or "=" in name]:
        raise ValueError(f"{bad[0]!r} cannot be the name of a variable")
    start = {"arguments": list(arguments), "environment": dict(environment), "window": window}
    try:
        message = json.dumps(start, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("the command or a variable is not UTF-8 text") from None
    if len(message) > MAX_MESSAGE_BYTES:
        limit = f"{MAX_MESSAGE_BYTES >> 20} MiB"
        raise ValueError(f"the command and its variables are over the limit of {limit}")
    return message
