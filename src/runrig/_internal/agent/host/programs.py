"""Running a helper program, such as skopeo or a CNI plugin."""

import asyncio
import contextlib
import os
import resource
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_LONGEST_CAUSE = 600


class CompletedProgram(NamedTuple):
    status: int
    output: bytes
    errors: bytes

    @property
    def cause(self) -> str:
        """The last that it said, which is how programs say why they failed."""
        lines = (self.errors or self.output).decode(errors="replace").strip().splitlines()
        return lines[-1][-_LONGEST_CAUSE:] if lines else f"it ended with status {self.status}"


async def run(
    command: Sequence[str | os.PathLike[str]],
    *,
    seconds: float,
    given: bytes = b"",
    variables: Mapping[str, str] | None = None,
    directory: os.PathLike[str] | None = None,
    largest_file: int | None = None,
) -> CompletedProgram:
    """It is killed if this is cancelled, or takes longer than `seconds`."""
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
        if largest_file:
            with contextlib.suppress(OSError, ValueError):
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (largest_file, largest_file))
        output, errors = await asyncio.wait_for(process.communicate(given or None), seconds)
        return CompletedProgram(await process.wait(), output, errors)
    except TimeoutError:
        return CompletedProgram(-1, b"", f"it took more than {seconds:g} seconds".encode())
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
