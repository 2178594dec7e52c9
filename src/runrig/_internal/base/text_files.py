"""Reading text files, by one of two policies, whatever the locale.

What a person wrote is UTF-8. A byte order mark is dropped, and CRLF or CR reads as LF, so it does
not matter which editor saved the file. What the kernel wrote may hold any bytes, such as a path's,
and is decoded as file names are, so that it always can be.

The supervisor imports this module, so it imports only `os`.
"""

from __future__ import annotations

import os

USER_ENCODING = "utf-8-sig"  # For a user's text that is not in a plain file.


def read_user_text(
    source: str | os.PathLike[str] | int, most_characters: int = -1, errors: str = "strict"
) -> str:
    """Return the text of a file that a person wrote, or of a descriptor, which is left open.

    Raises OSError, and UnicodeDecodeError unless `errors` names another of Python's handlers.
    """
    is_path = not isinstance(source, int)
    with open(source, encoding=USER_ENCODING, errors=errors, closefd=is_path) as file:
        return file.read(most_characters)


def undecodable_line(text: str) -> int | None:
    """Return the first line that was not UTF-8, in a text that was read with `surrogateescape`."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return text.count("\n", 0, error.start) + 1
    return None


def read_value(path: os.PathLike[str]) -> str:
    """Return a user's file as one value, without the white space around it.

    Raises ValueError, with a message for that user.
    """
    try:
        return read_user_text(path).strip()
    except OSError as error:
        raise ValueError(f"cannot read {path} ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_kernel_text(path: str | os.PathLike[str]) -> str:
    """Return the text of a file under /proc or /sys, or one that we wrote. Raises OSError."""
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
