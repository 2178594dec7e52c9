"""Reading a v1 call, and framing the events of a subscription."""

import functools
from typing import TypeVar

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.messages import HttpRequest
from runrig._internal.net.http_server.streams import chunk
from runrig.wire import codec, recordio
from runrig.wire._schema import WireMessage
from runrig.wire.codec import JSON, PROTOBUF, MediaType

_Call = TypeVar("_Call", bound=WireMessage)
_MEDIA_TYPES = {JSON.encode(): JSON, PROTOBUF.encode(): PROTOBUF}


def read_call(request: HttpRequest, message: type[_Call]) -> _Call:
    """Decode a request's body, as its Content-Type says. Raises Refusal."""
    if (content_type := request.headers.get(b"content-type")) is None:
        raise Refusal(f"Content-Type is missing; give {JSON} or {PROTOBUF}")
    media_type = _MEDIA_TYPES.get(content_type) or _MEDIA_TYPES.get(_bare(content_type))
    if media_type is None:
        raise Refusal(f"Content-Type must be {JSON} or {PROTOBUF}", ErrorCode.WRONG_CONTENT_TYPE)
    try:
        return codec.decode(message, request.body, media_type)
    except codec.WireError as error:
        raise Refusal(f"The call is malformed: {error}") from None


def answer_type(request: HttpRequest) -> MediaType:
    """Return the media type that the request's Accept allows, JSON first. Raises Refusal."""
    return _negotiate(request.headers.get(b"accept") or b"*/*")


@functools.lru_cache(64)
def _negotiate(accept: bytes) -> MediaType:
    wanted = {_bare(entry): _is_wanted(entry) for entry in accept.split(b",")}
    for media_type in (JSON, PROTOBUF):
        patterns = (media_type.encode(), b"application/*", b"*/*")
        if next((wanted[pattern] for pattern in patterns if pattern in wanted), False):
            return media_type
    raise Refusal(f"Accept must allow {JSON} or {PROTOBUF}", ErrorCode.NOT_ACCEPTABLE)


def _bare(media_type: bytes) -> bytes:
    return media_type.partition(b";")[0].strip().lower()


def _is_wanted(entry: bytes) -> bool:
    """Return whether an entry of Accept has a quality above zero."""
    _, given, quality = entry.partition(b"q=")
    return not given or bool(quality.strip(b"0. "))


def event_chunk(event: WireMessage, media_type: MediaType) -> bytes:
    """Encode an event as one RecordIO record in exactly one chunk, as some clients need."""
    return chunk(recordio.frame(codec.encode(event, media_type)))
