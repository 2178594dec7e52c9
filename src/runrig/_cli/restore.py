"""`runrig restore`"""

from runrig._cli import backups
from runrig._cli.calling import say
from runrig._master.backups import restore

_DESCRIPTION = (
    "Put a backup into a work directory or into ZooKeeper, whichever it came from."
    " Stop the masters first. The agents may run on."
)


def main(arguments: list[str]) -> int:
    options = backups.parse("restore", _DESCRIPTION, "replace a cluster that is there", arguments)
    with backups.store_errors():
        made_at, count = restore(options.place, options.file, overwrite=options.overwrite)
    say(f"Restored {count} records of {made_at:%Y-%m-%d %H:%M:%S %Z} to {options.place}")
    return 0
