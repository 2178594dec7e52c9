"""A server's log: one line for each event, as text or JSON, on stderr and in `--log_dir`."""

import json
import logging
import sys
from datetime import UTC, datetime
from pathlib import Path

from runrig._internal.base.errors import StartupError

MAX_FILE_BYTES = 100 * 2**20
OLD_FILES_KEPT = 9

_START = "runrig.start"
# Users choose names, and these would let one forge a line or steer the reader's terminal.
_ESCAPES = {
    code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029)
}


class Logger:
    """Logs events whose ids are fields, by which a log in JSON can be searched.

    A template is in the syntax of `str.format`. Keyword arguments are the fields, and have the
    names that docs/monitoring.md lists; positional ones only fill the message:

        _log.info("Task {task_id!r} is lost: {}", cause, task_id=task.id)
    """

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)

    def log(self, level: int, template: str, /, *values: object, **fields: object) -> None:
        if self._logger.isEnabledFor(level):
            self._logger.log(level, template.format(*values, **fields), extra={"fields": fields})

    def debug(self, template: str, /, *values: object, **fields: object) -> None:
        self.log(logging.DEBUG, template, *values, **fields)

    def info(self, template: str, /, *values: object, **fields: object) -> None:
        self.log(logging.INFO, template, *values, **fields)

    def warning(self, template: str, /, *values: object, **fields: object) -> None:
        self.log(logging.WARNING, template, *values, **fields)

    def error(
        self,
        template: str,
        /,
        *values: object,
        exc_info: BaseException | None = None,
        **fields: object,
    ) -> None:
        text = template.format(*values, **fields)
        self._logger.error(text, exc_info=exc_info, extra={"fields": fields})

    def exception(self, template: str, /, *values: object, **fields: object) -> None:
        """Log an error, with the traceback of the exception that is being handled."""
        self.error(template, *values, exc_info=sys.exception(), **fields)


# For what an operator must learn at start, whatever the level and even with --quiet.
notices = Logger(_START)


def fields_of(record: logging.LogRecord) -> dict[str, str]:
    """Return the fields that `Logger` was given. The records of libraries have none."""
    return {name: str(value) for name, value in getattr(record, "fields", {}).items()}


class _Text(logging.Formatter):
    """Formats an event as one line, with control characters escaped."""

    def __init__(self) -> None:
        super().__init__(
            "%(asctime)s.%(msecs)03d %(levelname)s %(name)s: %(message)s", "%Y-%m-%d %H:%M:%S"
        )

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        return line if line.isprintable() else line.translate(_ESCAPES)


class _Json(logging.Formatter):
    """Formats an event as one JSON object, with its fields."""

    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **fields_of(record),
        }
        if record.exc_info:
            event["traceback"] = self.formatException(record.exc_info)
        return json.dumps(event)


def configure(
    program: str,
    level: str,
    *,
    quiet: bool = False,
    directory: Path | None = None,
    style: str = "text",
) -> None:
    """Send this process's log to stderr and, with a `directory`, to rotating files there.

    `quiet` leaves only errors and `notices` on stderr. `style` is "text" or "json".
    """
    terminal = logging.StreamHandler()
    if quiet:
        terminal.addFilter(lambda record: record.levelno >= logging.ERROR or record.name == _START)
    handlers = [terminal, _file(directory / f"runrig-{program}.log")] if directory else [terminal]
    for handler in handlers:
        handler.setFormatter(_Json() if style == "json" else _Text())
    logging.basicConfig(level=level, handlers=handlers)
    logging.captureWarnings(True)
    logging.getLogger(_START).setLevel(logging.WARNING)
    # No format shows these. The logging HOWTO names them as the way to save their cost.
    logging._srcfile = None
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
