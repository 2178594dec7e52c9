"""The queue's question to an agent: does it have what a task needs in order to start?"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

START_CHECK_PATH = "/internal/start-check"


class StartCheck(Struct, frozen=True):
    """The answer is JSON's true or false."""

    user: str
    directory: str | None = None
    program: str | None = None
    script: bytes | None = None  # Its beginning, in place of `program`.
    search_path: str | None = None
    present: tuple[str, ...] = ()  # Paths that must exist.
    writable: tuple[str, ...] = ()  # Paths that the user must be able to write, or to make.


RESOLVE_IMAGE_PATH = "/internal/images/resolve"
DIGEST = r"sha256:[0-9a-f]{64}"

ResolutionStatus = Literal[
    "found",
    "cached",  # The registry is unreachable, so the digest is that of the agent's copy.
    "unreachable",  # And the agent has no copy.
    "refused",  # The name is not valid, or the registry lacks the image or denies it.
    "unable",  # For the agent's own reasons, such as a missing program or archive.
    "away",  # The agent did not answer.
]


class ResolveImage(Struct, frozen=True):
    image: str


class ImageResolution(Struct, frozen=True):
    finding: ResolutionStatus
    digest: Annotated[str, Meta(pattern=rf"\A{DIGEST}\Z")] | None = None
    cause: str = ""
    seen_at: float = 0  # When the tag was last known to stand for the agent's copy.


VOLUME_PATH = "/internal/volumes"


class VolumeQuery(msgspec.Struct, frozen=True):
    role: str
    name: str
    user: str | None = None


class VolumeAccess(msgspec.Struct, frozen=True):
    owner: str | None = None  # None until it has had a user, and for a role's.
    for_role: bool = False
    refusal: str | None = None  # Why a job of the question's user could not have it.
