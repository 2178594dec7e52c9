"""Who may use which role.

A role's members are its own and its ancestors'. A role that has any admits only them, and a member
of some roles may use only those. Operators pass both rules, so they are never asked about here.
The master applies this to frameworks, and the queue to jobs.
"""

from collections.abc import Mapping

from runrig._internal.base.spelling import listed
from runrig._internal.resources.names import is_within
from runrig._internal.scheduling.roles import Quota

GroupsByUser = dict[str, frozenset[str]]


class Membership:
    """The members of all roles, and what a shell has found out about users' Unix groups."""

    def __init__(self) -> None:
        self.groups: frozenset[str] = frozenset()  # Those that are members of a role.
        self._roles_by_user: dict[str, set[str]] = {}
        self._roles_by_group: dict[str, set[str]] = {}
        self._closed: set[str] = set()  # The roles that list members.
        self._groups_by_user: GroupsByUser = {}

    @property
    def is_in_force(self) -> bool:
        """Whether any role has members."""
        return bool(self._closed)

    def set_quotas(self, quotas: Mapping[str, Quota]) -> None:
        self._roles_by_user, self._roles_by_group, self._closed = {}, {}, set()
        for role, quota in quotas.items():
            for member in quota.policy.members:
                table = self._roles_by_group if member.startswith("@") else self._roles_by_user
                table.setdefault(member.removeprefix("@"), set()).add(role)
                self._closed.add(role)
        self.groups = frozenset(self._roles_by_group)

    def set_groups(self, found: GroupsByUser) -> set[str]:
        """Record which of `groups` some users are in. Return the users for whom that is news."""
        changed = {user for user in found if found[user] != self._groups_by_user.get(user)}
        self._groups_by_user |= found
        return changed

    def roles_of(self, user: str) -> list[str]:
        """Return the topmost roles of which the user is a member, sorted."""
        roles = set(self._roles_by_user.get(user, ()))
        for group in self._groups_by_user.get(user, ()):
            roles.update(self._roles_by_group.get(group, ()))
        return sorted(
            role for role in roles if not any(is_within(role, each) for each in roles - {role})
        )

    def refusal(self, user: str, role: str) -> str | None:
        """Return why the user may not use the role, or None if they may."""
        if not self._closed:
            return None
        own = self.roles_of(user)
        if any(is_within(role, each) for each in own):
            return None
        if self.groups and user not in self._groups_by_user:
            return f"the groups of user {user!r} are still being looked up"
        if own:
            return f"user {user!r} is not a member of role {role!r}, only of {listed(own)}"
        if any(is_within(role, each) for each in self._closed):
            return f"user {user!r} is not a member of role {role!r}, which admits only its members"
        return None
