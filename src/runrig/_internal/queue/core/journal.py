"""The records that are yet to be stored, and what waits for them."""

import math
from collections.abc import Callable

import msgspec

Writes = dict[str, bytes | None]
Answer = Callable[[str | None], None]  # It gets the store's failure, if there is one.

_RETRY_SECONDS = 1.0


class Journal:
    """One commit is under way at a time. What changes meanwhile shares the next."""

    def __init__(self) -> None:
        self.busy = False
        self.failure: str | None = None
        self.retry_at = -math.inf
        self._dirty: dict[str, Callable[[], object] | None] = {}
        self._waiting: list[Callable[[], None]] = []
        self._answers: list[Answer] = []
        self._sent: dict[str, Callable[[], object] | None] = {}
        self._sent_waiting: list[Callable[[], None]] = []
        self._sent_answers: list[Answer] = []

    @property
    def pending(self) -> bool:
        return bool(self._dirty or self._waiting or self._answers)

    def put(self, key: str, record: Callable[[], object]) -> None:
        """`record` is called as the commit begins, so many changes cost one encoding."""
        self._dirty[key] = record

    def delete(self, key: str) -> None:
        self._dirty[key] = None

    def then(self, action: Callable[[], None]) -> None:
        """Once all changes so far are stored, however many tries that takes, and in order."""
        self._waiting.append(action)

    def answer(self, answer: Answer) -> None:
        """Once all changes so far are stored, or the store has failed."""
        self._answers.append(answer)

    def begin(self, now: float) -> Writes | None:
        """What to commit now, if anything. `end` must follow."""
        if self.busy or now < self.retry_at:
            return None
        self._sent, self._dirty = self._dirty, {}
        self._sent_waiting, self._waiting = self._waiting, []
        self._sent_answers, self._answers = self._answers, []
        if not self._sent:
            self.end(None, now)
            return None
        self.busy = True
        encode = msgspec.msgpack.encode
        return {key: encode(record()) if record else None for key, record in self._sent.items()}

    def end(self, failure: str | None, now: float) -> None:
        self.busy, self.failure = False, failure
        waiting, answers = self._sent_waiting, self._sent_answers
        if failure:  # Later changes may build on the failed ones, so they share their fate.
            self.retry_at = now + _RETRY_SECONDS
            self._dirty = self._sent | self._dirty
            self._waiting, waiting = waiting + self._waiting, []
            self._answers, answers = [], answers + self._answers
        self._sent, self._sent_waiting, self._sent_answers = {}, [], []
        for action in waiting:
            action()
        for answer in answers:
            answer(failure)
