"""What may be the name of a role, and what may be an id."""

import re
from collections.abc import Iterator

MAX_ROLE_BYTES = 1024
MAX_ROLE_DEPTH = 32
MAX_ID_BYTES = 255  # An id names a directory.

_NOT_IN_ROLE = re.compile(r"[\x00-\x20\x7f\\]")
_NOT_IN_ID = re.compile(r"[\x00-\x1f\x7f/\\]")


def role_problem(role: str) -> str | None:
    """Return why `role` is not a valid name, or None if it is."""
    if role == "*":
        return None
    parts = role.split("/")
    if len(role.encode()) > MAX_ROLE_BYTES or len(parts) > MAX_ROLE_DEPTH:
        return f"role {role[:40]!r}... exceeds {MAX_ROLE_BYTES} bytes or {MAX_ROLE_DEPTH} levels"
    if _NOT_IN_ROLE.search(role):
        return f"role {role!r} contains a space, a backslash or a control character"
    for part in parts:
        if part in ("", ".", "..", "*") or part.startswith("-"):
            return f"role {role!r} has a part that is empty, '.', '..' or '*', or starts with '-'"
    return None


def id_problem(value: str, field: str) -> str | None:
    """Return why `value` cannot name a directory of its own, or None if it can."""
    if value in ("", ".", ".."):
        return f"{field} must not be {value!r}"
    if len(value.encode()) > MAX_ID_BYTES:
        return f"{field} is longer than {MAX_ID_BYTES} bytes"
    if _NOT_IN_ID.search(value):
        return f"{field} {value!r} contains a slash, a backslash or a control character"
    return None


def is_within(role: str, ancestor: str) -> bool:
    """Return whether `role` is `ancestor` or lies beneath it."""
    return role == ancestor or role.startswith(ancestor + "/")


def lineage_of(role: str) -> Iterator[str]:
    """Yield the role's name, and then each ancestor's."""
    while role:
        yield role
        role = role.rpartition("/")[0]
