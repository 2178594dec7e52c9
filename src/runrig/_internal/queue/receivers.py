"""Giving notifications to the operator's command and URL, without holding up the queue.

`core/execution/notifications.py` decides what is sent and when, and bounds how many at once.
"""

import asyncio
import base64
import functools
import os
import select
import ssl
import subprocess
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from runrig._internal.net.address import Address
from runrig._internal.net.http_client import asynchronous
from runrig._internal.queue import channel
from runrig._internal.queue.core.execution.notifications import MOST_AT_ONCE
from runrig._internal.queue.core.model.messages import Delivered
from runrig._internal.queue.core.model.outbox import Delivery, Receiver

_MOST_STDERR_BYTES = 300
_POLL_MILLISECONDS = 100
# Runs the command in $1. Its own stdout is a pipe that only the queue can write to, and when that
# closes it kills the command's process group. So a hung one ends even with a queue that is killed.
_GUARD = """
(read -r _ <&1; kill -KILL 0) &
/bin/sh -c "$1" > /dev/null
status=$?
kill $! && wait $! 2> /dev/null
exit $status
"""


class Receivers:
    """Makes each delivery in a task of its own, and reports its outcome to `on_outcome`."""

    def __init__(self, flags: channel.Notify, on_outcome: Callable[[Delivered], None]) -> None:
        self._flags, self._on_outcome = flags, on_outcome
        self._sending: set[asyncio.Task[str | None]] = set()
        # The loop's own few threads write the history, so no command may occupy them.
        self._threads = ThreadPoolExecutor(MOST_AT_ONCE, "notify")

    @property
    def names(self) -> tuple[Receiver, ...]:
        """Those that the master has."""
        given: dict[Receiver, str | None] = {"command": self._flags.command, "url": self._flags.url}
        return tuple(name for name, value in given.items() if value)

    def send(self, delivery: Delivery) -> None:
        def report(task: asyncio.Task[str | None]) -> None:
            self._sending.discard(task)
            if not task.cancelled():
                self._on_outcome(Delivered(delivery, task.result()))

        self._sending.add(task := asyncio.create_task(self._failure_of(delivery)))
        task.add_done_callback(report)

    def close(self) -> None:
        for task in self._sending:
            task.cancel()
        self._threads.shutdown(wait=False)

    async def _failure_of(self, delivery: Delivery) -> str | None:
        """Make a delivery, and return why it failed, if it did. That is logged, so has no URL."""
        deliver = self._run if delivery.receiver == "command" else self._post
        try:
            async with asyncio.timeout(self._flags.timeout):
                return await deliver(delivery.event)
        except TimeoutError:
            return f"it took over {self._flags.timeout:g} seconds"
        except (OSError, asynchronous.TransferError) as error:
            return str(error)

    async def _run(self, event: bytes) -> str | None:
        assert self._flags.command
        lifeline, held = os.pipe()
        try:
            # The loop's own subprocesses fork, which would stall a large queue.
            running = self._threads.submit(_run_command, self._flags.command, event, lifeline)
            return await asyncio.shield(asyncio.wrap_future(running))
        finally:
            os.close(held)

    async def _post(self, event: bytes) -> str | None:
        url = urllib.parse.urlsplit(self._flags.url or "")
        assert url.hostname
        is_secure = url.scheme == "https"
        headers = {"Host": url.netloc.rpartition("@")[2], "Content-Type": "application/json"}
        if url.username is not None:
            pair = urllib.parse.unquote_to_bytes(f"{url.username}:{url.password or ''}")
            headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        async with asynchronous.request(
            Address(url.hostname, url.port or (443 if is_secure else 80)),
            _public_tls() if is_secure else None,
            headers | {"User-Agent": "runrig"},
            urllib.parse.urlunsplit(("", "", url.path or "/", url.query, "")),
            event,
            timeout=self._flags.timeout,
        ) as response:
            return None if 200 <= response.status < 300 else f"it answered {response.status}"


def _run_command(command: str, event: bytes, lifeline: int) -> str | None:
    """Run the command under `_GUARD`, and return why it failed, if it did. It closes `lifeline`."""
    try:
        # A file, unlike a pipe, takes the event whether or not the command reads it.
        with open(lifeline, "rb") as stdout, open(os.memfd_create("event"), "rb") as stdin:
            os.pwrite(stdin.fileno(), event, 0)
            process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "sh", command],
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        with process:
            last_words = _end_of_stderr(process) or "no message"
    except OSError as error:
        return str(error)
    return f"it exited with {process.returncode}: {last_words}" if process.returncode else None


def _end_of_stderr(process: subprocess.Popen[bytes]) -> str:
    """Read until the process has exited. What it leaves running may keep the pipe open."""
    assert process.stderr
    tail, has_exited, poller = b"", False, select.poll()
    poller.register(process.stderr, select.POLLIN)
    while not has_exited:
        has_exited = process.poll() is not None
        if poller.poll(0 if has_exited else _POLL_MILLISECONDS):
            if not (piece := os.read(process.stderr.fileno(), 2**16)):
                break
            tail = (tail + piece)[-_MOST_STDERR_BYTES:]
    return " ".join(tail.decode(errors="replace").split())


@functools.cache
def _public_tls() -> ssl.SSLContext:
    """Return a context that trusts this machine's authorities. Loading those is slow."""
    return ssl.create_default_context()
