"""Ending asyncio tasks."""

import asyncio
from typing import Any


async def cancel_and_wait(*tasks: asyncio.Future[Any] | None, ignore_errors: bool = False) -> None:
    """Cancel the tasks, skipping any None, and return once all of them have ended.

    A task's error is not raised here. asyncio logs it, unless someone else has read it or
    `ignore_errors` is set.
    """
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    if ignore_errors:
        await asyncio.gather(*started, return_exceptions=True)
    elif started:
        await asyncio.wait(started)
