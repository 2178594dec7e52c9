"""Running the operator's commands against a test cluster."""

import json
import os
import subprocess

from tests.support.server import RUNRIG
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE


class Shell:
    """Runs `runrig` with RUNRIG_MASTER set to the cluster's master."""

    def __init__(self, cluster):
        self.master = f"{HOST}:{cluster.master.port}"

    def run(self, *words, **environment):
        environment = os.environ | {"RUNRIG_MASTER": self.master} | environment
        command = [*RUNRIG, *map(str, words)]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=DEADLINE
        )
        assert "Traceback" not in result.stderr
        return result

    def ok(self, *words, **environment):
        result = self.run(*words, **environment)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *words):
        return json.loads(self.ok(*words, "--json"))

    def rows(self, *words):
        return [line.split() for line in self.ok(*words).splitlines()]

    def fails(self, *words, code=2, **environment):
        """The one line with which the command must fail."""
        result = self.run(*words, **environment)
        assert (result.returncode, result.stdout) == (code, ""), result
        (line,) = result.stderr.splitlines()
        return line
