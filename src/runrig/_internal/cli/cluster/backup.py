"""`runrig backup`"""

from runrig._internal.cli.calling import say, warn
from runrig._internal.cli.cluster import backups
from runrig._internal.master.backups import back_up

_DESCRIPTION = (
    "Copy a cluster's registry, job queue, uploads and history to a file, as of one moment."
    " The masters may be running. The file holds the jobs' secrets, so keep it private."
    " It exits with 1 if it wrote a backup that is not whole."
)


def main(arguments: list[str]) -> int:
    options = backups.parse("backup", _DESCRIPTION, "replace FILE if it exists", arguments)
    with backups.store_errors():
        count, gaps = back_up(
            options.place, options.file, overwrite=options.overwrite, work_dir=options.work_dir
        )
    say(f"Backed up {count} records from {options.place} to {options.file}")
    for gap in gaps:
        warn(f"the backup is not whole; it lacks {gap}")
    return 1 if gaps else 0
