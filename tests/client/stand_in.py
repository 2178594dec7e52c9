"""A loopback server that answers as a test says, for what a healthy master never does."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.transport import HOST


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


def stream(*events):
    """A subscription that ends after these events."""
    records = [json.dumps(event).encode() for event in events]
    return Answer(200, b"".join(b"%d\n%b" % (len(record), record) for record in records))


def forwarding(server, **answers):
    """Passes each operator call on to a real server, except those whose type is in `answers`."""

    def answer(call):
        if call["type"] in answers:
            return answers[call["type"]]
        response = server.request("POST", "/api/v1", call)
        return Answer(response.status, response.body)

    return answer


class StandIn:
    """`answer` takes a JSON call and returns an Answer. `calls` holds all that have come."""

    def __init__(self, answer):
        self.answer, self.calls = answer, []
        self._server = ThreadingHTTPServer((HOST, 0), _Handler)
        self._server.stand_in = self
        self.address = f"{HOST}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        stand_in = self.server.stand_in
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        stand_in.calls.append(call)
        answer = stand_in.answer(call)
        self.send_response(answer.status)
        for name, value in {"Content-Length": len(answer.body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(answer.body)

    def log_message(self, *_):
        pass
