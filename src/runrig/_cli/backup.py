"""`runrig backup`"""

from runrig._cli import backups
from runrig._cli.calling import say
from runrig._master.backups import back_up

_DESCRIPTION = (
    "Copy a cluster's registry and job queue to a file, as they were at one moment."
    " The masters may be running. The file holds the jobs' secrets, so keep it private."
)


def main(arguments: list[str]) -> int:
    options = backups.parse("backup", _DESCRIPTION, "replace FILE if it exists", arguments)
    with backups.store_errors():
        count = back_up(options.place, options.file, overwrite=options.overwrite)
    say(f"Backed up {count} records from {options.place} to {options.file}")
    return 0
