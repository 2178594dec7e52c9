"""An image's /etc/passwd and /etc/group."""

import contextlib
import grp
import os
import stat

from runrig._internal.agent.host.users import Account
from runrig._internal.agent.isolators.images import overlay
from runrig._internal.agent.isolators.interface import LaunchError

_MAX_TABLE_BYTES = 2**20
_Row = list[str]


def look_up(text: str, layers: tuple[str, ...]) -> Account:
    """Return the image's account for USER[:GROUP], with names or numbers. Raises LaunchError."""
    user, _, group = text.partition(":")
    groups = _rows(layers, "group")
    entry = next((row for row in _rows(layers, "passwd") if user in (row[0], row[2])), None)
    uid, gid = (entry[2], entry[3]) if entry else (user, "0")
    gid = next((row[2] for row in groups if row[0] == group), group or gid)
    if not all(part.isdecimal() and int(part) < 2**31 for part in (uid, gid)):
        raise LaunchError(f"The image has no user or group {text[:100]!r}")
    others = [int(row[2]) for row in groups if entry and entry[0] in row[3].split(",")]
    return Account(int(uid), int(gid), [] if group else others)


def tables_with(
    name: str, account: Account, home: str, layers: tuple[str, ...]
) -> dict[str, bytes]:
    """Return the files in /etc that must change for the image to know this user. This may block.

    The entry goes first, since the image may give its name or its number to someone else.
    """
    changed = {}
    users = _rows(layers, "passwd")
    if account.uid or not any(row[0] == name and row[2] == "0" for row in users):
        line = f"{name}:x:{account.uid}:{account.gid}::{home}:/bin/sh\n"
        root = [] if users or not account.uid else ["root:x:0:0::/root:/bin/sh\n"]
        others = [old for old in _lines(layers, "passwd") if not old.startswith(f"{name}:")]
        changed["passwd"] = [line, *root, *others]
    groups = _rows(layers, "group")
    names, numbers = {row[0] for row in groups}, {int(row[2]) for row in groups}
    for gid in dict.fromkeys((account.gid, *account.groups)):
        if gid not in numbers:
            group = _name_of_group(gid)
            group = f"{group}-{gid}" if group in names else group
            changed.setdefault("group", _lines(layers, "group")).append(f"{group}:x:{gid}:{name}\n")
    return {file: os.fsencode("".join(lines)) for file, lines in changed.items()}


def _name_of_group(gid: int) -> str:
    with contextlib.suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return f"group-{gid}"


def _rows(layers: tuple[str, ...], name: str) -> list[_Row]:
    rows = (line.rstrip().split(":") for line in _lines(layers, name))
    return [row for row in rows if len(row) >= 4 and row[2].isdecimal() and len(row[2]) <= 10]


def _lines(layers: tuple[str, ...], name: str) -> list[str]:
    nodes, exists = overlay.resolve(layers, f"/etc/{name}")
    if not (exists and stat.S_ISREG(nodes[-1].status.st_mode)):
        return []
    with open(nodes[-1].places[0], "rb") as file:
        return [f"{os.fsdecode(line)}\n" for line in file.read(_MAX_TABLE_BYTES).splitlines()]
