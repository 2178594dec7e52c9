"""What the sessions of the v1 scheduler and operator APIs share."""

import asyncio

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.effects import HEARTBEAT_SECONDS
from runrig._internal.net.http_server.streams import Stream
from runrig.wire.codec import MediaType


class EventStream:
    """A streamed HTTP response of events, with heartbeats."""

    def __init__(self, stream: Stream, media_type: MediaType) -> None:
        self.stream = stream
        self.media_type = media_type
        self._next_heartbeat: asyncio.TimerHandle | None = None

    def close(self, _: Refusal | None) -> None:
        self.stream.end()

    def start_heartbeats(self, heartbeat: bytes) -> None:
        """Send the encoded event at each interval from now."""

        def beat() -> None:
            self.stream.send(heartbeat)
            self.start_heartbeats(heartbeat)

        self._next_heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, beat)

    def stop_heartbeats(self) -> None:
        if self._next_heartbeat:
            self._next_heartbeat.cancel()
