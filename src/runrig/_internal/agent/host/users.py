"""The Unix accounts that tasks run as."""

import contextlib
import functools
import os
import pwd
import time
from typing import NamedTuple


class Account(NamedTuple):
    """The ids that a user's processes have."""

    uid: int
    gid: int
    groups: list[int]


class UserError(Exception):
    """The agent cannot run a task as this user. The text is for the task's owner."""


def account_for(user: str, switch_user: bool) -> Account | None:
    """Return the account to switch to for `user`, or None to stay the agent's. Raises UserError."""
    if not (switch_user and user):
        return None
    try:
        account = _look_up(user, int(time.monotonic()))
    except (KeyError, ValueError):
        raise UserError(
            f"There is no user {user!r} on this agent; add that account there, or run the task "
            "as another user"
        ) from None
    if account.uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise UserError(
            f"This agent is not root, so it cannot run a task as {user!r}; give the task the "
            "agent's own user, or start the agent with --no-switch_user"
        )
    return account


def become(account: Account) -> None:
    """Make this process the user's for good. It is for workers, and needs root."""
    os.setgroups(account.groups)
    os.setgid(account.gid)
    os.setuid(account.uid)


def login_variables(account: Account | None) -> dict[str, str]:
    """Return HOME and USER for an account, or with None for the agent's own."""
    with contextlib.suppress(KeyError):
        entry = _entry_of(account.uid if account else os.geteuid(), int(time.monotonic()))
        return {"HOME": entry.pw_dir, "USER": entry.pw_name}
    return {}


# The answers may come from a directory service, so each is good for the rest of its second.
@functools.lru_cache(64)
def _look_up(user: str, second: int) -> Account:
    entry = pwd.getpwnam(user)
    return Account(entry.pw_uid, entry.pw_gid, os.getgrouplist(user, entry.pw_gid))


@functools.lru_cache(64)
def _entry_of(uid: int, second: int) -> pwd.struct_passwd:
    return pwd.getpwuid(uid)
