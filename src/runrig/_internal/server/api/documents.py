"""Answers that may be large, encoded a slice at a time.

A document is dicts and lists, with `Rows` for what grows with the cluster. It is built in one go
from values that never change, so it stays a consistent picture however slowly it is read.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from runrig._internal.base.errors import Refusal
from runrig._internal.net.http_server.messages import HttpRequest, HttpResponse, Reply, Sliced
from runrig.wire import _json
from runrig.wire._fields import fields_of
from runrig.wire._schema import WireMessage
from runrig.wire.codec import JSON, MediaType

Document = dict[str, Any]
_Item = TypeVar("_Item")

_ROWS_PER_SLICE = 250
_BYTES_PER_SLICE = 128 * 2**10


@dataclass(frozen=True, slots=True)
class Rows:
    """A list whose members are `render(item)`. With `nested`, they may hold `Rows` of their own."""

    items: Sequence[Any]
    render: Callable[[Any], Any] | None = None
    nested: bool = False
    render_json: Callable[[Any], Any] | None = None  # If JSON differs from protobuf.

    def slices(self, *, json: bool) -> Iterator[Sequence[Any]]:
        size = 1 if self.nested else _ROWS_PER_SLICE
        render = (self.render_json if json else None) or self.render
        for start in range(0, len(self.items), size):
            items = self.items[start : start + size]
            yield list(map(render, items)) if render else items


async def in_batches(items: Iterable[_Item], size: int = 5000) -> AsyncIterator[list[_Item]]:
    """Yield the items in lists of `size`, and let the event loop run between them."""
    iterator = iter(items)
    while part := list(itertools.islice(iterator, size)):
        yield part
        await asyncio.sleep(0)


def v0_reply(request: HttpRequest, document: Document | Rows) -> Reply:
    """Return a document as the JSON answer of a v0 endpoint."""
    if b"jsonp" in request.target and "jsonp" in request.query:
        raise Refusal("jsonp is not supported, because it lets any web page read the answer")
    return _reply(_gathered(_json_pieces(document)), JSON)


def v1_reply(message: type[WireMessage], document: Document, media_type: MediaType) -> Reply:
    """Return a document, which has the fields of `message`, as the answer to a v1 call."""
    return _reply(v1_slices(message, document, media_type), media_type)


def v1_slices(
    message: type[WireMessage], document: Document, media_type: MediaType
) -> Iterator[bytes]:
    """Yield such a document's encoding in slices, some of which may be empty."""
    if media_type == JSON:
        yield from _gathered(_json_pieces(document))
    else:
        yield from _gathered(iter((yield from _protobuf_pieces(message, document))))


def _reply(slices: Iterator[bytes], media_type: MediaType) -> Reply:
    """Return a small answer in one piece, with its length, and a large one sliced."""
    body = b""
    for _ in range(8):
        if (data := next(slices, None)) is None:
            return HttpResponse(200, body, media_type)
        if len(body := body + data) >= _BYTES_PER_SLICE:
            break

    def resumed() -> Iterator[bytes]:
        yield body
        yield from slices

    return Sliced(resumed(), media_type)


def _gathered(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Join small pieces into slices of a useful size."""
    waiting, size = [], 0
    for piece in pieces:
        waiting.append(piece)
        if (size := size + len(piece)) >= _BYTES_PER_SLICE:
            yield b"".join(waiting)
            waiting, size = [], 0
    yield b"".join(waiting)


def _holds_rows(value: Any) -> bool:
    return isinstance(value, Rows) or (
        isinstance(value, dict) and any(map(_holds_rows, value.values()))
    )


def _json_pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, Rows):
        yield b"["
        for number, rows in enumerate(value.slices(json=True)):
            yield b"," if number else b""
            yield from _json_pieces(rows[0]) if value.nested else [_json.encode(rows)[1:-1]]
        yield b"]"
    elif _holds_rows(value):
        small = {key: item for key, item in value.items() if not _holds_rows(item)}
        yield _json.encode(small)[:-1]
        for number, key in enumerate([key for key in value if key not in small]):
            yield b"%b%b:" % (b"," if small or number else b"", _json.encode(key))
            yield from _json_pieces(value[key])
        yield b"}"
    else:
        yield _json.encode(value)


def _protobuf_pieces(
    message: type[WireMessage], document: Document
) -> Generator[bytes, None, list[bytes]]:
    """Return a document's protobuf encoding in pieces, and meanwhile yield empty slices.

    A nested message starts with its length, so nothing can be sent before all is encoded. The empty
    slices let others be served.
    """
    from runrig.wire import _protobuf

    small = {key: item for key, item in document.items() if not _holds_rows(item)}
    pieces = [_protobuf.encode(message, small)]
    for key, value in document.items():
        if isinstance(value, Rows):
            for rows in value.slices(json=False):
                pieces.append(_protobuf.encode(message, {key: rows}))
                yield b""
        elif key not in small:
            field = fields_of(message)[key]
            assert isinstance(field.type, type)
            inner = yield from _protobuf_pieces(field.type, value)
            pieces += [_varint(field.number << 3 | 2) + _varint(sum(map(len, inner))), *inner]
    return pieces


def _varint(number: int) -> bytes:
    low, high = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _varint(high) if high else bytes([low])
