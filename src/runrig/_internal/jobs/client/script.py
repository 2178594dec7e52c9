"""Reading the script that is stored with a job."""

import codecs
import os

from runrig._internal.jobs.constants import MAX_SCRIPT_BYTES
from runrig._internal.jobs.options.readers import STDIN

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class NotAScript(ValueError):
    """It may well be a program, which is given as a command."""


def read_script(path: str, base: str) -> bytes:
    """The script as it is now, less what an editor on Windows has added."""
    shown = "stdin" if path == STDIN else repr(path)
    source = 0 if path == STDIN else os.path.join(base, os.path.expanduser(path))
    try:
        with open(source, "rb", closefd=path != STDIN) as file:
            content = file.read(MAX_SCRIPT_BYTES + 1)
    except FileNotFoundError:
        raise NotAScript(f"there is no script {shown}") from None
    except IsADirectoryError:
        raise NotAScript(f"{shown} is a directory, not a script") from None
    except OSError as error:
        raise ValueError(f"cannot read {shown} ({error.strerror})") from None
    if content.startswith(_UTF16_MARKS):
        raise ValueError(f"{shown} is UTF-16 text; save it as UTF-8")
    if b"\0" in content.partition(b"\n")[0]:
        raise NotAScript(f"{shown} is a binary file, not a script")
    if len(content) > MAX_SCRIPT_BYTES:
        limit = f"{MAX_SCRIPT_BYTES >> 20}M"
        raise NotAScript(f"{shown} is over the limit of {limit} for a stored script")
    content = _with_unix_line_ends(content.removeprefix(codecs.BOM_UTF8))
    if not content.strip():
        raise ValueError(f"{shown} is empty, so there is nothing to run")
    return content


def script_name(path: str) -> str:
    name = "stdin" if path == STDIN else os.path.basename(path)
    return name.encode(errors="replace").decode()


def has_slurm_options(script: bytes) -> bool:
    return b"\n#SBATCH" in b"\n" + script


def _with_unix_line_ends(content: bytes) -> bytes:
    """A few carriage returns in a Unix file are data, as in a here-document, and so they stay."""
    if b"\n" not in content:
        return content.replace(b"\r", b"\n")
    begins_so = content.partition(b"\n")[0].endswith(b"\r")
    if begins_so or 2 * content.count(b"\r\n") >= content.count(b"\n"):
        return content.replace(b"\r\n", b"\n")
    return content
