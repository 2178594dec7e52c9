"""Where a server's log goes: stderr, and a rotated file in `--log_dir`."""

import logging
from pathlib import Path

from runrig.errors import StartupError

MAX_FILE_BYTES = 100 * 2**20
OLD_FILES_KEPT = 9

# For what an operator must learn at start, whatever the level and even with --quiet.
notices = logging.getLogger("runrig.start")


def configure(
    program: str, level: str, *, quiet: bool = False, directory: Path | None = None
) -> None:
    terminal = logging.StreamHandler()
    if quiet:
        terminal.addFilter(
            lambda record: record.levelno >= logging.ERROR or record.name == notices.name
        )
    logging.basicConfig(
        level=level,
        format="%(asctime)s.%(msecs)03d %(levelname)s %(name)s: %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        handlers=[terminal, _file(directory / f"runrig-{program}.log")]
        if directory
        else [terminal],
    )
    notices.setLevel(logging.WARNING)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False


def _file(path: Path) -> logging.Handler:
    from logging.handlers import RotatingFileHandler  # Slow to import, and seldom needed.

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return RotatingFileHandler(
            path,
            maxBytes=MAX_FILE_BYTES,
            backupCount=OLD_FILES_KEPT,
            encoding="utf-8",
            errors="backslashreplace",
        )
    except OSError as error:
        raise StartupError(f"cannot write {path} ({error.strerror}); change --log_dir") from None
