"""Keeping an agent's link to the leading master open.

The dialer connects, follows one redirect, and serves the link until it closes or the master is
silent for too long. It then dials again, after a back-off that a registration resets. An election
cuts all that short, and it begins anew with the new leader. It answers pings itself.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from runrig._internal.base.alarm import Alarm
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.logs import Logger
from runrig._internal.net.address import Address, redirect_target
from runrig._internal.net.errors import ClientError
from runrig._internal.net.link import messages
from runrig._internal.net.link.connection import LinkToMaster
from runrig._internal.net.link.leader_watcher import LeaderWatcher

FIRST_DELAY_SECONDS = 0.05
LONGEST_DELAY_SECONDS = 1.0
HANDSHAKE_SECONDS = 30.0

_log = Logger(__name__)


class LinkListener(Protocol):
    """What a dialer tells of its link."""

    def link_opened(self) -> None:
        """The link is open, and the listener is to send `Register`."""

    def link_received(self, message: messages.ToAgent) -> None:
        """Take any message but `Ping` and `RegistrationRefused`, which the dialer handles."""

    def link_closed(self) -> None: ...


class Dialer:
    """Keeps one link open for as long as `run` runs.

    Dialers that share the semaphore `registrations` limit how many of them register at a time.
    """

    def __init__(
        self,
        leader: LeaderWatcher,
        listener: LinkListener,
        registrations: asyncio.Semaphore | None = None,
        warn: Callable[[str], None] = _log.warning,
    ) -> None:
        self._leader = leader
        self._listener = listener
        self._registrations = registrations or contextlib.nullcontext()
        self._warn = warn
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(self._check_silence)
        self._outbox: list[messages.ToMaster] = []
        self._open = False

    async def run(self) -> NoReturn:
        with self._leader.followed(self._on_leader_change):
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None) as self._until_election:
                        await self._keep_dialling()

    def send(self, message: messages.ToMaster) -> None:
        """Send a message, or lose it if there is no link.

        All that is sent in one iteration of the event loop leaves in one frame.
        """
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

    def _on_leader_change(self) -> None:
        """Give up the present attempt. A deposed leader may be paused, and keep its link open."""
        if not self._until_election.expired():
            self._until_election.reschedule(0)

    async def _keep_dialling(self) -> NoReturn:
        leader, last_cause = self._leader, None
        backoff = Backoff(FIRST_DELAY_SECONDS, LONGEST_DELAY_SECONDS)
        while True:
            self._was_registered = False
            cause = (
                await self._connect_and_serve(leader.address) if leader.address else leader.problem
            )
            if self._was_registered:
                backoff.reset()
                last_cause = None
            if cause != last_cause:
                where = leader.address or leader.masters
                self._warn(f"No link to the master at {where}: {cause}. Trying again")
            await asyncio.sleep(backoff.next_delay() * random.uniform(0.5, 1))
            last_cause = cause

    async def _connect_and_serve(self, address: Address) -> str:
        """Serve a link to this master, or to the one that it names, and return why it ended."""
        try:
            cause = await self._serve_link(address)
            if self._link.redirect:
                cause = await self._serve_link(redirect_target(self._link.redirect))
        except (OSError, ValueError, ClientError) as error:
            return str(error) or "it did not answer"
        return cause

    async def _serve_link(self, address: Address) -> str:
        self._answered: asyncio.Future[None] = self._loop.create_future()
        self._closed: asyncio.Future[str] = self._loop.create_future()
        login = self._leader.masters.login_at(address)
        headers = {"Host": str(address), **login.headers}
        self._link = link = LinkToMaster(headers, self._on_open, self._on_messages, self._on_close)
        try:
            async with self._registrations:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    await self._loop.create_connection(lambda: link, *address, ssl=login.tls)
                link.greet()
                self._set_silence_limit(HANDSHAKE_SECONDS)
                await self._answered
            return await self._closed
        finally:
            self.hang_up()
            self._alarm.cancel()
            link.abandon()

    def _flush(self) -> None:
        batch, self._outbox = self._outbox, []
        if batch:
            self._link.send(batch)

    def _on_open(self) -> None:
        if self._leader.is_deposed(self._link.epoch):
            self._link.abort("it has been deposed: a later leader is known")
            return
        self._open = True
        self._listener.link_opened()

    def _on_messages(self, batch: list[messages.ToAgent]) -> None:
        self._heard_at = time.monotonic()
        for message in batch:
            if not self._open:
                return
            if type(message) is messages.Ping:
                self.send(messages.Pong(self._heard_at))
            elif type(message) is messages.RegistrationRefused:
                self._link.abort(f"it refused this agent: {message.reason}")
                return
            else:
                if type(message) is messages.Registered:
                    self._set_silence_limit(message.silence_seconds)
                    self._was_registered = True
                    self._note_answered()
                self._listener.link_received(message)

    def _on_close(self, cause: str) -> None:
        self._alarm.cancel()
        self._link_ended()
        self._note_answered()
        if not self._closed.done():
            self._closed.set_result(cause)

    def _link_ended(self) -> None:
        if self._open:
            self._open = False
            self._outbox.clear()
            self._listener.link_closed()

    def _note_answered(self) -> None:
        if not self._answered.done():
            self._answered.set_result(None)

    def _set_silence_limit(self, seconds: float) -> None:
        if not self._closed.done():
            self._heard_at, self._silence_seconds = time.monotonic(), seconds
            self._alarm.ring_by(self._heard_at + seconds)

    def _check_silence(self) -> None:
        deadline = self._heard_at + self._silence_seconds
        if time.monotonic() < deadline:
            self._alarm.ring_by(deadline)
        else:
            self._link.abort(f"it was silent for {self._silence_seconds:g} seconds")
