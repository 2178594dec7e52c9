"""Following which Unix groups users are in. Look-ups run in threads, as a directory can be slow."""

import asyncio
import grp
import os
import pwd
from collections.abc import Callable, Collection

_REFRESH_SECONDS = 10.0


class GroupWatch:
    """Tells a core which of some groups its users are in: on request, and every few seconds.

    `users` returns those who have work waiting. While there are no groups it does nothing.
    """

    def __init__(
        self,
        users: Callable[[], Collection[str]],
        report: Callable[[dict[str, frozenset[str]]], None],
    ) -> None:
        self._users, self._report = users, report
        self.groups: frozenset[str] = frozenset()
        self._refreshing: asyncio.Task[None] | None = None

    def follow(self, groups: frozenset[str]) -> None:
        """Name the groups that matter from now on."""
        if groups is not self.groups and groups != self.groups:
            self.close()
            self._refreshing = asyncio.create_task(self._keep_refreshing()) if groups else None
        self.groups = groups

    def close(self) -> None:
        self.groups = frozenset()
        if self._refreshing:
            self._refreshing.cancel()

    async def look_up(self, users: Collection[str]) -> None:
        """Report the present groups of these users."""
        while groups := self.groups:
            found = await asyncio.to_thread(groups_by_user, users, groups)
            if groups == self.groups:
                self._report(found)
                return

    async def _keep_refreshing(self) -> None:
        while True:
            await self.look_up(self._users())
            await asyncio.sleep(_REFRESH_SECONDS)


def groups_by_user(users: Collection[str], groups: frozenset[str]) -> dict[str, frozenset[str]]:
    ids = {group: _group_id(group) for group in groups}
    found = {}
    for user in users:
        own = _group_ids_of(user)
        found[user] = frozenset(group for group in groups if ids[group] in own)
    return found


def _group_id(group: str) -> int | None:
    try:
        return grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        return None


def _group_ids_of(user: str) -> set[int]:
    """Return the ids of a user's groups, with the primary one. An unknown user has none."""
    try:
        return set(os.getgrouplist(user, pwd.getpwnam(user).pw_gid))
    except (KeyError, ValueError, OSError):
        return set()
