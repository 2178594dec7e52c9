"""A real supervisor, with the test as its agent."""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

import runrig
from runrig._internal.agent.containerizer.launches import LaunchRecord, start_order
from runrig._internal.agent.containerizer.supervisor_client import PROGRAM, reports_on
from runrig._internal.agent.host.users import Account
from runrig._internal.agent.isolators import job_launch
from runrig._internal.base.framing import frame
from runrig._internal.resources import Resources
from runrig._internal.supervisor import messages, protocol
from runrig.wire import mesos
from tests.support.waiting import DEADLINE, eventually

NOTHING = Resources({})
AS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
PYTHON = f"{sys.executable} -IS"


def nobody():
    entry = pwd.getpwnam("nobody")
    return Account(entry.pw_uid, entry.pw_gid, [])


def until_there(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


class Task:
    """Its working directory is `home`, which all tasks of its supervisor share."""

    def __init__(self, supervisor, name, sandbox):
        self._supervisor, self.name, self.sandbox = supervisor, name, sandbox

    def order(self, kind, *fields):
        self._supervisor.send(kind(self.name, *fields))

    def report(self, kind):
        """The next of this class."""
        return self._supervisor.report(self.name, kind)

    def end(self):
        return self.report(messages.ContainerEnded)

    def log(self, stream="stdout"):
        return (self.sandbox / stream).read_text()

    def says(self, text):
        eventually(lambda: text in self.log())


class Supervisor:
    def __init__(self, root, *prefix):
        """`prefix` is a command that runs it."""
        self.root, self.home, self._prefix = root, root / "home", prefix
        for directory in (self.home, root / "own"):
            directory.mkdir()
        self.home.chmod(0o777)
        self.start()

    def start(self):
        self._line, theirs = socket.socketpair()
        source = Path(runrig.__file__).parents[1]
        with theirs:
            self.process = subprocess.Popen(
                [*self._prefix, sys.executable, "-IS", "-c", PROGRAM, source],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                cwd=self.root / "own",
                env={"MESOS_SANDBOX": f"{self.root}/"},
            )
        self._line.settimeout(DEADLINE)
        self._reader = self._line.makefile("rb")
        hello = self._receive()
        self._reports = hello.ended + [each for item in hello.running for each in reports_on(item)]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.close()
        self._line.close()

    def close(self):
        self.kill()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("MESOS_SANDBOX", "").startswith(f"{self.root}/"):
                    process.send_signal(signal.SIGKILL)

    def relays(self):
        children = psutil.Process(self.process.pid).children()
        with contextlib.suppress(psutil.NoSuchProcess):
            return [child for child in children if child.name() == "task-log-relay"]

    def send(self, order):
        self._line.sendall(frame(protocol.encode(order)))

    def report(self, name, kind):
        while not (found := [r for r in self._reports if r.id == name and type(r) is kind]):
            self._reports.append(self._receive())
        self._reports.remove(found[0])
        return found[0]

    def write(self, name, content, mode=0o755):
        path = self.home / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)

    def sh(self, script, **options):
        return self.launch("sh", "-c", script, **options)

    def launch(self, *words, account=None, terminal=False, sandbox=None, key="1-a", **fields):
        """`fields` are those of `JobInfo`."""
        name, job = uuid.uuid4().hex, mesos.JobInfo(key, **fields)
        sandbox = sandbox or self.root / name
        sandbox.mkdir(exist_ok=True)
        for path in (sandbox / "stdout", sandbox / "stderr", sandbox):
            path.touch()
            if account:
                os.chown(path, account.uid, account.gid)
        command = mesos.CommandInfo(arguments=words, working_directory=str(self.home))
        launch = LaunchRecord(
            id=name,
            kind="task",
            sandbox=str(sandbox),
            account=account,
            command=command,
            resources=NOTHING,
            terminal=terminal,
            job=job,
            program=words[0],
            arguments=words,
            environment={"PATH": "/usr/bin:/bin", "MESOS_SANDBOX": str(sandbox)},
        )
        job_launch.settle(launch, job)
        self.send(start_order(launch))
        return Task(self, name, sandbox)

    def _receive(self):
        return protocol.decode(self._reader.read(int.from_bytes(self._reader.read(4))))


@contextlib.contextmanager
def supervised(*prefix):
    """In a directory that other users can pass through."""
    root = Path(tempfile.mkdtemp(prefix="runrig-test-"))
    root.chmod(0o711)
    try:
        with contextlib.closing(Supervisor(root, *prefix)) as supervisor:
            yield supervisor
    finally:
        shutil.rmtree(root, ignore_errors=True)
