"""A master, an agent and a queue that last for one job."""

import contextlib
import os
import socket
from collections.abc import Iterator

from runrig._cli.arguments import CommandError
from runrig._cli.loading import loading
from runrig._cli.run.forking import READY, forked
from runrig.jobs._client.options import Spec, is_utf8

# The agent hands on the whole environment, but the queue would replace these.
_ALSO_SET_BY_THE_QUEUE = ("HOME", "USER", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")


def with_whole_environment(spec: Spec) -> Spec:
    ours = {name: os.environ[name] for name in _ALSO_SET_BY_THE_QUEUE if name in os.environ}
    if "gpus" in spec:
        ours.pop("CUDA_VISIBLE_DEVICES", None)
    passed = {name: value for name, value in ours.items() if is_utf8(value)}
    return spec | {"env": passed | spec.get("env", {})}


@contextlib.contextmanager
def cluster(spec: Spec) -> Iterator[str]:
    """The master's address, once its agent has joined."""

    def serve(parent: socket.socket) -> None:
        with loading():
            from runrig._cli.run import servers

        servers.serve(parent, _environment(spec))

    with forked(serve) as child:
        with child.makefile(errors="replace") as news:
            line = news.readline().rstrip("\n")
        if not line.startswith(READY):
            raise CommandError(f"the throwaway cluster did not start: {line or 'it crashed'}")
        yield line.removeprefix(READY)


def _environment(spec: Spec) -> dict[str, str]:
    """Less what would mislead the task: a place that it is not in, or a job that it is not."""
    wrong = {"RUNRIG_INDEX", "RUNRIG_ITEM"}
    wrong |= {"PWD"} if spec.keys() & {"cwd", "send", "image"} else set()
    wrong |= {"PATH"} if "image" in spec else set()
    return {name: value for name, value in os.environ.items() if name not in wrong}
