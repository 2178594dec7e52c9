"""`runrig restore`"""

from runrig._internal.cli.calling import say, warn
from runrig._internal.cli.cluster import backups
from runrig._internal.master.backups import restore

_DESCRIPTION = (
    "Put a backup into a work directory or into ZooKeeper, whichever it came from."
    " Stop the masters first. The agents may run on."
)


def main(arguments: list[str]) -> int:
    options = backups.parse("restore", _DESCRIPTION, "replace a cluster that is there", arguments)
    with backups.store_errors():
        (made_at, records, _, gaps), is_still_needed = restore(
            options.place, options.file, overwrite=options.overwrite, work_dir=options.work_dir
        )
    say(f"Restored {len(records)} records of {made_at:%Y-%m-%d %H:%M:%S %Z} to {options.place}")
    if is_still_needed:
        say(
            f"The uploads and the history are too large for ZooKeeper. Leave {options.file} where"
            " it is until a master that can read it has started, or restore again on a master's"
            " machine with its --work_dir too"
        )
    for gap in gaps:
        warn(f"the backup was not whole; it lacks {gap}")
    return 0
