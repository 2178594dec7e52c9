"""Copying an attempt's $RUNRIG_OUT to this machine."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from runrig._discovery.errors import Refused
from runrig.jobs._client.sandbox import OutFile, Sandbox


def collect(
    sandbox: Sandbox, destination: Path, advance: Callable[[int], object]
) -> tuple[list[OutFile], list[str]]:
    """The files that were copied, and a line for each that was not, such as a pipe.

    A link to a file in the sandbox becomes a copy of it, so nothing leads out of `destination`.
    """
    files = list(sandbox.out_files())
    destination.mkdir(parents=True, exist_ok=True)
    copied, problems = [], []
    for file in files:
        if file.mode.startswith("d"):
            (destination / file.path).mkdir(exist_ok=True)
            continue
        try:
            _copy(sandbox, file, destination / file.path, advance)
            copied.append(file)
        except Refused as error:
            problems.append(f"{file.path} was not copied: {error}")
    return copied, problems


def _copy(sandbox: Sandbox, file: OutFile, path: Path, advance: Callable[[int], object]) -> None:
    """An interrupted copy never looks like a whole one."""
    draft = path.with_name(f".runrig-{os.urandom(8).hex()}")
    mode = 0o777 if file.mode.startswith("-") and file.mode[3] in "xs" else 0o666

    def write(slices: Iterator[bytes]) -> None:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as output:
            for data in slices:
                advance(output.write(data))

    try:
        sandbox.download(file, write)
        os.utime(draft, (file.modified_at, file.modified_at))
        draft.replace(path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            draft.unlink()
