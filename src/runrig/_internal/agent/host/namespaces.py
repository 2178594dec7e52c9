"""Making Linux namespaces that outlast their processes, and working inside a network namespace.

A namespace belongs to a thread. So each function uses a new thread, which then ends, and nothing
else of the agent ever runs in the namespace.
"""

import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from runrig._internal.supervisor.linux import kernel

_Result = TypeVar("_Result")


def pin_namespace(path: Path, flag: int, set_up: Callable[[], None] = lambda: None) -> str:
    """Make a namespace that lasts, with no process inside, until `path` is unmounted.

    The file's name is the kind's in /proc/PID/ns. `set_up` is called inside the namespace.
    """

    def make() -> None:
        kernel.unshare(flag)
        set_up()
        kernel.mount(f"/proc/thread-self/ns/{path.name}", str(path), kernel.BIND)

    path.touch()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(make).result()
    return str(path)


def in_network(namespace: str | None, work: Callable[[], _Result]) -> _Result:
    """Call `work` inside the network namespace at this path, or with None in the agent's."""
    if namespace is None:
        return work()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kernel.enter_namespace, namespace).result()
        return thread.submit(work).result()


def socket_in(namespace: str | None, family: socket.AddressFamily) -> socket.socket:
    """Return an unconnected TCP socket in a network namespace, or with None in the agent's."""
    return in_network(namespace, lambda: socket.socket(family))
