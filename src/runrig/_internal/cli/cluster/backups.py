"""`runrig backup` and `runrig restore`. The work is in `master.replication.backups`."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from runrig._internal.base.text_files import read_value
from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.cli.output import say, warn
from runrig._internal.flags.discovery import ZOOKEEPER
from runrig._internal.flags.parsers import PATH
from runrig._internal.flags.settings import FILE_PREFIX
from runrig._internal.master.replication import backups
from runrig._internal.net.address import ZooKeeperUrl
from runrig._internal.store.interface import StoreError


def _parse(
    command: str, description: str, overwrite: str, arguments: list[str]
) -> argparse.Namespace:
    """Return the options `file`, `overwrite`, `work_dir`, and `place`, where the store is."""
    parser = ArgumentParser(
        prog=f"runrig {command}",
        description=description,
        epilog=f"example: runrig {command} --work_dir=/var/lib/runrig monday.gz",
    )
    parser.add_argument("file", type=Path, metavar="FILE", help="the backup")
    parser.add_argument(
        "--work_dir",
        type=_work_dir,
        metavar="DIR",
        help="a lone master's directory; with --zk, any master's, for the uploads and the history",
    )
    parser.add_argument(
        "--zk",
        type=_zookeeper,
        metavar="URL",
        help="the masters' zk:// address, or file:///PATH of a file that holds it",
    )
    parser.add_argument("--overwrite", action="store_true", help=overwrite)
    options = parser.parse_args(arguments)
    if not (options.zk or options.work_dir):
        parser.error("one of the arguments --work_dir --zk is required")
    options.place = options.zk or options.work_dir
    return options


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    """Turn a failure of the store or of a file into a one-line error."""
    try:
        yield
    except StoreError as error:
        raise CommandError(str(error)) from None
    except OSError as error:
        raise CommandError(f"cannot use {error.filename}: {error.strerror}") from None


def _work_dir(text: str) -> Path:
    try:
        return PATH.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _zookeeper(text: str) -> ZooKeeperUrl:
    """Parse --zk. An error does not repeat the text, which may hold a password."""
    try:
        if text.startswith(FILE_PREFIX):
            text = read_value(Path(text.removeprefix(FILE_PREFIX)))
        return ZOOKEEPER.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


_BACKUP_DESCRIPTION = (
    "Copy a cluster's registry, job queue, uploads and history to a file, as of one moment."
    " The masters may be running. The file holds the jobs' secrets, so keep it private."
    " It exits with 1 if it wrote a backup that is not whole."
)


def backup(arguments: list[str]) -> int:
    options = _parse("backup", _BACKUP_DESCRIPTION, "replace FILE if it exists", arguments)
    with _store_errors():
        count, gaps = backups.back_up(
            options.place, options.file, overwrite=options.overwrite, work_dir=options.work_dir
        )
    say(f"Backed up {count} records from {options.place} to {options.file}")
    for gap in gaps:
        warn(f"the backup is not whole; it lacks {gap}")
    return 1 if gaps else 0


_RESTORE_DESCRIPTION = (
    "Put a backup into a work directory or into ZooKeeper, whichever it came from."
    " Stop the masters first. The agents may run on."
)


def restore(arguments: list[str]) -> int:
    options = _parse("restore", _RESTORE_DESCRIPTION, "replace a cluster that is there", arguments)
    with _store_errors():
        (made_at, records, _, gaps), is_still_needed = backups.restore(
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
