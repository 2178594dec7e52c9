"""The one message of the package `google.protobuf` that the v1 APIs use."""

from typing import Annotated

from runrig.wire._schema import Int32, Int64, WireMessage


class Duration(WireMessage, frozen=True):
    seconds: Annotated[Int64 | None, 1] = None
    nanos: Annotated[Int32 | None, 2] = None
