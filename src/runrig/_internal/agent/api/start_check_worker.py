"""The program that answers a `StartCheck`, as the task's user. It exits with 0 if all is there."""

import os
import sys

import msgspec

from runrig._internal.agent.host.users import Account, become
from runrig._internal.jobs.agent_api import StartCheck
from runrig._internal.supervisor.linux.privileges import StartFailure
from runrig._internal.supervisor.start import programs


def can_start(check: StartCheck) -> bool:
    search_path = check.search_path or os.defpath
    try:
        os.chdir(check.directory or "/")
        if check.script is not None:
            programs.check_script("script", check.script, search_path)
        elif check.program:
            programs.check_start(
                check.program, programs.find(check.program, search_path), search_path
            )
    except (OSError, ValueError, StartFailure):
        return False
    return all(map(os.path.exists, check.present)) and all(map(_can_write, check.writable))


def _can_write(path: str) -> bool:
    """Whether the user can write the path, or else the nearest directory above it that exists."""
    while not os.path.exists(path) and path != (parent := os.path.dirname(path)):
        path = parent
    return os.access(path, os.W_OK)


def main() -> None:
    account, check = msgspec.json.decode(
        sys.stdin.buffer.read(), type=tuple[Account | None, StartCheck]
    )
    if account:
        become(account)
    sys.exit(not can_start(check))


if __name__ == "__main__":
    main()
