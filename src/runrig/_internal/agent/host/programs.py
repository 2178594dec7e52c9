"""Running other programs: tools such as skopeo or a CNI plugin, and the agent's own workers.

A worker is a module of Runrig that runs as a process of its own, because it must be another user,
or can hang in the kernel where a thread could never be given up.
"""

import asyncio
import contextlib
import os
import resource
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_MAX_CAUSE_LENGTH = 600


class CompletedProgram(NamedTuple):
    """The exit status and the output of a program that has ended."""

    status: int
    stdout: bytes
    stderr: bytes
    timed_out: bool = False  # It was killed for taking too long, and `stderr` says so.

    @property
    def cause(self) -> str:
        """The last line that it printed, which is where programs say why they failed."""
        lines = (self.stderr or self.stdout).decode(errors="replace").strip().splitlines()
        return lines[-1][-_MAX_CAUSE_LENGTH:] if lines else f"it ended with status {self.status}"


async def run(
    command: Sequence[str | os.PathLike[str]],
    *,
    timeout: float,
    stdin: bytes = b"",
    variables: Mapping[str, str] | None = None,
    directory: os.PathLike[str] | None = None,
    max_file_bytes: int | None = None,
) -> CompletedProgram:
    """Run a program to its end. It is killed after `timeout` seconds, or if this is cancelled."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        cwd=directory,
        env={**os.environ, **(variables or {})},
    )
    try:
        if max_file_bytes:
            with contextlib.suppress(OSError, ValueError):
                limits = (max_file_bytes, max_file_bytes)
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
        stdout, stderr = await asyncio.wait_for(process.communicate(stdin or None), timeout)
        return CompletedProgram(await process.wait(), stdout, stderr)
    except TimeoutError:
        return timed_out(f"it took more than {timeout:g} seconds")
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


def timed_out(cause: str) -> CompletedProgram:
    """Return the result of a program that was given up."""
    return CompletedProgram(-1, b"", cause.encode(), timed_out=True)


def worker_command(module: str, *arguments: str) -> list[str]:
    """Return the command line of a worker. It ignores the current directory and the locale."""
    return [sys.executable, "-P", "-X", "utf8", "-m", module, *arguments]


async def start_worker(module: str, *arguments: str, **options: Any) -> asyncio.subprocess.Process:
    """Start a worker in a session of its own. `options` are those of `create_subprocess_exec`."""
    command = worker_command(module, *arguments)
    return await asyncio.create_subprocess_exec(*command, start_new_session=True, **options)
