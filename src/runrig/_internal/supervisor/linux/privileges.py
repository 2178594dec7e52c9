"""Acting safely for a task's user while root, and saying which step of a start has failed."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runrig._internal.supervisor.messages import Account

_DIRECTORY = os.O_PATH | os.O_DIRECTORY


class StartFailure(Exception):
    """A step of starting a container has failed. Its parts become a `messages.StartFailed`."""

    def __init__(self, text: str, code: int | None = None, errno: int | None = None) -> None:
        super().__init__(text)
        self.code, self.errno = code, errno


class doing:
    """A context that turns an error into a `StartFailure`, which reads "Cannot WHAT: CAUSE"."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError):
            raise StartFailure(f"Cannot {self._what}: {error.strerror}", errno=error.errno)
        if isinstance(error, ValueError):
            raise StartFailure(f"Cannot {self._what}: {error}")


class acting_as:
    """A context with the effective ids of an account. None stands for the agent's own."""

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


def open_sandbox(path: str, container_id: str) -> int:
    """Open a container's sandbox as a path, following no link that a task could have made.

    A nested one is `containers/NAME` in its parent's, whose tasks could put a link there.
    """
    outermost, *names = path.rsplit("/", 2 * container_id.count("."))
    descriptor = os.open(outermost, _DIRECTORY)
    for name in names:
        outer = descriptor
        try:
            descriptor = os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
        finally:
            os.close(outer)
    return descriptor
