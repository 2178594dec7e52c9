"""Handing a task its command, environment, directory, stdout and stderr over a private socket.

The task starts as `become.py`. Thus its output is never copied, its arguments need not be UTF-8 as
the APIs' strings must, and the environment does not show in the master's state.
"""

import asyncio
import contextlib
import marshal
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from runrig.cli.run import become
from runrig.wire import mesos


def task_command(private: Path) -> mesos.CommandInfo:
    arguments = (sys.executable, "-I", "-S", become.__file__, str(private))
    libraries = os.environ.get("LD_LIBRARY_PATH")  # Some builds of Python do not start without it.
    variables = (
        (mesos.Environment.Variable("LD_LIBRARY_PATH", value=libraries),) if libraries else ()
    )
    return mesos.CommandInfo(
        shell=False,
        value=sys.executable,
        arguments=arguments,
        environment=mesos.Environment(variables),
    )


@contextlib.contextmanager
def offered(
    private: Path, command: list[str], directory: Path, environment: dict[str, str]
) -> Iterator[None]:
    """Only our user may enter `private`."""
    order = (
        [os.fsencode(word) for word in command],
        os.fsencode(directory),
        {os.fsencode(name): os.fsencode(value) for name, value in environment.items()},
    )
    with _listen(private) as listener:
        serving = asyncio.ensure_future(_serve(listener, marshal.dumps(order)))
        try:
            yield
        finally:
            serving.cancel()


def _listen(private: Path) -> socket.socket:
    descriptor = os.open(private, os.O_PATH)  # A socket's path has room for only 107 bytes.
    try:
        path = f"/proc/self/fd/{descriptor}/{become.SOCKET_NAME}"
        listener = socket.create_server(path, family=socket.AF_UNIX)
    finally:
        os.close(descriptor)
    listener.setblocking(False)
    return listener


async def _serve(listener: socket.socket, order: bytes) -> None:
    loop = asyncio.get_running_loop()
    connection, _ = await loop.sock_accept(listener)
    with connection, contextlib.suppress(ConnectionError):  # The task may be killed meanwhile.
        socket.send_fds(connection, [b"."], [1, 2])
        await loop.sock_sendall(connection, order)
