"""What /jobs/usage is asked, as the queue passes it on to the master."""

import math
from typing import Literal

from msgspec import Struct

from runrig._internal.resources.names import is_within, lineage_of


class UsageQuery(Struct, frozen=True):
    """Which usage is asked for, and how it is grouped."""

    by: Literal["role", "user"]
    since: float
    until: float = math.inf
    role: str | None = None  # Only this one, with its sub-roles.

    def covers(self, role: str) -> bool:
        return self.role is None or is_within(role, self.role)

    def rows_of(self, role: str, user: str) -> list[str]:
        """Return the rows in which a user's work in a role counts. A role's has its sub-roles."""
        if self.by == "user":
            return [user] if self.covers(role) else []
        return list(filter(self.covers, lineage_of(role)))
