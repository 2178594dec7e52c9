"""What `runrig volume` and the job queue ask an agent about a volume, and its answer."""

import msgspec

ROUTE = "/internal/volumes"


class Question(msgspec.Struct, frozen=True):
    role: str
    name: str
    user: str | None = None


class Answer(msgspec.Struct, frozen=True):
    owner: str | None = None  # None until it has had a user, and for a role's.
    for_role: bool = False
    refusal: str | None = None  # Why a job of the question's user could not have it.
