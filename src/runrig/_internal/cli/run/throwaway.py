"""`run --local`: a master, an agent and a queue that last for one job."""

import contextlib
import os
import socket
from collections.abc import Iterator

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.commands import bulk_import
from runrig._internal.cli.output import note
from runrig._internal.cli.run.forking import READY, forked
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.jobs.client.specs import Spec
from runrig._internal.jobs.environment import suits_an_image
from runrig._internal.jobs.options.readers import is_utf8
from runrig._internal.net.errors import ClientError

# The agent hands on the whole environment, but the queue would replace these.
_ALSO_SET_BY_THE_QUEUE = (
    "HOME",
    "USER",
    "OMP_NUM_THREADS",
    "CUDA_VISIBLE_DEVICES",
    "PYTHON_CPU_COUNT",
    "LOKY_MAX_CPU_COUNT",
)


def with_whole_environment(spec: Spec) -> Spec:
    """Return the spec with our own values of the variables that the queue would replace."""
    ours = {name: os.environ[name] for name in _ALSO_SET_BY_THE_QUEUE if name in os.environ}
    if "gpus" in spec:
        ours.pop("CUDA_VISIBLE_DEVICES", None)
    passed = {name: value for name, value in ours.items() if is_utf8(value)}
    return spec | {"env": passed | spec.get("env", {})}


@contextlib.contextmanager
def cluster(spec: Spec) -> Iterator[str]:
    """Start the servers in a child process, and give the master's address once its agent is in."""

    def serve(parent: socket.socket) -> None:
        with bulk_import():
            from runrig._internal.cli.run import servers

        servers.serve(parent, _environment(spec))

    with forked(serve) as child:
        with child.makefile(errors="replace") as news:
            line = news.readline().rstrip("\n")
        if not line.startswith(READY):
            raise CommandError(f"the throwaway cluster did not start: {line or 'it crashed'}")
        yield line.removeprefix(READY)


def rescue_results(queue: QueueClient, job: Document) -> None:
    """Copy what the job's tasks left in $RUNRIG_OUT, which is about to go with the cluster."""
    try:
        attempts = (each for task in queue.tasks(job["id"]) for each in task["attempts"])
        if not any(attempt["result_files"] for attempt in attempts):
            return
        import tempfile

        from runrig.jobs._client import Job

        parent = os.curdir if os.access(os.curdir, os.W_OK) else None
        directory = tempfile.mkdtemp(prefix="runrig-results-", dir=parent)
        note(f"runrig run: $RUNRIG_OUT is copied to {directory}; --results DIR chooses the place")
        Job(queue, job).get(directory)
    except (ClientError, OSError) as error:
        problem = f"results in $RUNRIG_OUT are lost with the throwaway cluster: {error}"
        raise CommandError(f"{problem}; --results DIR keeps them") from None


def _environment(spec: Spec) -> dict[str, str]:
    """Return our environment, less what names a place or a job that is not the task's."""
    wrong = {"TMPDIR", "PWD"} if spec.keys() & {"cwd", "send", "image"} else {"TMPDIR"}
    return {
        name: value
        for name, value in os.environ.items()
        if name not in wrong and not name.startswith(("RUNRIG_", "MESOS_"))
        if "image" not in spec or suits_an_image(name)
    }
