"""The queue's question to an agent: does it have what a task needs in order to start?"""

from msgspec import Struct

PATH = "/internal/start-check"


class Needs(Struct, frozen=True):
    """The answer is JSON's true or false."""

    user: str
    directory: str | None = None
    program: str | None = None
    script: bytes | None = None  # Its beginning, in place of `program`.
    search_path: str | None = None
    present: tuple[str, ...] = ()  # Paths that must exist.
    writable: tuple[str, ...] = ()  # Paths that the user must be able to write, or to make.
