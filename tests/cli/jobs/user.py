"""Someone who runs jobs from a shell."""

import contextlib
import os
import pty
import select
import subprocess
import termios

import pytest

from tests.cli.operating import Shell
from tests.support.server import RUNRIG
from tests.support.waiting import eventually, settles

SHARED = pytest.mark.xdist_group("job-commands")


def sh(script):
    return "--", "sh", "-c", script


class User(Shell):
    """Commands are the real program. Looking at the queue is a plain request, which is cheaper."""

    def __init__(self, cluster):
        super().__init__(cluster)
        self._server = cluster.master

    def submit(self, *words, **environment):
        (job,) = self.ok("submit", *words, **environment).splitlines()
        return job

    def tasks(self, job):
        return self._server.get("/jobs/tasks", job=job, first=0)["tasks"]

    def jobs(self, **query):
        return self._server.get("/jobs", **query)["jobs"]

    def state(self, job):
        return self._server.get("/jobs/wait", job=job)["state"]

    def until(self, job, state):
        settles(lambda: self.state(job), state)

    def cancel_all(self):
        if jobs := [job["id"] for job in self.jobs(state="waiting,running")]:
            self.ok("cancel", *jobs)


class Terminal:
    """A command whose stdin, stdout and stderr are a terminal."""

    def __init__(self, *words, size=(24, 100)):
        self._screen, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, size)
        self.usual_mode = termios.tcgetattr(self.device)
        self._output = bytearray()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *RUNRIG, *map(str, words)],
            stdin=self.device,
            stdout=self.device,
            stderr=self.device,
        )

    @property
    def text(self):
        while select.select([self._screen], [], [], 0)[0]:
            self._output += os.read(self._screen, 65536)
        return self._output.decode(errors="replace")

    def shows(self, text):
        with contextlib.suppress(AssertionError):
            eventually(lambda: text in self.text)
        assert text in self.text

    def type(self, text):
        os.write(self._screen, text.encode())

    def exit_code(self):
        eventually(lambda: (self.text, self.process.poll())[1] is not None)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._screen)
        os.close(self.device)
