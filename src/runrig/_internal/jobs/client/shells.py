"""Recognizing a command that is only a shell or an interpreter, which would read stdin.

A task's stdin is empty, so such a command would do nothing, and succeed.
"""

import os
import re
from collections.abc import Sequence

_SHELLS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "csh", "tcsh", "fish"}
_SHELL_SWITCHES = {"--login", "--norc", "--noprofile", "--posix", "--verbose", "--noediting"}
_SHELL_SWITCHES |= {"--restricted", "--interactive", "--no-rcs", "--no-config"}
# For each interpreter, the options that give it no program.
_INTERPRETERS = {
    "python": "-[bBdEiIOPqRsSuvx]+",
    "pypy": "-[bBdEiIOPqRsSuvx]+",
    "ipython": "-i|--no-banner",
    "perl": "-[wWtT]+",
    "ruby": "-w",
    "node": "-i",
    "julia": "-[iq]|--quiet",
    "lua": "-i",
    "php": "-a",
    "R": "-[qs]|--(vanilla|save|no-save|no-restore|no-echo|quiet|slave)",
}
# These run the rest of their command line. With each are its options that take a value.
_WRAPPERS = {
    "env": ("-u", "--unset", "-C", "--chdir"),
    "nice": ("-n",),
    "nohup": (),
    "exec": (),
    "busybox": (),
}
_STDIN = ("-", "/dev/stdin", "/dev/fd/0")


def bare_program(command: str | Sequence[str]) -> str | None:
    """Return the name of the shell or interpreter, if that is all there is to this command."""
    if isinstance(command, str):
        if set(command.strip()) & set("<|;&$`(\n"):
            return None
        command = ["env", *command.split()]  # As it may begin with assignments.
    if not (words := _unwrapped(list(command))):
        return None
    program = os.path.basename(words[0])
    if program in _SHELLS:
        return program if _shell_reads_stdin(words[1:]) else None
    if (switches := _INTERPRETERS.get(program.rstrip("0123456789."))) is None:
        return None
    operands = (word for word in words[1:] if not re.fullmatch(switches, word))
    return program if next(operands, "-") in _STDIN else None


def _unwrapped(words: list[str]) -> list[str]:
    """Return the command that wrappers such as `env` and `nice` would run."""
    while words and (with_values := _WRAPPERS.get(os.path.basename(words[0]))) is not None:
        del words[0]
        while words and (words[0].startswith("-") or "=" in words[0]):
            del words[: 2 if words[0] in with_values else 1]
    return words


def _shell_reads_stdin(arguments: list[str]) -> bool:
    """Return whether a shell with these arguments would take its commands from stdin."""
    is_told_to = False
    for word in (rest := iter(arguments)):
        if word in ("-", "--"):
            return is_told_to or next(rest, "-") in _STDIN
        if not word.startswith(("-", "+")):
            return is_told_to or word in _STDIN
        if word in ("--rcfile", "--init-file"):
            next(rest, None)
        elif word.startswith("--"):
            if word not in _SHELL_SWITCHES:
                return False
        elif "c" in word:
            return False
        else:
            is_told_to |= "s" in word
            if word.endswith(("o", "O")):
                next(rest, None)
    return True
