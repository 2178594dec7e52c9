"""Choosing which tasks get a /dev/shm and IPC objects of their own, without runc.

The kernel frees these when the task's last process ends, and logind's `RemoveIPC=`, which deletes a
user's at a logout, cannot see them. The supervisor makes them.
"""

import os
import re

from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.interface import Isolator, Launch
from runrig._internal.supervisor.start.shared_memory import SHM

_MENTION = re.compile(rf"{SHM}/+[^/\s'\"`:;,&|<>()]+")


class SharedMemoryIsolator(Isolator):
    """Gives a job's task its own /dev/shm, and lists the paths there that it must still see.

    It works only under root: a user would need a user namespace, which breaks `sudo`. It follows
    `NamespaceIsolator`, which provides for a task that has an image.
    """

    def __init__(self, features: Features) -> None:
        self._is_on = os.geteuid() == 0 and features.allows("namespaces/ipc")

    def prepare(self, launch: Launch) -> None:
        if not (self._is_on and (job := launch.job)) or launch.has_image:
            return
        binds = launch.runc.binds if launch.runc else ()
        paths = [
            launch.command.working_directory,
            job.results_path,
            job.stdout_path,
            job.stderr_path,
            *(volume.source for volume in launch.volumes),
            *(source for source, _ in launch.setup.links),
            *(bind.source for bind in binds),
        ]
        script = os.fsdecode(job.script or b"")
        text = " ".join((launch.program, *launch.arguments, *launch.environment.values(), script))
        named = [path for path in paths if isinstance(path, str) and path.startswith("/")]
        launch.setup.own_shm = (*named, *set(_MENTION.findall(text)))
