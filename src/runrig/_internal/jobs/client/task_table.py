"""`DIR/tasks.csv`: each task's index, parameters and outcome."""

import contextlib
import json
import re

from runrig._internal.jobs.client.manifests import Records, digest_of_bytes, digest_on_disk
from runrig._internal.jobs.client.queue import Document

NAME = "tasks.csv"

_RECORD = "table"
_OUTCOME = ("state", "exit_code", "cause", "attempt", "host", "copied")
_NUMBER = re.compile(r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*")
_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")


class TaskTable:
    """Its rows are also kept beside the manifests, so those of other tasks outlive an edit."""

    def __init__(self, top: int, records: Records, key: str) -> None:
        self._top, self._records, self._key = top, records, key
        self._rows: dict[int, str] = {}
        self._header = ""
        self._digests: list[str] = []  # Of the file, before and after it was last written.
        with contextlib.suppress(ValueError, TypeError, KeyError):
            kept = json.loads(records.read(_RECORD))
            if kept["key"] == key:
                self._rows, self._digests = dict(kept["rows"]), list(kept["digests"])
                self._header = kept["header"]

    def is_a_stranger(self) -> bool:
        """Whether the file is there, and is not as `get` left it for this job."""
        return self._digest_on_disk() not in (None, *self._digests)

    def set(self, task: Document, attempt: Document | None, *, is_whole: bool) -> None:
        parameters = task["parameters"]
        keys = [f"grid:{key}" if key in _OUTCOME else key for key in parameters]
        self._header = _line(["index", "item", *keys, *_OUTCOME])
        where = (attempt["number"], attempt["host"]) if attempt else (None, None)
        outcome = task["state"], task["exit_code"], task["cause"]
        copied = "all" if is_whole else "not all"
        self._rows[task["index"]] = _line(
            [task["index"], task["item"], *parameters.values(), *outcome, *where, copied]
        )

    def write(self) -> None:
        rows = sorted(self._rows.items())
        data = "".join([self._header, *(row for _, row in rows)]).encode(errors="backslashreplace")
        digests = [digest_of_bytes(NAME.encode(), data).decode()]
        digests += {self._digest_on_disk() or ""}.intersection(self._digests)
        kept = {"key": self._key, "digests": digests, "header": self._header, "rows": rows}
        self._records.write(_RECORD, json.dumps(kept).encode())
        self._records.write(NAME, data, self._top)

    def _digest_on_disk(self) -> str | None:
        try:
            return digest_on_disk(self._top, b"", NAME.encode()).decode()
        except FileNotFoundError:
            return None
        except PermissionError:
            return "unreadable"


def _line(values: list[object]) -> str:
    return ",".join(map(_cell, values)) + "\n"


def _cell(value: object) -> str:
    """A spreadsheet shows text that starts with ' as it is, where it would run a formula."""
    text = "" if value is None else str(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"{}"'.format(text.replace('"', '""')) if re.search(r'[",;\t\r\n]', text) else text
