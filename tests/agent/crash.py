"""Usage: crash.py STEP MOMENT COMMAND FLAGS...

Runs `runrig COMMAND FLAGS...`, which kills itself before or after one step of an operation.
"""

import os
import runpy
import signal
import sys

from runrig._internal.agent.storage.volumes import DirectoryVolumes
from runrig._internal.net.link.dialer import Dialer
from runrig._internal.net.link.messages import OperationUpdate
from runrig._internal.store.sqlite import SqliteStore

STEPS = {
    "resize": (DirectoryVolumes, "resize", lambda *_: True),
    "erase": (DirectoryVolumes, "erase", lambda *_: True),
    "commit": (
        SqliteStore,
        "commit",
        lambda _, writes: "total" in writes and "declared" not in writes,
    ),
    "report": (Dialer, "_flush", lambda it: OperationUpdate in map(type, it._outbox)),
}


def arm(step, moment):
    owner, name, is_the_step = STEPS[step]
    original = getattr(owner, name)

    def fatal(*arguments):
        if not is_the_step(*arguments):
            return original(*arguments)
        if moment == "after":
            original(*arguments)
        return os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, fatal)


if __name__ == "__main__":
    arm(sys.argv.pop(1), sys.argv.pop(1))
    runpy.run_module("runrig", run_name="__main__")
