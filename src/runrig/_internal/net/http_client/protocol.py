"""HTTP/1.1 as a client sees it, without I/O: a request's bytes, and a parser of one response."""

from collections.abc import Mapping

import httptools

_MAX_HEAD_BYTES = 256 * 2**10  # Interim responses included.
_SWITCHING_PROTOCOLS = 101


class NotHttp(Exception):
    """What was received cannot be parsed as a response."""


def encode_request(
    method: str, target: str, headers: Mapping[str, str], body: bytes | None = None
) -> bytes:
    """Return a whole request, so that it can leave in one write. A body gets its length.

    Bytes that were decoded with `surrogateescape` come out as they were, for a proxy's sake.
    """
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    if body is not None:
        lines += f"Content-Length: {len(body)}\r\n"
    head = f"{method} {target} HTTP/1.1\r\n{lines}\r\n"
    return head.encode(errors="surrogateescape") + (body or b"")


def quoted(text: str) -> str:
    """Percent-encode a part of a path or a value in a query. `urllib.parse` is slow to import."""
    return "".join(
        chr(byte) if bytes([byte]).isalnum() or byte in b"-._" else f"%{byte:02X}"
        for byte in text.encode(errors="surrogateescape")
    )


class ResponseParser:
    """One response, as far as it has been fed. Interim responses, such as 103, are passed over.

    `lenient` is for a task's own server, which may be a line of shell: lines may end in a bare LF,
    and once there is a final status, whatever follows or fails to follow ends the head.
    """

    def __init__(self, *, lenient: bool = False) -> None:
        self.status, self.reason = 0, ""
        self.headers: dict[str, str] = {}  # Names are in lower case.
        self.has_head = self.is_complete = False
        self.keep_alive = False  # Whether it is complete, and another request may follow.
        self.after_upgrade = b""  # What has come in the new protocol, after a 101.
        self._pieces: list[bytes] = []
        self._head_bytes = 0
        self._lenient = lenient
        self._parser = httptools.HttpResponseParser(self)
        if lenient:
            self._parser.set_dangerous_leniencies(
                lenient_headers=True, lenient_version=True, lenient_optional_cr_before_lf=True
            )

    @property
    def has_status_line(self) -> bool:
        """Whether the peer began like an HTTP server, even if the rest could not be parsed."""
        return self._parser.get_status_code() >= 100

    @property
    def ends_at_close(self) -> bool:
        """Whether the body has neither a length nor chunks, so a cut looks like its end."""
        return self.has_head and not self.headers.keys() & {"content-length", "transfer-encoding"}

    def feed(self, data: bytes) -> None:
        """Parse more of the response. Raises NotHttp."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.after_upgrade = data[upgrade.args[0] :]
        except httptools.HttpParserError:
            self.keep_alive = False
            if not (self.is_complete or self.accept_partial_head()):
                raise NotHttp from None
        if not self.has_head:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES and not self.accept_partial_head():
                raise NotHttp

    def accept_partial_head(self) -> bool:
        """If lenient, let a final status stand for the whole head. Return whether it does."""
        if self._lenient and (status := self._parser.get_status_code()) >= 200:
            self.status, self.has_head = status, True
            return True
        return False

    def take_pieces(self) -> list[bytes]:
        """Remove and return the body that has been parsed so far. No piece spans two chunks."""
        pieces, self._pieces = self._pieces, []
        return pieces

    # Called by llhttp

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise NotHttp  # Stops the parser at what nobody asked for.

    def on_status(self, piece: bytes) -> None:
        self.reason += piece.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.has_head:  # Not a trailer.
            self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 or status == _SWITCHING_PROTOCOLS:
            self.status, self.has_head = status, True
        else:
            self.reason, self.headers = "", {}

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self.has_head:
            self.is_complete, self.keep_alive = True, self._parser.should_keep_alive()
