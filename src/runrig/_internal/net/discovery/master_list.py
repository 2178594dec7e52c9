"""Asking a list of masters who leads."""

import random
from collections import deque
from collections.abc import Callable, Sequence

from runrig._internal.net.address import Address, redirect_target
from runrig._internal.net.errors import Unreachable
from runrig._internal.net.http_client.blocking import HttpConnection

# A paused master accepts connections and says nothing, so each first gets only a moment.
_TIMEOUT_SECONDS = (0.5, 5.0)

_Connect = Callable[[Address, float], HttpConnection]


class ListFinder:
    """Finds the leader by asking the listed masters for /redirect.

    The same master is asked for as long as it knows, on a connection that is kept.
    """

    def __init__(self, masters: Sequence[Address], connect: _Connect) -> None:
        self._masters = deque(masters)
        self._masters.rotate(random.randrange(len(masters)))  # Spreads the agents' questions.
        self._connect = connect
        self._kept: HttpConnection | None = None

    def leader(self) -> Address:
        """Return the leader that the first master to know names. Raises Unreachable."""
        causes: dict[Address, Exception] = {}
        for seconds in _TIMEOUT_SECONDS:
            for _ in range(len(self._masters)):
                try:
                    return self._ask(self._masters[0], seconds)
                except (OSError, ValueError, Unreachable) as error:
                    causes[self._masters[0]] = error
                self.close()
                self._masters.rotate(-1)
            electing = any(getattr(cause, "status", None) == 503 for cause in causes.values())
            if electing:
                break
        listing = "; ".join(
            f"{master}: {getattr(cause, 'strerror', None) or cause}"
            for master, cause in sorted(causes.items())
        )
        raise Unreachable(f"found no leader ({listing})", status=503 if electing else None)

    def close(self) -> None:
        if self._kept:
            self._kept.close()
            self._kept = None

    def _ask(self, master: Address, seconds: float) -> Address:
        if self._kept is None or self._kept.has_ended():
            self.close()
            self._kept = self._connect(master, seconds)
        self._kept.send("GET", "/redirect", {}, seconds)
        response, text = self._kept.read_head(), self._kept.read_message()[:200]
        if not response.keep_alive:
            self.close()
        if response.status != 307:
            raise Unreachable(text or response.reason, status=response.status)
        return redirect_target(response.headers.get("location", ""))
