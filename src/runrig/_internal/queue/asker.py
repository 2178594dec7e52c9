"""Putting questions to agents, through the master, without holding up the queue."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor

from runrig._internal.queue.core.model.state import QueueState

# Takes an agent's id, a route and a body, and returns a status and a body. It blocks.
Post = Callable[[str, str, bytes], tuple[int, bytes]]

_MOST_THREADS = 32


class Asker:
    """Each kind of question has its own threads, so that a slow registry holds up no other."""

    def __init__(self, enter: Callable[[], QueueState], post: Post) -> None:
        self._enter, self._post = enter, post
        self._threads = ThreadPoolExecutor(_MOST_THREADS, type(self).__name__)
        self._tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _begin(self, asking: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(asking))
        task.add_done_callback(self._tasks.discard)
        return task
