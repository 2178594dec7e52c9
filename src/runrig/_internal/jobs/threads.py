"""The variables that tell a task's libraries how many of the machine's CPUs are its own.

Without them, libraries start a thread for each CPU of the machine. `torchrun` complicates that: it
starts several processes, and hands each of them OMP_NUM_THREADS unchanged. So the command and its
script are searched for that count, as far as can be told without running a shell.
"""

import functools
import math
import re
from collections.abc import Mapping, Sequence

_PROCESSES = "PET_NPROC_PER_NODE"  # The default of torchrun's --nproc-per-node.
_TORCHRUN = re.compile(r"\btorchrun\b|\btorch\.distributed\.(?:run|launch)\b")
_COUNT = re.compile(rf"(?:--nproc[-_a-z]{{0,9}}|\b{_PROCESSES}(?==))[\s=,\"'\\]+([^\s,;\"']+)")
_ASSIGNMENT = re.compile(r"\b(\w+)=[\"']?([^\s;\"']+)")
_VARIABLE = re.compile(r"\$\{?(\w+)(?::?[-=](\w+)|\+)?\}?")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_NUMBER = re.compile(r"[0-9]{1,6}")
_SHELL_SCRIPT = re.compile(r"\w\.(?:ba|z)?sh\b|\b(?:ba|z)?sh +[\w./]")
_MOST_COUNTS = 16


def variables(
    arguments: Sequence[str], script: bytes | None, given: Mapping[str, str], cpus: float, gpus: int
) -> dict[str, str]:
    """Return the variables that limit a task's threads.

    `given` are its other variables. With a `script`, the first argument is the script's name.
    """
    whole = math.ceil(cpus)
    processes = _process_count(arguments, script, given, whole, gpus)
    return {
        "OMP_NUM_THREADS": str(max(whole // processes, 1)),
        "PYTHON_CPU_COUNT": str(whole),
        "LOKY_MAX_CPU_COUNT": str(whole),
    }


def _process_count(
    arguments: Sequence[str], script: bytes | None, given: Mapping[str, str], cpus: int, gpus: int
) -> int:
    """Return how many processes torchrun will start, or 1 if the task does not seem to use it."""
    command = " ".join(arguments if script is None else arguments[1:])
    code, calls_it, runs_others = _scan_script(script or b"")
    if not (calls_it or _TORCHRUN.search(command)):
        # It may still be called from a file that the queue has not seen.
        if default := given.get(_PROCESSES):
            return _number(default, cpus, gpus)
        return gpus if gpus and (runs_others or _SHELL_SCRIPT.search(command)) else 1
    counts, assigned = _counts_and_assignments(code)
    known = {**given, **dict(_ASSIGNMENT.findall(command))}
    known |= {str(place): word for place, word in enumerate(arguments)}
    words = [*_COUNT.findall(command), *counts][:_MOST_COUNTS] or [known.get(_PROCESSES, "1")]
    return max(_number(_expand(word, assigned, known), cpus, gpus) for word in words)


@functools.lru_cache(maxsize=32)  # Every task of an array has the same script.
def _scan_script(script: bytes) -> tuple[str, bool, bool]:
    """Return a script's code, whether that calls torchrun, and whether it names a shell script."""
    code = _COMMENT.sub("", script.decode(errors="replace"))
    return code, bool(_TORCHRUN.search(code)), bool(_SHELL_SCRIPT.search(code))


@functools.lru_cache(maxsize=32)
def _counts_and_assignments(code: str) -> tuple[list[str], dict[str, str]]:
    """Return the process counts that a script gives torchrun, and the variables that it sets."""
    return _COUNT.findall(code)[:_MOST_COUNTS], dict(_ASSIGNMENT.findall(code))


def _expand(word: str, assigned: Mapping[str, str], known: Mapping[str, str]) -> str:
    """Expand `$N`, `${N}` and `${N:-4}`, first through the script's own assignments."""
    for values in (assigned, assigned, known, known):
        if match := _VARIABLE.fullmatch(word):
            otherwise = match[2] if values is known else None
            word = values.get(match[1]) or otherwise or word
    return word


def _number(word: str, cpus: int, gpus: int) -> int:
    """Return the count that a word stands for.

    `gpu`, `auto` and what only the shell can work out count as a process for each GPU.
    """
    if _NUMBER.fullmatch(word):
        return max(int(word), 1)
    return max(cpus if word == "cpu" else gpus or cpus, 1)
