"""Our stdin and the size of our window, passed on to a task's terminal."""

import contextlib
import os
import select
import signal
import termios
import threading
import tty
from typing import Any, Self

from runrig._internal.cli.run.input_call import InputCall
from runrig._internal.jobs.client.queue import Document
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.net.discovery.errors import ClientError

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
        while not self._stopped.is_set():
            try:
                with contextlib.closing(InputCall(self._transport, self._attempt)) as agent:
                    self._pass(agent, news)
                break
            except ClientError:
                self._stopped.wait(_RECONNECT_SECONDS)
        os.close(news)

    def _pass(self, agent: InputCall, news: int) -> None:
        """Until stdin ends or we stop."""
        agent.begin()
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
                agent.end()
                agent.answer()  # To hang up sooner might lose what is on its way.
                return


def window_size() -> tuple[int, int] | None:
    """Rows and columns."""
    for descriptor in (0, 1, 2):
        with contextlib.suppress(termios.error):
            if all(size := termios.tcgetwinsize(descriptor)):
                return size
    return None


def _send_size(agent: InputCall) -> None:
    if size := window_size():
        agent.resize(*size)


def _send_keys(agent: InputCall) -> bool:
    """False at the end of stdin, of which the task is told too."""
    try:
        keys = os.read(0, 2**16)
    except OSError:  # The terminal has hung up.
        keys = b""
    agent.send(keys)
    return bool(keys)


def _restore(mode: list[Any]) -> None:
    with contextlib.suppress(termios.error):  # It may have hung up.
        termios.tcsetattr(0, termios.TCSADRAIN, mode)
