"""Asking a list of masters who leads."""

import http.client
import random
import socket
from collections import deque
from collections.abc import Callable, Sequence

from runrig._internal.net.discovery.address import MASTER_PORT, Address, parse_address
from runrig._internal.net.discovery.errors import Unreachable

# A paused master accepts connections and says nothing, so each first gets only a moment.
_PATIENCE_SECONDS = (0.5, 5.0)

_Connect = Callable[[Address, float], tuple[socket.socket, dict[str, str]]]


class ListFinder:
    """One master is asked for as long as it knows, on a connection that is kept."""

    def __init__(self, masters: Sequence[Address], connect: _Connect) -> None:
        self._masters = deque(masters)
        self._masters.rotate(random.randrange(len(masters)))  # Spreads the agents' questions.
        self._connect = connect
        self._kept: http.client.HTTPConnection | None = None

    def leader(self) -> Address:
        causes: dict[Address, Exception] = {}
        for seconds in _PATIENCE_SECONDS:
            for _ in range(len(self._masters)):
                try:
                    return self._ask(self._masters[0], seconds)
                except (OSError, http.client.HTTPException, ValueError, Unreachable) as error:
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
        self._kept = connection = self._kept or http.client.HTTPConnection(*master)
        if not connection.sock:
            connection.sock, self._headers = self._connect(master, seconds)
        connection.request("GET", "/redirect", headers=self._headers)
        response = connection.getresponse()
        text = response.read(200).decode(errors="replace").strip()
        if response.status != 307:
            raise Unreachable(text or response.reason, status=response.status)
        return parse_address(response.getheader("Location", ""), MASTER_PORT)
