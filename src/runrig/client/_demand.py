"""A framework's demand, remembered for as long as it can safely be stated again."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from runrig._internal.net.discovery.errors import Unreachable
from runrig.wire import mesos
from runrig.wire.scheduler import Call


class Demand:
    """Stating too much has other people's tasks killed, so whatever is in doubt is forgotten."""

    def __init__(self, send: Callable[[Call], None]) -> None:
        self._send = send
        self._requests: tuple[mesos.Request, ...] | None = None
        # A REQUEST that overtook a launch would have that launch taken off its counts again.
        self._lock = threading.RLock()

    def state(self, requests: tuple[mesos.Request, ...]) -> None:
        with self._lock:
            with contextlib.suppress(Unreachable):
                self._send(Call(type="REQUEST", request=Call.Request(requests)))
            self._requests = requests

    def restate(self) -> None:
        with self._lock:
            if self._requests is not None:
                self.state(self._requests)

    def forget(self) -> None:
        with self._lock:
            self._requests = None

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Only the master knows which counts a launch has lowered."""
        with self._lock:
            requests, self._requests = self._requests, None
            try:
                yield
            except Unreachable as error:
                if not error.outcome_unknown:
                    self._requests = requests
                raise
