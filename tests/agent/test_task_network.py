"""Which listeners count as a task's."""

import asyncio
import contextlib
import dataclasses
import os
import socket
import subprocess

import pytest

from runrig._internal.agent.host.namespaces import in_network
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.task_network import NotListening, TaskListeners
from runrig._internal.base import tcp_sockets
from runrig._internal.resources import NOTHING
from runrig._internal.supervisor.linux.markers import VARIABLE
from tests.support.local_users import needs_root

LAUNCH = Launch(
    id=f"task-{os.getpid()}", kind="task", sandbox="/nowhere", account=None, resources=NOTHING
)


@pytest.fixture(params=["netlink", "proc"])
def stack(request, monkeypatch):
    if request.param == "proc":
        monkeypatch.setattr(tcp_sockets, "_NETLINK_SOCK_DIAG", 999)  # As on a kernel without it.
    with contextlib.ExitStack() as stack:
        yield stack


def listen(stack, address, port=0):
    family = tcp_sockets.family_of(address)
    is_mapped = address.startswith("::ffff:")
    try:
        made = socket.create_server(
            (address, port), family=family, reuse_port=True, dualstack_ipv6=is_mapped
        )
    except (OSError, ValueError):
        if family == socket.AF_INET6:
            pytest.skip("there is no IPv6")
        raise
    return stack.enter_context(made)


def holding(stack, *listeners, **options):
    """Start a process that has these open."""
    descriptors = [each.fileno() for each in listeners]
    process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=descriptors, **options)
    return stack.enter_context(process).pid


def dial(pid, listener):
    with asyncio.run(TaskListeners(LAUNCH, pid).dial(listener.getsockname()[1])) as connection:
        return connection.getpeername()[0]


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.7", "::1", "::ffff:127.0.0.1"])
def test_a_listener_is_dialled_at_its_own_address(stack, address):
    listener = listen(stack, address)
    assert dial(holding(stack, listener), listener) == address.removeprefix("::ffff:")


def test_anothers_listener_is_not_dialled(stack):
    with pytest.raises(NotListening, match="a process that is not the task's listens"):
        dial(holding(stack), listen(stack, "127.0.0.1"))


def test_a_port_that_is_shared_with_another_is_not_dialled(stack):
    own = listen(stack, "127.0.0.1")
    listen(stack, "127.0.0.1", own.getsockname()[1])
    with pytest.raises(NotListening, match="also listens"):
        dial(holding(stack, own), own)


def test_the_same_number_on_another_address_is_no_obstacle(stack):
    own = listen(stack, "127.0.0.7")
    listen(stack, "127.0.0.1", own.getsockname()[1])
    assert dial(holding(stack, own), own) == "127.0.0.7"


def test_a_listener_that_appears_while_dialling_is_noticed(stack, monkeypatch):
    own, bound_to = listen(stack, "127.0.0.1"), TaskListeners._bound_to

    def late(self, address):
        listen(stack, address, own.getsockname()[1])
        return bound_to(self, address)

    monkeypatch.setattr(TaskListeners, "_bound_to", late)
    with pytest.raises(NotListening, match="also listens"):
        dial(holding(stack, own), own)


def test_a_daemon_that_has_left_the_tasks_tree_still_counts(stack):
    listener = listen(stack, "127.0.0.1")
    holding(stack, listener, env={VARIABLE: f"agent:{LAUNCH.id}"})
    assert dial(holding(stack), listener) == "127.0.0.1"


@needs_root
@pytest.mark.parametrize(("address", "dialled"), [("0.0.0.0", "127.0.0.1"), ("::", "::1")])
def test_a_task_with_a_network_of_its_own_is_reached_there(stack, address, dialled):
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && cat"]
    owner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert stack.enter_context(owner).stdout.readline() == b"up\n"
    launch = dataclasses.replace(LAUNCH, network_namespace=f"/proc/{owner.pid}/ns/net")
    port = listen(stack, "127.0.0.1").getsockname()[1]
    own = in_network(launch.network_namespace, lambda: listen(stack, address, port))
    with asyncio.run(TaskListeners(launch, holding(stack, own)).dial(port)) as connection:
        assert connection.getpeername()[0] == dialled
        own.settimeout(10)
        assert stack.enter_context(own.accept()[0]).getpeername() == connection.getsockname()
