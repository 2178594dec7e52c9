"""How the reader of output tells an agent of an older release from one that has left."""

import base64
import json

import pytest

from runrig._internal.jobs.client.reader import OutputPart, OutputReader
from runrig._internal.jobs.output import frames
from runrig._internal.net.errors import Refused

ATTEMPT = {
    "agent_id": "a",
    "sandbox": "/s",
    "stdout_path": None,
    "log_bytes": None,
    "outcome": "succeeded",
}


class OlderCluster:
    """A transport whose agent, if it is there at all, has only Mesos's endpoints."""

    def __init__(self, has_agent):
        self._has_agent = has_agent

    def stream(self, target, body):
        yield self.request(target, body)

    def request(self, target, body=None, timeout=None):
        log = {"read_file": {"size": 2, "data": base64.b64encode(b"hi").decode()}}
        answers = {"/agents/a/health": b"", "/agents/a/api/v1": json.dumps(log).encode()}
        if not (self._has_agent and target in answers):
            raise Refused("in words that say nothing", status=404)
        return answers[target]


@pytest.mark.parametrize(
    ("has_agent", "expected"),
    [(True, (frames.DATA, "hi")), (False, (frames.AWAY, "its agent has left the cluster"))],
)
def test_a_404_is_told_apart_without_reading_it(has_agent, expected):
    reader = OutputReader(OlderCluster(has_agent), {"key": "k", "kind": "task"})
    parts = reader.read([OutputPart(ATTEMPT, "stdout")], once=True)
    first, last = next(parts)[1]
    assert (first.kind, first.text) == expected and last.kind == frames.END
