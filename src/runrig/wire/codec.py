"""Messages to bytes and back, in either of the v1 APIs' media types."""

from typing import Literal, TypeVar

import msgspec

from runrig.wire import _json
from runrig.wire._schema import WireMessage

MediaType = Literal["application/json", "application/x-protobuf"]
JSON: MediaType = "application/json"
PROTOBUF: MediaType = "application/x-protobuf"

_Message = TypeVar("_Message", bound=WireMessage)


class WireError(ValueError):
    """Bytes that are not the message that they should be. The text names the field."""


def encode(message: WireMessage, media_type: MediaType = JSON) -> bytes:
    """Return a message as bytes of this media type."""
    if media_type == JSON:
        return _json.encode(message)
    from runrig.wire import _protobuf  # Slow to import, and many clusters never need it.

    return _protobuf.encode(type(message), message)


def decode(message: type[_Message], data: bytes, media_type: MediaType = JSON) -> _Message:
    """Return the message in `data`, or raise `WireError`.

    Unknown fields and unknown members of optional enums are left out, as in Mesos.
    """
    try:
        if media_type == JSON:
            decoded: _Message = _json.decode(message, data)
            return decoded
        from runrig.wire import _protobuf

        return msgspec.convert(_protobuf.decode(message, data), message, builtin_types=(bytes,))
    except ValueError as error:
        raise WireError(str(error)) from None
