"""The agent's call ATTACH_CONTAINER_INPUT, through the master's tunnel."""

import binascii
import json

from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.client.transport import JSON, Transport
from runrig._internal.net.http_client.protocol import quoted

RECORDIO = "application/recordio"

_HEADERS = {"Content-Type": RECORDIO, "Message-Content-Type": JSON, "Transfer-Encoding": "chunked"}


class InputCall:
    """Any method may raise ClientError. It is readable once the agent has ended the call."""

    def __init__(self, transport: Transport, attempt: Document) -> None:
        self._container_id = attempt["container_id"]
        self._agent = transport.upgraded(f"/agents/{quoted(attempt['agent_id'])}", "runrig-tunnel")

    def fileno(self) -> int:
        return self._agent.fileno()

    def begin(self) -> None:
        self._agent.send("POST", "/api/v1", _HEADERS, None)
        self._send_record("CONTAINER_ID", {"value": self._container_id})

    def send(self, data: bytes) -> None:
        """No data tells the task that its input has ended."""
        encoded = {"type": "STDIN", "data": binascii.b2a_base64(data, newline=False).decode()}
        self._send_record("PROCESS_IO", {"type": "DATA", "data": encoded})

    def resize(self, rows: int, columns: int) -> None:
        info = {"window_size": {"rows": rows, "columns": columns}}
        control = {"type": "TTY_INFO", "tty_info": info}
        self._send_record("PROCESS_IO", {"type": "CONTROL", "control": control})

    def end(self) -> None:
        self._agent.write(b"0\r\n\r\n")

    def answer(self) -> tuple[int, str]:
        """The status and the text, which come once all is passed on or the task has ended."""
        status = self._agent.read_head().status
        return status, "" if status < 300 else self._agent.read_message()

    def close(self) -> None:
        self._agent.close()

    def _send_record(self, kind: str, body: Document) -> None:
        given = {"type": kind, kind.lower(): body}
        call = json.dumps({"type": "ATTACH_CONTAINER_INPUT", "attach_container_input": given})
        record = b"%d\n%b" % (len(call), call.encode())
        self._agent.write(b"%x\r\n%b\r\n" % (len(record), record))
