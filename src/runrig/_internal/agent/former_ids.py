"""Every id that a work directory has had, so that jobs' output is found under any of them.

Each is an empty file in `WORK_DIR/ids`. That is outside `meta`, which operators delete to make an
agent join as a new one.
"""

import contextlib
import os
from pathlib import Path

from runrig._internal.base import syncing
from runrig._internal.base.logs import Logger

_log = Logger(__name__)


class FormerIds:
    def __init__(self, work_dir: Path, sandboxes_root: Path) -> None:
        self._directory = work_dir / "ids"
        self._sandboxes_root = sandboxes_root

    def recover(self, stored_id: str | None) -> tuple[str, ...]:
        """All ids, oldest first, with the stored one and those that only sandboxes tell of."""
        recorded = _names_by_age(self._directory)
        others = [*_names_by_age(self._sandboxes_root), *filter(None, [stored_id])]
        for agent_id in others:
            self.record(agent_id)
        return tuple(dict.fromkeys([*recorded, *others]))

    def record(self, agent_id: str) -> None:
        """This blocks. After a failure the next start tries again, with the id from the store."""
        if (path := self._directory / agent_id).exists():
            return
        try:
            self._directory.mkdir(exist_ok=True)
            path.touch()
            syncing.sync(self._directory)
        except OSError as error:
            _log.warning("Cannot record the agent's id: {}", error)


def _names_by_age(directory: Path) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(directory) as scan:
        entries = sorted(scan, key=lambda entry: entry.stat(follow_symlinks=False).st_mtime)
        return [entry.name for entry in entries if entry.name != "lost+found"]
    return []
