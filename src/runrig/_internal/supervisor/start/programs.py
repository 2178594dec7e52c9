"""Finding a job's program, and saying why it cannot start.

The kernel gives "No such file or directory" for half a dozen causes, most of them about a file
that plainly exists. This runs as the task's user, in its working directory and under its root.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
from contextlib import suppress

from runrig._internal.supervisor.linux.privileges import StartFailure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

NOT_FOUND, NOT_RUNNABLE = 127, 126  # As a shell has them.

_HEAD_BYTES = 4096
_BOM = b"\xef\xbb\xbf"
_CRLF = "it has Windows (CRLF) line ends; convert it with dos2unix"
_SHELL_SIGNS = frozenset(" \t\n|&;<>$*`")
_PT_INTERP = 3


def interpreter_line(script: bytes) -> list[str]:
    """Return the program in a script's #! line and its argument, as the kernel splits them."""
    if not script.startswith(b"#!"):
        return []
    line = script[2:_HEAD_BYTES].partition(b"\n")[0].partition(b"\0")[0].strip(b" \t")
    program = line.replace(b"\t", b" ").partition(b" ")[0]
    return [os.fsdecode(word) for word in (program, line[len(program) :].lstrip(b" \t")) if word]


def find(program: str, search_path: str) -> str:
    """Return the path of a file that may be executed, or raise `StartFailure`."""
    if "/" in program:
        if not _is_executable(program):
            _explain_file(program, program)
        return program
    paths = [f"{place or '.'}/{program}" for place in search_path.split(":")] if program else []
    for path in paths:
        if _is_executable(path):
            return path
    if os.path.isfile(program):
        also = "" if _is_executable(program) else ", and give it execute permission with chmod +x"
        cause = f"it is in the working directory, which is not on PATH; write ./{program[:200]}"
        raise _refusal(program, cause + also, NOT_FOUND)
    for path in paths:
        if os.path.isfile(path) or os.path.islink(path):
            _explain_file(program, path)
    if os.path.isdir(program):
        raise _refusal(program, "it is a directory")
    raise _refusal(program, _absence(program) or "No such file or directory on PATH", NOT_FOUND)


def check_script(name: str, script: bytes, search_path: str) -> None:
    """Refuse a stored script that cannot work. We run its interpreter, so it needs no #! line."""
    if not script.startswith(b"#!") and script.partition(b"\n")[0].endswith(b"\r"):
        raise _refusal(name, _CRLF)
    _check_first_line(name, script, search_path)


def check_start(program: str, path: str, search_path: str) -> None:
    """Refuse a script whose #! line cannot work. That of `env` would start, and then fail."""
    with suppress(OSError):
        _check_first_line(program, _head_of(path), search_path)


def check_format(program: str, path: str) -> None:
    """Refuse a file that the kernel could not run, for want of a loader or of a #! line."""
    with suppress(OSError, struct.error):
        head = _head_of(path)
        if head.startswith(b"\x7fELF"):
            if (loader := _loader_of(path, head)) and not os.path.exists(loader):
                cause = f"it needs the loader {loader[:200]!r}, which is missing"
                raise _refusal(program, f"{cause}; it was built for another system")
        elif not interpreter_line(head) and b"\0" not in head:
            raise _refusal(
                program, "it has no #! line to name its interpreter; add one, as in #!/bin/sh"
            )


def explain(program: str, path: str, error: OSError) -> NoReturn:
    """Raise a `StartFailure` that says why `execve` failed."""
    if error.errno in (errno.ENOENT, errno.ENOEXEC):
        check_format(program, path)
    if error.errno == errno.ENOEXEC:
        cause = "Exec format error; it is no program for this kind of machine"
    else:
        cause = str(error.strerror)
    raise _refusal(program, cause, number=error.errno)


def _check_first_line(name: str, head: bytes, search_path: str) -> None:
    """Raise `StartFailure` if a script's #! line cannot work."""
    if head.startswith(_BOM + b"#!"):
        raise _refusal(
            name, "a byte order mark (BOM) comes before its #! line; save it without one"
        )
    if not (words := interpreter_line(head)):
        return
    interpreter, is_env = words[0], os.path.basename(words[0]) == "env"
    looked_up = words[1] if is_env and words[1:] and not words[1].startswith("-") else ""
    if head.partition(b"\n")[0].endswith(b"\r") and not (
        words[1:] and ("perl" in interpreter or (is_env and not looked_up))  # These can bear it.
    ):
        raise _refusal(name, _CRLF)
    if not os.path.exists(interpreter):
        raise _refusal(name, f"the interpreter {interpreter[:200]!r} in its #! line does not exist")
    if not _is_executable(interpreter):
        raise _refusal(
            name, f"the interpreter {interpreter[:200]!r} in its #! line is not executable"
        )
    if looked_up and not {"/", "="} & set(looked_up):
        places = search_path.split(":")
        if not any(_is_executable(f"{place or '.'}/{looked_up}") for place in places):
            hint = "; to give it arguments, use env -S" if " " in looked_up else ""
            cause = f"the interpreter {looked_up[:200]!r} in its #! line is not on PATH{hint}"
            raise _refusal(name, cause, NOT_FOUND)


def _explain_file(program: str, path: str) -> NoReturn:
    """Raise a `StartFailure` that says why this path cannot be executed."""
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        failure = _unreachable(program, path, error)
        failure.errno = error.errno
        raise failure from None
    if not stat.S_ISREG(mode):
        raise _refusal(
            program, "it is a directory" if stat.S_ISDIR(mode) else "it is not a plain file"
        )
    if mode & 0o111 and os.statvfs(path).f_flag & os.ST_NOEXEC:
        raise _refusal(program, "Permission denied: its file system is mounted noexec")
    cause = f"Permission denied: it lacks execute permission; run chmod +x {path[:200]}"
    raise _refusal(program, cause)


def _unreachable(program: str, path: str, error: OSError) -> StartFailure:
    if isinstance(error, PermissionError):
        return _refusal(program, "Permission denied: its user may not enter a directory above it")
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        return _refusal(program, str(error.strerror))
    if os.path.islink(path):
        cause = f"it is a link to {os.readlink(path)[:200]!r}, which does not exist"
        return _refusal(program, cause, NOT_FOUND)
    return _refusal(program, _absence(program) or str(error.strerror), NOT_FOUND)


def _absence(program: str) -> str | None:
    """Return the cause of a missing program if its name is meant for a shell, or else None."""
    if _SHELL_SIGNS.isdisjoint(program) and "=" not in program and not program.startswith("~"):
        return None
    return "No such file or directory; no shell reads the command, so use sh -c '...' for that"


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK, effective_ids=True) and os.path.isfile(path)


def _head_of(path: str) -> bytes:
    file = os.open(path, os.O_RDONLY)
    try:
        return os.read(file, _HEAD_BYTES)
    finally:
        os.close(file)


def _loader_of(path: str, head: bytes) -> str | None:
    """Return the dynamic loader that an ELF file names, if any."""
    order, is_wide = "<" if head[5:6] == b"\x01" else ">", head[4:5] == b"\x02"
    start, size, count = struct.unpack_from(order + ("32xQ14xHH" if is_wide else "28xI10xHH"), head)
    segment = struct.Struct(order + ("I4xQ16xQ" if is_wide else "II8xI"))
    for index in range(count):
        kind, offset, length = segment.unpack_from(head, start + index * size)
        if kind == _PT_INTERP:
            with open(path, "rb", 0) as file:
                name = os.pread(file.fileno(), min(length, _HEAD_BYTES), offset % 2**63)
            return os.fsdecode(name.partition(b"\0")[0])
    return None


def _refusal(
    program: str, cause: str, code: int = NOT_RUNNABLE, number: int | None = None
) -> StartFailure:
    """Return the failure to raise, with a shell's exit `code` and perhaps an errno."""
    return StartFailure(f"Cannot run {program[:200]!r}: {cause}", code, number)
