"""Usage: crash_in_launch.py STEP COMMAND FLAGS...

Runs `runrig COMMAND FLAGS...`, which kills itself just after one step of launching a task.
"""

import os
import runpy
import signal
import sys

from runrig._internal.agent.containerizer.containerizer import Containerizer
from runrig._internal.agent.containerizer.launches import LaunchBuilder
from runrig._internal.agent.containerizer.supervisor_client import SupervisorClient
from runrig._internal.store.sqlite import SqliteStore

STEPS = {
    "recorded": (SqliteStore, "commit", lambda _, writes: any("task/" in key for key in writes)),
    "sandbox": (LaunchBuilder, "make_sandbox", lambda *_: True),
    "ordered": (SupervisorClient, "start", lambda *_: True),
    "started": (Containerizer, "_on_started", lambda *_: True),
}


def arm(owner, name, is_the_step):
    original = getattr(owner, name)

    def fatal(*arguments):
        result = original(*arguments)
        return os.kill(os.getpid(), signal.SIGKILL) if is_the_step(*arguments) else result

    setattr(owner, name, fatal)


if __name__ == "__main__":
    arm(*STEPS[sys.argv.pop(1)])
    runpy.run_module("runrig", run_name="__main__")
