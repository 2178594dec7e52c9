"""Whose a sandbox is. It is kept with the directory, which outlasts the agent's memory of it."""

import contextlib
import os
from pathlib import Path

from runrig._internal.server.peers import name_of

_ATTRIBUTE = "user.runrig.user"


def mark(sandbox: str, user: str) -> None:
    """For an agent that does not switch users, where the directory's owner does not tell."""
    with contextlib.suppress(OSError):
        os.setxattr(sandbox, _ATTRIBUTE, user.encode())


def user_of(sandbox: Path) -> str:
    """Raises OSError if it is gone."""
    with contextlib.suppress(OSError):
        return os.getxattr(sandbox, _ATTRIBUTE).decode(errors="replace")
    return name_of(sandbox.stat().st_uid)
