"""The order in which tasks are listed. The command line has no time to import `_api` for it."""

from typing import Final

FAILURES_FIRST: Final = ("failed", "running", "waiting", "cancelled", "skipped", "succeeded")
