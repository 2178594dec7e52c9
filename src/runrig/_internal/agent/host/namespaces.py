"""Reaching a container's own network from the agent."""

import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.supervisor.linux import kernel

_Result = TypeVar("_Result")


def socket_in(launch: Launch, family: socket.AddressFamily) -> socket.socket:
    """An unconnected TCP socket, for which 127.0.0.1 is the container's loopback."""
    if launch.network_namespace is None:
        return socket.socket(family)
    return in_network(launch.network_namespace, lambda: socket.socket(family))


def in_network(namespace: str, work: Callable[[], _Result]) -> _Result:
    with ThreadPoolExecutor(1) as thread:  # It ends, so nothing else runs in that network.
        thread.submit(kernel.enter_namespace, namespace).result()
        return thread.submit(work).result()
