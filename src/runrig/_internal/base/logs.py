"""A server's log: one line for each event, as text or JSON, on stderr and in `--log_dir`."""

import functools
import json
import logging
import re
from datetime import UTC, datetime
from pathlib import Path

from runrig._internal.base.errors import StartupError

MAX_FILE_BYTES = 100 * 2**20
OLD_FILES_KEPT = 9

# For what an operator must learn at start, whatever the level and even with --quiet.
notices = logging.getLogger("runrig.start")

_PLACEHOLDER = re.compile(r"%%|(?:(\w+) )?%[-+ #.\d]*[a-zA-Z]")
_ID_FIELDS = {
    **{noun: f"{noun}_id" for noun in ("agent", "framework", "task", "executor", "container")},
    **{noun: f"{noun}_id" for noun in ("job", "operation", "offer", "volume")},
    "role": "role",
}
# Users choose names, and these would let one forge a line or steer the reader's terminal.
_ESCAPES = {
    code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)
}


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__(
            "%(asctime)s.%(msecs)03d %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S"
        )

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        return line if line.isprintable() else line.translate(_ESCAPES)


class _Json(logging.Formatter):
    """A placeholder that follows its noun, as in "Task %r of framework %s", is a field too."""

    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        for field, value in zip(_fields_in(str(record.msg)), record.args or (), strict=False):
            if field:
                event.setdefault(field, str(value))
        if record.exc_info:
            event["traceback"] = self.formatException(record.exc_info)
        return json.dumps(event)


@functools.lru_cache(1024)
def _fields_in(template: str) -> list[str | None]:
    found = (match for match in _PLACEHOLDER.finditer(template) if match[0] != "%%")
    return [_ID_FIELDS.get((match[1] or "").lower()) for match in found]


def configure(
    program: str,
    level: str,
    *,
    quiet: bool = False,
    directory: Path | None = None,
    style: str = "text",
) -> None:
    terminal = logging.StreamHandler()
    if quiet:
        terminal.addFilter(
            lambda record: record.levelno >= logging.ERROR or record.name == notices.name
        )
    handlers = [terminal, _file(directory / f"runrig-{program}.log")] if directory else [terminal]
    for handler in handlers:
        handler.setFormatter(_Json() if style == "json" else _Text())
    logging.basicConfig(level=level, handlers=handlers)
    logging.captureWarnings(True)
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
