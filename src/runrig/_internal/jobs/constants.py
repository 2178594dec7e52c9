"""The limits and names that the queue and its clients share.

They are apart from `api.py` because the command line has no time to import msgspec.
"""

from typing import Final

UNFINISHED: Final = ("waiting", "running")
# The order in which states, and the tasks in them, are listed.
FAILURES_FIRST: Final = ("failed", "running", "waiting", "cancelled", "skipped", "succeeded")
EVERY_USER = "*"  # As the owner in a selection.

MAX_TASKS_IN_A_JOB = 1_000_000
MAX_JOBS_IN_A_SUBMISSION = 1000
MAX_PAGE = 1000
MAX_WAIT_SECONDS = 60.0
MAX_SCRIPT_BYTES = 2**20
MAX_UPLOAD_BYTES = 256 * 2**20
MAX_PIECE_BYTES = 8 * 2**20
# The first and last for a gang's MASTER_PORT: below agents' default ports, and the kernel's own.
RENDEZVOUS_PORTS = (20000, 29999)
UPLOAD_ROOT = "work"  # The one directory at the top of an uploaded archive.
