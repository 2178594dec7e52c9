"""`run --stdin`: passing our stdin on to a task, whole or else not at all."""

import binascii
import contextlib
import json
import os
import select
import threading

from runrig._internal.jobs.client import tunnel
from runrig._internal.jobs.client.queue import LONG_POLL_SECONDS, Document, QueueClient
from runrig._internal.jobs.client.transport import JSON, Transport
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.net.errors import ClientError, Unreachable

_SLICE_BYTES = 256 * 2**10
_TASK_IS_GONE = 404
_SECONDS_FOR_THE_END_TO_SHOW = 3.0


RECORDIO = "application/recordio"

_HEADERS = {"Content-Type": RECORDIO, "Message-Content-Type": JSON, "Transfer-Encoding": "chunked"}


class InputCall:
    """The agent's call ATTACH_CONTAINER_INPUT, through the master's tunnel.

    Any method may raise ClientError. Its descriptor is readable once the agent has ended the call.
    """

    def __init__(self, transport: Transport, attempt: Document) -> None:
        self._container_id = attempt["container_id"]
        self._agent = tunnel.to_agent(transport, attempt)

    def fileno(self) -> int:
        return self._agent.fileno()

    def begin(self) -> None:
        self._agent.send("POST", "/api/v1", _HEADERS, None)
        self._send_record("CONTAINER_ID", {"value": self._container_id})

    def send(self, data: bytes) -> None:
        """Send input. Empty data tells the task that its input has ended."""
        encoded = {"type": "STDIN", "data": binascii.b2a_base64(data, newline=False).decode()}
        self._send_record("PROCESS_IO", {"type": "DATA", "data": encoded})

    def resize(self, rows: int, columns: int) -> None:
        info = {"window_size": {"rows": rows, "columns": columns}}
        control = {"type": "TTY_INFO", "tty_info": info}
        self._send_record("PROCESS_IO", {"type": "CONTROL", "control": control})

    def end(self) -> None:
        """End the request's body."""
        self._agent.write(b"0\r\n\r\n")

    def answer(self) -> tuple[int, str]:
        """Return the status and text, which come once all is passed on or the task has ended."""
        status = self._agent.read_head().status
        return status, "" if status < 300 else self._agent.read_message()

    def close(self) -> None:
        self._agent.close()

    def _send_record(self, kind: str, body: Document) -> None:
        given = {"type": kind, kind.lower(): body}
        call = json.dumps({"type": "ATTACH_CONTAINER_INPUT", "attach_container_input": given})
        record = b"%d\n%b" % (len(call), call.encode())
        self._agent.write(b"%x\r\n%b\r\n" % (len(record), record))


class StdinForwarder(threading.Thread):
    """A thread that passes our stdin on to a job's one task.

    If some input cannot be delivered, it sets `problem` and cancels the job. A broken call is not
    taken up again, since nobody can tell how much of it arrived. The task is told of an end only
    when stdin has really ended, so it cannot take a part for the whole.
    """

    def __init__(self, queue: QueueClient, job_id: str) -> None:
        super().__init__(daemon=True)  # A task may end while stdin stays open.
        self.problem: str | None = None
        self._queue, self._job_id = queue, job_id

    def run(self) -> None:
        with contextlib.suppress(ClientError):  # Whoever follows the job meets the same outage.
            if attempt := self._running_attempt():
                self.problem = self._feed(attempt)
            if self.problem:
                self._queue.poll("/wait", None, 0, job=self._job_id)  # Outlasts an outage.
                self._queue.cancel([self._job_id])

    def _running_attempt(self) -> Document | None:
        """Wait for the task to run, and return its attempt, or None if the job ends first."""
        cursor = 0
        while True:
            changes = self._queue.changes(self._job_id, cursor, LONG_POLL_SECONDS)
            if changes["job"]["state"] not in UNFINISHED:
                return None
            cursor = changes["cursor"]
            attempts: list[Document] = [a for task in changes["tasks"] for a in task["attempts"]]
            if attempts and attempts[-1]["started_at"] and not attempts[-1]["ended_at"]:
                return attempts[-1]

    def _feed(self, attempt: Document) -> str | None:
        """Pass stdin on, and return any problem. A task that ends before reading all is none."""
        try:
            with contextlib.closing(InputCall(self._queue.transport, attempt)) as call:
                with contextlib.suppress(Unreachable):  # An agent that hangs up may have answered.
                    _copy_stdin(call)
                status, text = call.answer()
        except ClientError as error:
            return None if self._ends_anyway() else str(error)
        except OSError as error:
            return f"cannot read stdin ({error.strerror})"
        if status < 300 or (status == _TASK_IS_GONE and self._ends_anyway()):
            return None
        return text or f"its agent answered {status}"

    def _ends_anyway(self) -> bool:
        """Return whether the job ends within a moment, which would explain a broken call."""
        waited = self._queue.poll("/wait", None, _SECONDS_FOR_THE_END_TO_SHOW, job=self._job_id)
        return waited["state"] not in UNFINISHED


def _copy_stdin(call: InputCall) -> None:
    """Send stdin until it ends, or the agent ends the call."""
    call.begin()
    while call.fileno() not in select.select([0, call.fileno()], [], [])[0]:
        try:
            data = os.read(0, _SLICE_BYTES)
        except BlockingIOError:  # Another reader of the same pipe was quicker.
            continue
        call.send(data)
        if not data:
            call.end()
            return
