"""Sessions in containers, with their input and output."""

import base64
import http.client
import json

from tests.support.builders import b64, ident, serial, tagged
from tests.support.transport import HOST, JSON, OPERATOR
from tests.support.waiting import DEADLINE

RECORDIO = "application/recordio"
STREAMED = {"Accept": RECORDIO, "Message-Accept": JSON}
TERMINAL = {"type": "MESOS", "tty_info": {"window_size": {"rows": 11, "columns": 99}}}


def child_of(parent):
    return ident(f"child-{next(serial)}") | {"parent": parent}


def output(stream, kind="STDOUT"):
    parts = [event["data"] for event in list(stream.events) if event["type"] == "DATA"]
    return b"".join(base64.b64decode(part["data"]) for part in parts if part["type"] == kind)


def attach(agent, container_id):
    call = tagged("ATTACH_CONTAINER_OUTPUT", container_id=container_id)
    return agent.stream(OPERATOR, call, STREAMED)


def session(agent, container_id, command, **fields):
    body = {"container_id": container_id, "command": {"value": command}, **fields}
    return agent.stream(OPERATOR, tagged("LAUNCH_NESTED_CONTAINER_SESSION", **body), STREAMED)


def typed(data):
    return {"type": "DATA", "data": {"type": "STDIN", "data": b64(data)}}


def send_input(agent, container_id, *process_ios):
    bodies = [{"type": "CONTAINER_ID", "container_id": container_id}]
    bodies += [{"type": "PROCESS_IO", "process_io": item} for item in process_ios]
    records = [json.dumps(tagged("ATTACH_CONTAINER_INPUT", **body)).encode() for body in bodies]
    connection = http.client.HTTPConnection(HOST, agent.port, timeout=DEADLINE)
    headers = {"Content-Type": RECORDIO, "Message-Content-Type": JSON}
    try:
        connection.request("POST", OPERATOR, (b"%d\n%b" % (len(r), r) for r in records), headers)
        return connection.getresponse().status
    finally:
        connection.close()
