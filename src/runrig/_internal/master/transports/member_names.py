"""Checking that a role's new members exist. It asks the system's directory, so the core cannot."""

import grp
import pwd
from collections.abc import Collection, Iterable, Mapping

from runrig._internal.base.errors import Refusal
from runrig._internal.base.spelling import nearest_clause
from runrig._internal.scheduling.roles import NO_QUOTA, Quota
from runrig.wire.quota import QuotaConfig


def new_members(configs: Iterable[QuotaConfig], quotas: Mapping[str, Quota]) -> list[str]:
    """Return the members that these configs add. One who has left the lab hinders no change."""
    return [
        member
        for config in configs
        if config.policy
        for member in sorted(
            {*config.policy.members} - {*quotas.get(config.role, NO_QUOTA).policy.members}
        )
    ]


def check_known(members: Iterable[str], principals: Collection[str]) -> None:
    """Refuse a member that is no principal, Unix user or Unix group here. This may block."""
    for member in members:
        if member not in principals and not _is_in_the_directory(member):
            known = {*principals, *(user.pw_name for user in pwd.getpwall())}
            known |= {f"@{group.gr_name}" for group in grp.getgrall()}
            kind = "group" if member.startswith("@") else "user"
            raise Refusal(
                f"The master knows no {kind} {member.removeprefix('@')[:100]!r}"
                f"{nearest_clause(member, known)}. Use --force for one that comes later"
            )


def _is_in_the_directory(member: str) -> bool:
    try:
        grp.getgrnam(member[1:]) if member.startswith("@") else pwd.getpwnam(member)
    except (KeyError, ValueError):
        return False
    return True
