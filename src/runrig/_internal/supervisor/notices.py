"""Sending a job's notice signal to just those of its processes that are ready for it.

The signal would kill any other. A handler proves little by itself: shells and launchers catch
signals only to tidy up and die, or to pass them on to processes that would die of them. So a shell
counts only with a trap for that signal, and a known launcher never. Finding out reads the memory of
processes, which can block, so `offer` runs in a helper of its own.
"""

from __future__ import annotations

import os
import re
import signal
import struct
import time
from contextlib import suppress

from runrig._internal.base.backoff import Backoff
from runrig._internal.supervisor.linux.processes import (
    parent_of,
    read_proc,
    send_signal,
    start_time_of,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

TITLE = "task-notice"

_LONGEST_OFFER_SECONDS = 600.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_FORK_TO_EXEC_SECONDS = 0.04  # Between fork and exec, a process still has its parent's handlers.
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")

_SHELL = re.compile(r"(a|da|r?ba|z|m?k|t?c|fi)?sh(93)?")
_LAUNCHERS = """
    timeout xargs parallel make ninja sudo su runuser tini dumb-init runc uv uvx conda mamba
    micromamba pixi poetry npm npx torchrun torch.distributed.run torch.distributed.launch
    accelerate deepspeed deepspeed.launcher.launch horovodrun mpirun mpiexec mpiexec.hydra
    hydra_pmi_proxy orterun prterun srun
"""
_INTERPRETER = re.compile(r"(python|pypy|perl|node)[0-9.]*")
_DATA_WORKER = b"pt_data_worker\n"  # PyTorch's. Its own handler of SIGTERM ends it.
_RT_SIGTIMEDWAIT = {"x86_64": 128, "ppc64le": 176, "s390x": 177}.get(os.uname().machine, 137)
_SCRIPT_DESCRIPTORS = (255, 10, 11)  # Where bash, and the other shells, keep their script open.
_LONGEST_SCRIPT = 2**20
_AT_ENTRY, _SHT_DYNSYM, _SIG_IGN = 9, 11, 1


def offer(number: int, seconds: float | None, processes: Callable[[], list[int]]) -> None:
    """Signal each process once, when it is ready, since a program takes a while to start.

    What a process starts after it has had the signal is its answer, and is left alone.
    `seconds` is how long the notice stands, and `processes` lists parents before their children.
    """
    offered = _LONGEST_OFFER_SECONDS if seconds is None else min(seconds, _LONGEST_OFFER_SECONDS)
    deadline = time.monotonic() + max(offered, _LONGEST_PAUSE)
    backoff = Backoff(_SHORTEST_PAUSE, _LONGEST_PAUSE, factor=1.2)
    told: dict[tuple[int, int], float] = {}  # When each was signalled, by pid and start.
    while time.monotonic() < deadline and (members := processes()):
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        known_since: dict[int | None, float] = {}  # When it, or one above it, was first told.
        ready = []
        for pid in members:
            if (start_time := start_time_of(pid)) is None:
                continue
            above, started = known_since.get(parent_of(pid), now), start_time / _TICKS_A_SECOND
            known_since[pid] = min(above, told.get((pid, start_time), above))
            is_due = (pid, start_time) not in told and started < min(
                above, now - _FORK_TO_EXEC_SECONDS
            )
            if is_due and is_ready_for(pid, number):
                ready.append((pid, start_time))
        for pid, start_time in reversed(ready):  # A shell may exit at once, and orphan the rest.
            if start_time_of(pid) == start_time:
                send_signal(pid, number)
                told[pid, start_time] = now - 1 / _TICKS_A_SECOND
        time.sleep(backoff.next_delay())


def has_handler(pid: int, number: int) -> bool:
    """Return whether a process catches the signal."""
    return _has(_mask(read_proc(pid, "status"), b"SigCgt"), number)


def is_ready_for(pid: int, number: int) -> bool:
    """Return whether a process has asked for the signal. This can block."""
    words = [os.fsdecode(word) for word in read_proc(pid, "cmdline").split(b"\0")]
    name = os.path.basename(words[0]).lstrip("-")
    if _SHELL.fullmatch(name):
        return _has_trap(pid, words, number)
    if _INTERPRETER.fullmatch(name):
        name = os.path.basename(next((word for word in words[1:] if word[:1] != "-"), ""))
    is_data_worker = number == signal.SIGTERM and read_proc(pid, "comm") == _DATA_WORKER
    if name in _LAUNCHERS.split() or is_data_worker:
        return False
    return has_handler(pid, number) or _awaits(pid, number)


def _has_trap(pid: int, words: list[str], number: int) -> bool:
    """Return whether a shell, with this command line, has a trap for the signal."""
    caught = _mask(read_proc(pid, "status"), b"SigCgt")
    if not _has(caught, number):
        return False
    # Every shell catches SIGINT, zsh also SIGHUP, and bash all that could end it once it has a
    # trap on EXIT.
    if number not in (signal.SIGINT, signal.SIGHUP) and not _has(caught, signal.SIGBUS):
        return True
    with suppress(OSError, LookupError, ValueError, struct.error):
        return _bash_trap(pid, number) > _SIG_IGN
    return _script_sets_trap(pid, words, number)


def _bash_trap(pid: int, number: int) -> int:
    """Return the signal's entry in `trap_list`, which bash exports for its loadable builtins."""
    with open(f"/proc/{pid}/exe", "rb") as file:
        program = file.read()
    if program[4:5] != b"\x02":
        raise ValueError("not a 64-bit program")
    entry, start, size, count = struct.unpack_from("=24xQ8xQ10xHH", program)
    sections = [struct.unpack_from("=4xI16xQQI", program, start + n * size) for n in range(count)]
    offset, length, link = {kind: rest for kind, *rest in sections}[_SHT_DYNSYM]
    symbols = struct.iter_unpack("=I4xQ8x", program[offset : offset + length])
    names = sections[link][1]
    (address,) = (at for name, at in symbols if program.startswith(b"trap_list\0", names + name))
    shift = dict(struct.iter_unpack("=QQ", read_proc(pid, "auxv")))[_AT_ENTRY] - entry
    return _word_at(pid, shift + address + 8 * number)


def _script_sets_trap(pid: int, words: list[str], number: int) -> bool:
    """Return whether the text of a shell's command line or script has a trap for the signal."""
    texts = [os.fsencode("\n".join(words))]
    for descriptor in _SCRIPT_DESCRIPTORS:
        if os.path.isfile(path := f"/proc/{pid}/fd/{descriptor}"):
            with suppress(OSError), open(path, "rb") as file:
                texts.append(file.read(_LONGEST_SCRIPT))
    names = [str(number), *(known.name[3:] for known in signal.Signals if known == number)]
    action = r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|[^\s'"-]\S*)"""
    trap = (
        rf"^[^#\n]*\btrap\s+(?:--\s+)?{action}(?:[ \t]+\w+)*[ \t]+(?:SIG)?(?:{'|'.join(names)})\b"
    )
    return any(re.search(trap.encode(), text, re.MULTILINE | re.IGNORECASE) for text in texts)


def _awaits(pid: int, number: int) -> bool:
    """Return whether a process takes the signal with `sigwait` or `signalfd`, or has put it off."""
    if _is_in_sigwait(pid, str(pid), number):
        return True
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    waiting = {thread for thread in threads if _is_in_sigwait(pid, thread, number)}
    masks = [
        _mask(read_proc(pid, f"task/{thread}/status"), b"SigBlk")
        for thread in threads
        if thread not in waiting
    ]
    if not all(_has(mask, number) for mask in masks):
        return False
    # A process blocks every signal for a moment as it starts another.
    blocks_all = all(_has(mask, signal.SIGBUS) for mask in masks)
    return bool(waiting) or not blocks_all or _has_signalfd(pid, number)


def _is_in_sigwait(pid: int, thread: str, number: int) -> bool:
    """Return whether a thread waits for the signal, which is not shown as blocked meanwhile."""
    call = read_proc(pid, f"task/{thread}/syscall").split()
    if call[:1] == [b"%d" % _RT_SIGTIMEDWAIT]:
        with suppress(OSError, OverflowError, struct.error):
            return _has(_word_at(pid, int(call[1], 16)), number)
    return False


def _has_signalfd(pid: int, number: int) -> bool:
    with suppress(OSError):
        details = (read_proc(pid, f"fdinfo/{name}") for name in os.listdir(f"/proc/{pid}/fd"))
        return any(_has(_mask(detail, b"sigmask"), number) for detail in details)
    return False


def _word_at(pid: int, address: int) -> int:
    with open(f"/proc/{pid}/mem", "rb", 0) as memory:
        return int(struct.unpack("=Q", os.pread(memory.fileno(), 8, address))[0])


def _mask(status: bytes, field: bytes) -> int:
    """Return a set of signals from a file of /proc, as bits."""
    return int(status.partition(b"\n%b:\t" % field)[2].partition(b"\n")[0] or b"0", 16)


def _has(mask: int, number: int) -> bool:
    return bool(mask >> (number - 1) & 1)
