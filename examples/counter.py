"""A task that can be interrupted: python counter.py CHECKPOINT STEPS

It takes ten steps a second, saves its place on notice and on a kill, and resumes there. After a
notice any exit counts as giving way, so it creates $RUNRIG_DONE when it has really finished.
"""

import os
import signal
import sys
import time
from pathlib import Path

# Unlike SIGUSR1, this one does no harm to a process that has yet to set its handlers.
NOTICE = signal.SIGURG


def count(checkpoint: Path, steps: int) -> None:
    received: list[int] = []
    for number in (NOTICE, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    first = int(checkpoint.read_text()) if checkpoint.exists() else 0
    print(f"starting at step {first}", flush=True)
    for done in range(first + 1, steps + 1):
        time.sleep(0.1)
        while received:
            save(checkpoint, done)
            if received.pop() == signal.SIGTERM:
                sys.exit(128 + signal.SIGTERM)
    if marker := os.environ.get("RUNRIG_DONE"):
        Path(marker).touch()
    checkpoint.unlink(missing_ok=True)


def save(checkpoint: Path, done: int) -> None:
    """A kill in the middle leaves the earlier checkpoint whole."""
    draft = checkpoint.with_suffix(".new")
    draft.write_text(str(done))
    draft.replace(checkpoint)
    print(f"saved at step {done}", flush=True)


if __name__ == "__main__":
    count(Path(sys.argv[1]), int(sys.argv[2]))
