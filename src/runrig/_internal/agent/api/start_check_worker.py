"""The program that looks for what a task needs, as its user. It exits with 0 if all is there."""

import os
import sys

import msgspec

from runrig._internal.agent.host.users import Account, become
from runrig._internal.jobs.agent_api import StartCheck
from runrig._internal.supervisor.linux.privileges import StartFailure
from runrig._internal.supervisor.start import programs


def has(needs: StartCheck) -> bool:
    search_path = needs.search_path or os.defpath
    try:
        os.chdir(needs.directory or "/")
        if needs.script is not None:
            programs.check_script("script", needs.script, search_path)
        elif needs.program:
            programs.check_start(
                needs.program, programs.find(needs.program, search_path), search_path
            )
    except (OSError, ValueError, StartFailure):
        return False
    return all(map(os.path.exists, needs.present)) and all(map(_can_write, needs.writable))


def _can_write(path: str) -> bool:
    while not os.path.exists(path) and path != (parent := os.path.dirname(path)):
        path = parent
    return os.access(path, os.W_OK)


def main() -> None:
    account, needs = msgspec.json.decode(
        sys.stdin.buffer.read(), type=tuple[Account | None, StartCheck]
    )
    if account:
        become(account)
    sys.exit(not has(needs))


if __name__ == "__main__":
    main()
