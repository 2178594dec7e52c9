"""What `runrig backup` and `runrig restore` share."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.flags.discovery import ZOOKEEPER
from runrig._internal.flags.parsers import PATH, read_value
from runrig._internal.flags.settings import FILE_PREFIX
from runrig._internal.net.discovery.address import ZooKeeperUrl
from runrig._internal.store import StoreError


def parse(
    command: str, description: str, overwrite: str, arguments: list[str]
) -> argparse.Namespace:
    """It has `file`, `overwrite`, `place`, and with ZooKeeper as the place perhaps `work_dir`."""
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
def store_errors() -> Iterator[None]:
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
    """The text is not repeated in an error, because it may hold a password."""
    try:
        if text.startswith(FILE_PREFIX):
            text = read_value(Path(text.removeprefix(FILE_PREFIX)))
        return ZOOKEEPER.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None
