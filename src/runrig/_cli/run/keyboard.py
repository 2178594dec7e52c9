"""Our stdin and the size of our window, passed on to a task's terminal."""

import binascii
import contextlib
import json
import os
import select
import signal
import termios
import threading
import tty
from typing import Any, Self

from runrig._discovery.errors import ClientError
from runrig.jobs._client.connection import Connection, quoted
from runrig.jobs._client.queue import Document
from runrig.jobs._client.transport import JSON, Transport

RECORDIO = "application/recordio"

_HEADERS = {"Content-Type": RECORDIO, "Message-Content-Type": JSON, "Transfer-Encoding": "chunked"}
_RECONNECT_SECONDS = 0.5


class Keyboard:
    """While it is entered a terminal is raw, so that Ctrl-C too goes to the task."""

    def __init__(self, transport: Transport, attempt: Document) -> None:
        self._transport = transport
        self._attempt = attempt
        self._stopped = threading.Event()
        self._restoring = contextlib.ExitStack()

    def __enter__(self) -> Self:
        news, self._tell = os.pipe()
        self._restoring.callback(os.close, self._tell)
        usual = signal.signal(signal.SIGWINCH, lambda *_: self._wake())
        self._restoring.callback(signal.signal, signal.SIGWINCH, usual)
        if os.isatty(0):
            self._restoring.callback(_restore, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSADRAIN)
        threading.Thread(target=self._keep_passing, args=(news,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._restoring.close()

    def _wake(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # Stdin has ended, and the thread with it.
            os.write(self._tell, b".")

    def _keep_passing(self, news: int) -> None:
        target = f"/agents/{quoted(self._attempt['agent_id'])}"
        while not self._stopped.is_set():
            try:
                with contextlib.closing(self._transport.upgraded(target, "runrig-tunnel")) as agent:
                    self._pass(agent, news)
                break
            except ClientError:
                self._stopped.wait(_RECONNECT_SECONDS)
        os.close(news)

    def _pass(self, agent: Connection, news: int) -> None:
        """Until stdin ends or we stop."""
        agent.send("POST", "/api/v1", _HEADERS, None)
        _send(agent, "CONTAINER_ID", {"value": self._attempt["container_id"]})
        _send_size(agent)
        while True:
            ready, _, _ = select.select([0, news, agent.fileno()], [], [])
            if self._stopped.is_set():
                return
            if agent.fileno() in ready:
                raise ClientError("the agent has ended the call")
            if news in ready:
                os.read(news, 4096)
                _send_size(agent)
            elif not _send_keys(agent):
                agent.write(b"0\r\n\r\n")
                agent.read_head()  # To hang up sooner might lose what is on its way.
                return


def window_size() -> tuple[int, int] | None:
    """Rows and columns."""
    for descriptor in (0, 1, 2):
        with contextlib.suppress(termios.error):
            if all(size := termios.tcgetwinsize(descriptor)):
                return size
    return None


def _send_size(agent: Connection) -> None:
    if size := window_size():
        info = {"window_size": {"rows": size[0], "columns": size[1]}}
        _send(
            agent,
            "PROCESS_IO",
            {"type": "CONTROL", "control": {"type": "TTY_INFO", "tty_info": info}},
        )


def _send_keys(agent: Connection) -> bool:
    """False at the end of stdin, of which the task is told too."""
    try:
        keys = os.read(0, 2**16)
    except OSError:  # The terminal has hung up.
        keys = b""
    data = {"type": "STDIN", "data": binascii.b2a_base64(keys, newline=False).decode()}
    _send(agent, "PROCESS_IO", {"type": "DATA", "data": data})
    return bool(keys)


def _send(agent: Connection, kind: str, body: Document) -> None:
    given = {"type": kind, kind.lower(): body}
    call = json.dumps({"type": "ATTACH_CONTAINER_INPUT", "attach_container_input": given}).encode()
    record = b"%d\n%b" % (len(call), call)
    agent.write(b"%x\r\n%b\r\n" % (len(record), record))


def _restore(mode: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # It may have hung up.
        termios.tcsetattr(0, termios.TCSADRAIN, mode)
