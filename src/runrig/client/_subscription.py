"""An event stream that outlives its connections.

The thread that reads events also subscribes, and does so again with a back-off whenever the stream
is lost. Other threads may make calls meanwhile. A call whose outcome is in doubt abandons the
stream, since a new subscription settles what became of it.
"""

import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from runrig._internal.base.backoff import Backoff
from runrig._internal.net.errors import Refused, Unreachable
from runrig.client._transport import ApiTransport
from runrig.wire import recordio
from runrig.wire._schema import WireMessage
from runrig.wire.codec import WireError

MISSED_HEARTBEATS = 5
MAX_BACKOFF_SECONDS = 5.0
_FIRST_BACKOFF_SECONDS = 0.05

OnDisconnect = Callable[[Unreachable], object]
_Event = TypeVar("_Event", bound=WireMessage)
_log = logging.getLogger("runrig.client")


class RecordStream:
    """The records of one answer to SUBSCRIBE."""

    def __init__(self, transport: ApiTransport, call: WireMessage) -> None:
        self._transport = transport
        self.connection = transport.open(call)
        stream_id = self.connection.response.headers.get("mesos-stream-id")
        self.headers = {"Mesos-Stream-Id": stream_id} if stream_id else {}
        self._reader = recordio.Reader()
        self._records: deque[bytes] = deque()
        self._abandoned: Unreachable | None = None

    def read(self) -> bytes:
        """Return the next record. Raises Unreachable once the stream is lost or abandoned."""
        try:
            while not (self._records or self._abandoned):
                if not (data := self.connection.read_some()):
                    raise Unreachable(f"{self.connection.address} ended the subscription")
                self._records.extend(self._reader.feed(data))
        except WireError as error:
            raise Unreachable(f"{self.connection.address} sent no event stream: {error}") from None
        except Unreachable:
            if not self._abandoned:
                raise
        if self._abandoned:
            raise Unreachable(self._abandoned.message, status=self._abandoned.status)
        return self._records.popleft()

    def abandon(self, cause: Unreachable) -> None:
        """From any thread: make the reader give this stream up, with what it has yet to read."""
        self._abandoned = cause
        self.connection.close()
        self._transport.release(self.connection)


class Subscription(Generic[_Event]):
    """Subscribes with what `subscribe_call` returns, as often as it takes."""

    def __init__(
        self,
        transport: ApiTransport,
        event_type: type[_Event],
        subscribe_call: Callable[[], WireMessage],
        *,
        reconnect_timeout: float | None,
        heartbeat_timeout: float | None,
        max_backoff: float = MAX_BACKOFF_SECONDS,
    ) -> None:
        # Held from a call that ends the stream until the client is closed: that end is no loss.
        self.ending = threading.RLock()
        self._opened: RecordStream | None = None
        self._confirmed: RecordStream | None = None  # The same, from its SUBSCRIBED on.
        self._transport = transport
        self._event_type = event_type
        self._subscribe_call = subscribe_call
        self._reconnect_timeout = math.inf if reconnect_timeout is None else reconnect_timeout
        self._heartbeat_timeout = heartbeat_timeout
        self._backoff = Backoff(_FIRST_BACKOFF_SECONDS, max_backoff)
        self._subscribed_at = 0.0

    @property
    def is_up(self) -> bool:
        """Whether it is subscribed. False once either side hangs up, even before that is read."""
        return (stream := self._confirmed) is not None and not stream.connection.has_ended()

    def confirm(self, heartbeat_interval: float | None) -> None:
        """Note that the event just read was SUBSCRIBED, and begin to expect heartbeats."""
        assert self._opened
        silence = MISSED_HEARTBEATS * heartbeat_interval if heartbeat_interval else None
        self._opened.connection.set_timeout(self._heartbeat_timeout or silence)
        self._subscribed_at = time.monotonic()
        self._confirmed = self._opened

    def next_event(self, on_disconnect: OnDisconnect | None) -> _Event | None:
        """Return the next event, or None once the client is closed.

        Raises Unreachable once it has been without a subscription for `reconnect_timeout`.
        """
        deadline: float | None = None
        while not self._transport.aborted.is_set():
            try:
                self._opened = self._opened or RecordStream(self._transport, self._subscribe_call())
                return self._transport.decode(self._event_type, self._opened.read())
            except Unreachable as error:
                with self.ending:
                    was_subscribed = self._forget_stream(error)
                if self._transport.aborted.is_set():
                    break
                if was_subscribed and on_disconnect:
                    on_disconnect(error)
                level = logging.DEBUG if deadline else logging.WARNING
                deadline = deadline or time.monotonic() + self._reconnect_timeout
                if time.monotonic() >= deadline:
                    raise
                _log.log(level, "Not subscribed, and trying again: %s", error)
                self._back_off(deadline)
        return None

    def send(self, call: WireMessage, *, idempotent: bool) -> None:
        """Make a call that only a subscriber may make."""
        if (stream := self._confirmed) is None or stream.connection.closed:
            raise Unreachable("not subscribed")
        try:
            self._transport.call(call, idempotent=idempotent, headers=stream.headers)
        except Unreachable as error:
            # A new subscription settles what became of offers, suppression and updates.
            stream.abandon(error)
            raise
        except Refused as error:
            if stream.connection.has_ended():
                raise Unreachable(f"the subscription has ended: {error}") from None
            raise

    def _forget_stream(self, cause: Unreachable) -> bool:
        """Drop the stream, and return whether it had been subscribed."""
        was_subscribed = self._confirmed is not None
        if self._opened:
            self._opened.abandon(cause)
        self._confirmed = self._opened = None
        self._transport.close_idle()
        # A server that accepts subscriptions only to drop them is not to be asked at full speed.
        if was_subscribed and time.monotonic() - self._subscribed_at > self._backoff.delay:
            self._backoff.reset()
        return was_subscribed

    def _back_off(self, deadline: float) -> None:
        """Wait before the next try. Jitter spreads out the clients of a restarted master."""
        pause = self._backoff.next_delay() * random.uniform(0.5, 1)
        self._transport.aborted.wait(min(pause, deadline - time.monotonic()))
