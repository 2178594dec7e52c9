"""Telling a queue that hangs from one that is busy, by the pings that it leaves unanswered."""

PING_SECONDS = 1.0
_NOTICEABLE_PINGS = 5
_FATAL_PINGS = 30
_LOADED_BYTES_PER_PING = 2**20  # Far less than even a busy machine loads.
_LOADED_RECORDS_PER_PING = 5000
_NOTICEABLE_FAILURES = 4


class QueueWatch:
    """The queue's health. It counts pings, not seconds, so a master's own pause is no outage."""

    def __init__(self) -> None:
        self._unanswered = 0  # Of this queue's.
        self._outage = 0  # Pings since any queue answered, whether or not one was there.
        self._allowance = 0  # More that this queue may miss, while it loads its records.
        self._slow_starts = 0
        self._answers = 0
        self._failures = 0  # In a row, of queues that did not last.

    @property
    def has_answered(self) -> bool:
        return self._answers > 0

    def problem(self) -> str | None:
        """Return what the master's health check is to say of the queue, if it is unwell."""
        if self._failures >= _NOTICEABLE_FAILURES:
            return "The job queue keeps failing, and being started again; the master's log says why"
        if self._outage < _NOTICEABLE_PINGS + self._allowance:
            return None
        remedy = "is being replaced" if self._failures else "will be replaced if that goes on"
        return f"The job queue has not answered for {self._outage} seconds, and {remedy}"

    def started(self, records: int, size: int) -> None:
        """Note that a queue has been given so many records, of so many bytes, to load."""
        loading = records // _LOADED_RECORDS_PER_PING + size // _LOADED_BYTES_PER_PING
        self._unanswered, self._allowance = 0, loading

    def pinged(self) -> bool:
        """Count a ping, and return whether the queue is now to be given up on."""
        self._outage += 1
        self._unanswered += 1
        limit = _FATAL_PINGS
        if not self._answers:  # Each load that was given up on doubles it, so none is too large.
            limit = (limit + self._allowance) << self._slow_starts
        if self._unanswered <= limit:
            return False
        self._slow_starts += not self._answers and self._allowance > 0
        return True

    def missed(self) -> None:
        """Count a ping that was due while no queue was there to take it."""
        self._outage += 1

    def answered(self) -> None:
        self._unanswered = self._outage = self._allowance = self._slow_starts = 0
        self._answers += 1
        if self._answers > _NOTICEABLE_PINGS:
            self._failures = 0

    def ended(self) -> None:
        self._failures += 1
        self._answers = self._allowance = 0
