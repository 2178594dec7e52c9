"""Tasks and executors that a test can watch and steer."""

import json
import shlex
import sys
from pathlib import Path

from tests.support.builders import b64, ident, scalars, serial
from tests.support.waiting import eventually


class Job:
    """A shell command that runs until `finish()`."""

    def __init__(self, folder):
        self._pid, self._gate = (folder / f"job-{next(serial)}" for _ in range(2))
        self.command = f"echo $$ > {self._pid}; until [ -e {self._gate} ]; do sleep 0.1; done"

    def pid(self):
        """Wait for the command to have begun; return its pid."""
        return int(eventually(lambda: self._pid.exists() and self._pid.read_text()))

    def alive(self):
        return running(self.pid())

    def finish(self):
        self._gate.touch()


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


class Executor:
    """The custom executor in executor.py. Extra keyword arguments are ExecutorInfo fields."""

    def __init__(self, framework, *options, **fields):
        self.framework, self.id = framework, f"executor-{next(serial)}"
        self._journal = framework.master.cluster.root / f"{self.id}.jsonl"
        self._journal.touch()
        script = Path(__file__).with_name("executor.py")
        argv = [sys.executable, str(script), str(self._journal), *options]
        self.info = {
            "executor_id": ident(self.id),
            "framework_id": ident(framework.id),
            "command": {"value": "exec " + shlex.join(argv)},
            "resources": scalars(cpus=0.25, mem=32),
        } | fields

    def start(self, **fields):
        """Run a task under this executor; return the task's id once it is running."""
        offer = self.framework.offer(cpus=1, mem=128)
        self.address = {"agent_id": ident(offer.agent_id), "executor_id": ident(self.id)}
        return self.framework.start(None, offer=offer, executor=self.info, **fields)

    def tell(self, data):
        self.framework.send("MESSAGE", data=b64(data), **self.address)

    def events(self, kind):
        """The events of one type the executor has received so far."""
        lines = self._journal.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["type"] == kind]

    def wait(self, kind):
        """The body of the first event of a type. STARTED holds the pid and environment."""
        return eventually(lambda: self.events(kind))[0].get(kind.lower(), {})

    def alive(self):
        return running(self.wait("STARTED")["pid"])
