"""The queue as the master's child process. Its link is the descriptor that it is given."""

import asyncio
import gc
import logging
import os
import socket
import sys
import threading
import traceback
from typing import Any

import uvloop

from runrig._internal.base.logs import fields_of
from runrig._internal.queue import channel
from runrig._internal.queue.service import Service


class _ToMastersLog(logging.Handler):
    def __init__(self, service: Service) -> None:
        super().__init__()
        self._link, self._loop = service.link, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        message = channel.Log(record.levelno, record.name, self.format(record), fields_of(record))
        self._loop.call_soon_threadsafe(self._link.send, message)


def _crash(error: object) -> None:
    """Memory may now be wrong, and the store is not, so the master is to start a new queue."""
    if isinstance(error, BaseException):
        traceback.print_exception(error)
    else:
        print(f"The job queue has failed: {error}", file=sys.stderr, flush=True)
    os._exit(1)


def _on_loop_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(error := context.get("exception"), ConnectionError):
        _crash(error or context["message"])


async def _main(descriptor: int) -> None:
    service = Service()
    asyncio.get_running_loop().set_exception_handler(_on_loop_error)
    threading.excepthook = lambda failure: _crash(failure.exc_value)
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_ToMastersLog(service)])
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    await service.serve(socket.socket(fileno=descriptor))
    os._exit(0)  # No thread may go on to make a call.


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1])))
