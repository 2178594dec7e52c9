"""Keeping the core's whitelist equal to the file that `--whitelist` names."""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path

from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_value

_WATCH_SECONDS = 1.0
_log = Logger(__name__)


def watch(path: Path, on_change: Callable[[frozenset[str]], None]) -> asyncio.Task[None]:
    """Report the file's host names now, before returning, and again whenever they change."""
    try:
        hostnames = _read(path)
    except ValueError as error:
        raise StartupError(f"--whitelist: {error}") from None
    _warn_if_empty(hostnames)
    on_change(hostnames)
    return asyncio.create_task(_follow(path, hostnames, on_change))


async def _follow(
    path: Path, hostnames: frozenset[str], on_change: Callable[[frozenset[str]], None]
) -> None:
    problem = None
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        try:
            latest, problem = await asyncio.to_thread(_read, path), None
        except ValueError as error:
            if problem != str(error):  # Warn once for each.
                problem = str(error)
                _log.warning("Keeping the last whitelist: {}", problem)
            continue
        if latest != hostnames:
            _log.info("The whitelist now has {} hosts", len(latest))
            _warn_if_empty(latest)
            hostnames = latest
            on_change(hostnames)


def _read(path: Path) -> frozenset[str]:
    """Return the host names in the file, in lower case, or raise `ValueError`."""
    names = re.findall(r"[^\s,;]+", re.sub("#.*", "", read_value(path)).lower())
    for name in names:
        if not name.isprintable() or name != name.strip("\"'"):
            raise ValueError(
                f"{path} has {name[:60]!r}; write host names without quotes or invisible characters"
            )
    return frozenset(names)


def _warn_if_empty(hostnames: frozenset[str]) -> None:
    if not hostnames:
        _log.warning("The whitelist names no host, so no agent is offered")
