"""The requests that the job queue makes of an agent, and their answers.

Each is a POST with a JSON body, which the master passes on, and `agent/api/queue_api.py` serves.
Agents of other releases read and write the same JSON, so field names must keep their spelling.
"""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from runrig._internal.jobs.ids import JOB_KEY, QUEUE_FRAMEWORK

START_CHECK_PATH = "/internal/start-check"  # StartCheck -> bool
RESOLVE_IMAGE_PATH = "/internal/images/resolve"  # ResolveImage -> ImageResolution
VOLUME_PATH = "/internal/volumes"  # VolumeQuery -> VolumeAccess
REMOVE_OUTPUT_PATH = "/internal/outputs/remove"  # RemoveOutput -> OutputRemoval

DIGEST = r"sha256:[0-9a-f]{64}"


def _matching(pattern: re.Pattern[str]) -> Meta:
    return Meta(pattern=rf"\A{pattern.pattern}\Z")


class StartCheck(Struct, frozen=True):
    """Asks whether the agent has all that a task needs in order to start, without starting it."""

    user: str
    directory: str | None = None
    program: str | None = None
    script: bytes | None = None  # Its beginning, in place of `program`.
    search_path: str | None = None
    present: tuple[str, ...] = ()  # Paths that must exist.
    writable: tuple[str, ...] = ()  # Paths that the user must be able to write, or to make.


class ResolveImage(Struct, frozen=True):
    """Asks for the digest that an image's tag stands for now."""

    image: str


ResolutionStatus = Literal[
    "found",
    "cached",  # The registry is unreachable, so the digest is that of the agent's copy.
    "unreachable",  # And the agent has no copy.
    "refused",  # The name is not valid, or the registry lacks the image or denies it.
    "unable",  # For the agent's own reasons, such as a missing program or archive.
    "away",  # The agent did not answer.
]


class ImageResolution(Struct, frozen=True):
    """An image's digest, or why the agent could not get it."""

    finding: ResolutionStatus
    digest: Annotated[str, Meta(pattern=rf"\A{DIGEST}\Z")] | None = None
    cause: str = ""
    seen_at: float = 0  # When the tag was last known to stand for the agent's copy.


class VolumeQuery(Struct, frozen=True):
    """Asks who owns a volume, and whether a job of `user` may use it. `runrig volume` asks too."""

    role: str
    name: str
    user: str | None = None


class VolumeAccess(Struct, frozen=True):
    """Who may use a volume."""

    owner: str | None = None  # None until it has had a user, and for a role's.
    for_role: bool = False
    refusal: str | None = None  # Why a job of the query's user could not have it.


class JobToDelete(Struct, frozen=True):
    """A job whose sandboxes are to be deleted."""

    key: Annotated[str, _matching(JOB_KEY)]
    id: Annotated[int, Meta(ge=0)]
    # Those under which it has sandboxes that are laid out as a framework's.
    framework_ids: tuple[Annotated[str, _matching(QUEUE_FRAMEWORK)], ...] = ()


class RemoveOutput(Struct, frozen=True):
    """Orders the agent to delete all that these jobs have left on it."""

    jobs: tuple[JobToDelete, ...]


class OutputRemoval(Struct, frozen=True):
    """The result of `RemoveOutput`."""

    pending: list[str]  # The keys of the jobs that are not gone yet, to be sent again later.
