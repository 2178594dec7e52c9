"""The queue as the master's child process. Its channel is the descriptor that it is given."""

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
from runrig._internal.queue.service import QueueService


class _ToMastersLog(logging.Handler):
    """Sends each log record over the channel, from any thread."""

    def __init__(self, service: QueueService) -> None:
        super().__init__()
        self._channel, self._loop = service.channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        message = channel.Log(record.levelno, record.name, self.format(record), fields_of(record))
        self._loop.call_soon_threadsafe(self._channel.send, message)


def _crash(error: object) -> None:
    """Exit, so that the master starts a new queue. Memory may be wrong, and the store is not."""
    if isinstance(error, BaseException):
        traceback.print_exception(error)
    else:
        print(f"The job queue has failed: {error}", file=sys.stderr, flush=True)
    os._exit(1)


def _on_loop_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if not isinstance(error := context.get("exception"), ConnectionError):
        _crash(error or context["message"])


async def _main(descriptor: int) -> None:
    service = QueueService()
    asyncio.get_running_loop().set_exception_handler(_on_loop_error)
    threading.excepthook = lambda failure: _crash(failure.exc_value)
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_ToMastersLog(service)])
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    await service.serve(socket.socket(fileno=descriptor))
    os._exit(0)  # No thread may go on to write the history or an upload.


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1])))
