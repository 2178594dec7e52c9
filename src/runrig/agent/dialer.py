"""Keeping one link to the master."""

import asyncio
import contextlib
import logging
import random
import re
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from runrig.agent.alarm import Alarm
from runrig.link import messages
from runrig.link.connection import LinkToMaster

DEFAULT_PORT = 5050
FIRST_DELAY_SECONDS = 0.05
LONGEST_DELAY_SECONDS = 2.0
HANDSHAKE_SECONDS = 30.0

_log = logging.getLogger(__name__)


def parse_master(text: str) -> tuple[str, int]:
    """The host and port in `--master`."""
    if text.startswith("zk://"):
        raise ValueError("ZooKeeper is not supported; write HOST:PORT")
    match = re.fullmatch(r"(?:master@|http://)?([A-Za-z0-9_.-]+)(?::([0-9]{1,5}))?/?", text)
    if not match or not 0 < int(match[2] or DEFAULT_PORT) < 2**16:
        raise ValueError(f"write HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT}")
    return match[1], int(match[2] or DEFAULT_PORT)


class Listener(Protocol):
    def link_opened(self) -> None:
        """`Register` is to be sent."""

    def link_received(self, message: messages.ToAgent) -> None:
        """Anything but `Ping` and `Refused`, which the dialer deals with."""

    def link_closed(self) -> None: ...


class Dialer:
    """What is sent in one turn of the event loop leaves in one frame, or is lost if there is no
    link. Dialers that share `turns` limit how many of them are registering at a time.
    """

    def __init__(
        self,
        host: str,
        port: int,
        listener: Listener,
        turns: asyncio.Semaphore | None = None,
        warn: Callable[[str], None] = _log.warning,
    ) -> None:
        self._host, self._port = host, port
        self._address = f"{host}:{port}"
        self._listener = listener
        self._turns = turns or contextlib.nullcontext()
        self._warn = warn
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(self._check_silence)
        self._outbox: list[messages.ToMaster] = []
        self._open = False

    async def run(self) -> NoReturn:
        delay, last_cause = FIRST_DELAY_SECONDS, None
        while True:
            try:
                async with self._turns:
                    registered = await self._register()
                if registered:
                    delay, last_cause = FIRST_DELAY_SECONDS, None
                cause = await asyncio.shield(self._closed)
            except (OSError, UnicodeError) as error:
                cause = str(error) or "it did not answer"
            finally:
                self.hang_up()
            if cause != last_cause:
                self._warn(f"No link to the master at {self._address}: {cause}. Trying again")
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay, last_cause = min(2 * delay, LONGEST_DELAY_SECONDS), cause

    def send(self, message: messages.ToMaster) -> None:
        if self._open:
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox.append(message)

    def hang_up(self) -> None:
        """Close the link after what was sent. While `run` runs, it dials again."""
        if self._open:
            self._flush()
            self._link.close()
            self._link_ended()

    async def _register(self) -> bool:
        self._answered: asyncio.Future[bool] = self._loop.create_future()
        self._closed: asyncio.Future[str] = self._loop.create_future()
        self._link = LinkToMaster(self._address, self._on_open, self._on_messages, self._on_close)
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            await self._loop.create_connection(lambda: self._link, self._host, self._port)
        self._expect_word_every(HANDSHAKE_SECONDS)
        try:
            return await self._answered
        except asyncio.CancelledError:
            self._link.close()
            raise

    def _flush(self) -> None:
        batch, self._outbox = self._outbox, []
        if batch:
            self._link.send(batch)

    def _on_open(self) -> None:
        self._open = True
        self._listener.link_opened()

    def _on_messages(self, batch: list[messages.ToAgent]) -> None:
        self._heard_at = time.monotonic()
        for message in batch:
            if not self._open:
                return
            if type(message) is messages.Ping:
                self.send(messages.Pong())
            elif type(message) is messages.Refused:
                self._link.abort(f"it refused this agent: {message.reason}")
                return
            else:
                if type(message) is messages.Registered:
                    self._expect_word_every(message.silence_seconds)
                    self._answer(True)
                self._listener.link_received(message)

    def _on_close(self, cause: str) -> None:
        self._alarm.cancel()
        self._link_ended()
        self._answer(False)
        if not self._closed.done():
            self._closed.set_result(cause)

    def _link_ended(self) -> None:
        if self._open:
            self._open = False
            self._outbox.clear()
            self._listener.link_closed()

    def _answer(self, registered: bool) -> None:
        if not self._answered.done():
            self._answered.set_result(registered)

    def _expect_word_every(self, seconds: float) -> None:
        if not self._closed.done():
            self._heard_at, self._silence_seconds = time.monotonic(), seconds
            self._alarm.ring_by(self._heard_at + seconds)

    def _check_silence(self) -> None:
        deadline = self._heard_at + self._silence_seconds
        if time.monotonic() < deadline:
            self._alarm.ring_by(deadline)
        else:
            self._link.abort(f"it was silent for {self._silence_seconds:g} seconds")
