"""What the supervisor knows of each container, kept in a file for the next supervisor.

The file has a line of JSON for its format and the machine's boot, and then one for each change.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress

from runrig._internal.supervisor import shutdown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Entry = dict[str, Any]

FORMAT = 1
FILE = "journal"
_SPARE_LINES = 3000


class JournalError(Exception):
    pass


class Journal:
    """An entry with a `wait_status`, even of None, is of a container that has ended."""

    def __init__(self, strict: bool) -> None:
        self._boot = this_boot()
        self.entries: dict[str, Entry] = {}
        self._file: int | None = None  # None while the file is behind, as on a full disk.
        self._lines = 0
        with suppress(FileNotFoundError), open(FILE, "rb") as journal:
            self._load(journal.read().split(b"\n")[:-1], strict)
        self.catch_up()

    @property
    def is_behind(self) -> bool:
        return self._file is None

    def note(self, name: str, change: Entry) -> None:
        self._apply(change := {"id": name, **change})
        if self._file is None:
            return
        line, self._lines = _line(change), self._lines + 1
        with suppress(OSError):
            is_short = self._lines < _SPARE_LINES + 4 * len(self.entries)
            if os.write(self._file, line) == len(line) and is_short:
                return
        os.close(self._file)
        self._file = None
        self.catch_up()

    def sync(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.fsync(self._file)

    def catch_up(self) -> None:
        lines = [{"format": FORMAT, "boot": self._boot}, *self.entries.values()]
        with suppress(OSError):
            with open(f"{FILE}.new", "wb") as file:
                file.writelines(map(_line, lines))
                file.flush()
                if self.entries:
                    os.fsync(file)
            os.rename(file.name, FILE)
            self._file, self._lines = os.open(FILE, os.O_WRONLY | os.O_APPEND), len(lines)

    def _apply(self, change: Entry) -> None:
        if change.get("forgotten"):
            self.entries.pop(change["id"], None)
        elif "pid" in change:
            self.entries[change["id"]] = change
        else:
            self.entries.setdefault(change["id"], {}).update(change)

    def _load(self, lines: list[bytes], strict: bool) -> None:
        """A loss of power can garble any line, so after a reboot what is legible will do."""
        has_rebooted = False
        for number, line in enumerate(lines, 1):
            try:
                change = json.loads(line)
                if number > 1:
                    self._apply(change)
                elif change["format"] > FORMAT:
                    raise JournalError(f"has format {change['format']}, from a newer release")
                else:
                    has_rebooted = change["boot"] != self._boot
            except (ValueError, KeyError, TypeError, AttributeError):
                if strict and not has_rebooted:
                    raise JournalError(
                        f"is damaged at line {number}; --no-strict gives up the tasks that need it"
                    ) from None
        for name, entry in list(self.entries.items()):
            if "wait_status" not in entry and (
                has_rebooted or not {"pid", "birth"} <= entry.keys()
            ):
                del self.entries[name]
        for name in shutdown.cut_short(self.entries) if has_rebooted else ():
            del self.entries[name]


def this_boot() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def as_of_another_boot(journal: bytes) -> bytes:
    """A journal's content, changed so that none of its processes is taken to be running."""
    return journal.replace(this_boot().encode(), b"elsewhere", 1)


def _line(change: Entry) -> bytes:
    return json.dumps(change).encode() + b"\n"
