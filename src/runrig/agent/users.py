"""Whom a task runs as."""

import os
import pwd
from typing import NamedTuple


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]


class UserError(Exception):
    """The text is for the task's owner."""


def account_for(user: str, switch_user: bool) -> Account | None:
    """None stands for the agent's own."""
    if not (switch_user and user):
        return None
    try:
        entry = pwd.getpwnam(user)
    except (KeyError, ValueError):
        raise UserError(
            f"There is no user {user!r} on this agent; name one that exists as the framework's "
            "or the command's user"
        ) from None
    if entry.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise UserError(
            f"This agent is not root, so it cannot run a task as {user!r}; give the task the "
            "agent's own user, or start the agent with --no-switch_user"
        )
    return Account(entry.pw_uid, entry.pw_gid, os.getgrouplist(user, entry.pw_gid))
