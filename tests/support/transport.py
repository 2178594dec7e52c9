"""HTTP requests and RecordIO streams, made without any of Runrig's own code."""

import base64
import contextlib
import functools
import http.client
import json
import socket
import threading
from dataclasses import dataclass

from tests.support.waiting import DEADLINE, QUIET

HOST = "127.0.0.1"
JSON = "application/json"
PROTOBUF = "application/x-protobuf"
SCHEDULER = "/api/v1/scheduler"
OPERATOR = "/api/v1"


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def basic(auth):
    return "Basic " + base64.b64encode(":".join(auth).encode()).decode()


def send(port, method, path, body, headers, tls=None):
    """Send one request. A header given as None is left out."""
    defaults = {"Accept": JSON}
    if body is not None:
        defaults["Content-Type"] = JSON
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {k: v for k, v in (defaults | (headers or {})).items() if v is not None}
    kind = (
        functools.partial(http.client.HTTPSConnection, context=tls)
        if tls
        else http.client.HTTPConnection
    )
    connection = kind(HOST, port, timeout=DEADLINE)
    try:
        connection.request(method, path, body, headers)
    except OSError:
        connection.close()
        raise
    return connection


class Stream:
    """A RecordIO response read in a thread. `events` holds all that has arrived."""

    def __init__(self, port, path, body, headers=None, decode=json.loads, tls=None):
        self._connection = send(port, "POST", path, body, headers, tls)
        self._socket = self._connection.sock
        self._response = self._connection.getresponse()
        self.status, self.headers = self._response.status, self._response.headers
        self.events, self._unread = [], []
        self.changed = threading.Condition()
        self.ended = self.status != 200
        self._decode, self._thread = decode, None

    def start(self, on_event=None):
        if not self.ended:
            self._socket.settimeout(None)
            self._thread = threading.Thread(target=self._read, args=[on_event], daemon=True)
            self._thread.start()
        return self

    def _read(self, on_event):
        try:
            while size := self._response.readline():
                event = self._decode(self._response.read(int(size)))
                if on_event:
                    on_event(event)
                with self.changed:
                    self.events.append(event)
                    self._unread.append(event)
                    self.changed.notify_all()
        except (OSError, http.client.HTTPException):
            pass  # the connection was cut, which `ended` reports
        finally:
            with self.changed:
                self.ended = True
                self.changed.notify_all()

    def until(self, probe, timeout=DEADLINE):
        """Re-run `probe` after each event until it is truthy; falsy on timeout or stream end."""
        with self.changed:
            self.changed.wait_for(lambda: self.ended or probe(), timeout)
            return probe()

    def _take(self, kind, where, timeout):
        def matches():
            return [e for e in self._unread if e["type"] == kind and where(e.get(kind.lower()))]

        with self.changed:
            for event in self.until(matches, timeout):
                self._unread.remove(event)
                return event
        return None

    def wait(self, kind, where=lambda body: True, timeout=DEADLINE):
        """Consume the oldest unread event of a type whose body passes `where`; return the body."""
        event = self._take(kind, where, timeout)
        assert event, f"no such {kind} event; latest events: {self.events[-8:]}"
        return event.get(kind.lower(), {})

    def expect_none(self, kind, where=lambda body: True, seconds=QUIET):
        event = self._take(kind, where, seconds)
        assert not event, f"unexpected event: {event}"

    def wait_closed(self):
        assert self.until(lambda: self.ended), "the server kept the stream open"

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._thread:
            self._thread.join(DEADLINE)
        self._response.close()
        self._connection.close()
