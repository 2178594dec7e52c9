"""A master or agent as a real process."""

import contextlib
import copy
import http.client
import json
import os
import signal
import subprocess
import sys
import urllib.parse

from tests.support.builders import tagged
from tests.support.transport import HOST, OPERATOR, Response, Stream, basic, send
from tests.support.waiting import eventually

RUNRIG = (sys.executable, "-m", "runrig")


def _flag(name, value):
    text = json.dumps(value) if isinstance(value, bool | dict | list) else value
    return f"--{name}={text}"


class Server:
    """A master or agent process. Its port and work directory survive restarts.

    Three of `flags` are not flags: `environment` for the process, and the `auth` (a principal and
    its secret) and `tls` (a context) with which it is spoken to.
    """

    id = None  # an agent's id, once it has registered

    def __init__(self, cluster, name, command, flags):
        self.cluster, self.name, self.command = cluster, name, command
        self.port = cluster.free_port()
        self.work_dir = cluster.root / name
        self.work_dir.mkdir()
        self.log = cluster.root / f"{name}.log"
        self.flags = {"ip": HOST, "port": self.port, "work_dir": self.work_dir} | flags
        self.auth, self.tls = self.flags.pop("auth", None), self.flags.pop("tls", None)
        self.environment = self.flags.pop("environment", {})
        self.hostname = self.flags["hostname"]
        self.process = None

    def spawn(self, **flags):
        self.flags |= flags
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*RUNRIG, self.command, *(_flag(*item) for item in self.flags.items())],
                env=os.environ
                | self.environment
                | {"CONFORMANCE_CLUSTER": f"{self.cluster.root}/"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def start(self, **flags):
        """Start (again), with `flags` changed, and wait until the operator API answers."""
        self.spawn(**flags)
        eventually(self._answers)

    def _answers(self):
        assert self.process.poll() is None, f"{self.name} exited while starting"
        try:
            # An agent may accept no credentials at all, and then it is ready once it says so.
            return self.call("GET_HEALTH").status in ((200,) if self.auth else (200, 401))
        except (OSError, http.client.HTTPException):
            return False

    def kill(self):
        """SIGKILL the server alone, as a crash would."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self, **flags):
        self.kill()
        self.start(**flags)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def as_user(self, auth):
        """The same server, spoken to with other credentials, or with none."""
        other = copy.copy(self)
        other.auth = auth
        return other

    def _signed(self, headers):
        return {"Authorization": self.auth and basic(self.auth)} | (headers or {})

    def request(self, method, path, body=None, headers=None):
        connection = send(self.port, method, path, body, self._signed(headers), self.tls)
        with contextlib.closing(connection):
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def get(self, path, /, **query):
        """GET an endpoint that must succeed; return its JSON."""
        path += "?" + urllib.parse.urlencode(query) if query else ""
        response = self.request("GET", path)
        assert response.status == 200, response
        return response.json()

    def call(self, kind, /, **body):
        """Make an operator call; return the Response."""
        return self.request("POST", OPERATOR, tagged(kind, **body))

    def ok(self, kind, /, **body):
        """Make an operator call that must succeed; return the body of its answer, if any."""
        response = self.call(kind, **body)
        assert response.status in (200, 202), response
        return response.json().get(kind.lower(), {}) if response.body else None

    def stream(self, path, body, headers=None, decode=json.loads, on_event=None):
        return self.open_stream(path, body, headers, decode).start(on_event)

    def open_stream(self, path, body, headers=None, decode=json.loads):
        stream = Stream(self.port, path, body, self._signed(headers), decode, self.tls)
        self.cluster.cleanup.callback(stream.close)
        return stream
