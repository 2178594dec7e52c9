"""How the queue asks an agent what an image's tag stands for."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

ROUTE = "/internal/images/resolve"
DIGEST = r"sha256:[0-9a-f]{64}"

Finding = Literal[
    "found",
    "cached",  # The registry is unreachable, so the digest is that of the agent's copy.
    "unreachable",  # And the agent has no copy.
    "refused",  # The name is not valid, or the registry lacks the image or denies it.
    "unable",  # For the agent's own reasons, such as a missing program or archive.
    "away",  # The agent did not answer.
]


class Request(Struct, frozen=True):
    image: str


class Answer(Struct, frozen=True):
    finding: Finding
    digest: Annotated[str, Meta(pattern=rf"\A{DIGEST}\Z")] | None = None
    cause: str = ""
    seen_at: float = 0  # When the tag was last known to stand for the agent's copy.
