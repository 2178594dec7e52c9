"""Doing a step of a launch with the rights of the task's user, and saying which step failed."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    Account = tuple[int, int, Sequence[int]]


class StartFailure(Exception):
    """The text is for the task's owner. `code` is a shell's, if the program is at fault."""

    def __init__(self, text: str, code: int = 0) -> None:
        super().__init__(text)
        self.code = code


class doing:
    """Turns an error into a `StartFailure` that reads "Cannot WHAT: CAUSE"."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and isinstance(error, OSError | ValueError):
            cause = error.strerror if isinstance(error, OSError) else error
            raise StartFailure(f"Cannot {self._what}: {cause}")


class acting_as:
    """None stands for the agent's own account."""

    def __init__(self, account: Account | None) -> None:
        self._account = account

    def __enter__(self) -> None:
        if self._account:
            self._own = os.getegid(), os.getgroups()
            uid, gid, groups = self._account
            os.setgroups(groups)
            os.setegid(gid)
            os.seteuid(uid)

    def __exit__(self, *_: object) -> None:
        if self._account:
            os.seteuid(os.getuid())
            os.setegid(self._own[0])
            os.setgroups(self._own[1])


_DIRECTORY = os.O_PATH | os.O_DIRECTORY


def open_sandbox(path: str, container_id: str) -> int:
    """A nested one is `containers/NAME` in its parent's, whose tasks could put a link there."""
    outermost, *names = path.rsplit("/", 2 * container_id.count("."))
    descriptor = os.open(outermost, _DIRECTORY)
    for name in names:
        outer = descriptor
        try:
            descriptor = os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
        finally:
            os.close(outer)
    return descriptor
