"""What the kernel says of the other end of a connection, and what the guard makes of it."""

import contextlib
import os
import pwd
import select
import shutil
import socket
import struct
import subprocess
import sys

import pytest

from runrig._internal.auth import local_users
from runrig._internal.auth.acls import Acls
from runrig._internal.auth.acls.document import parse
from runrig._internal.base import tcp_sockets
from runrig._internal.base.errors import Refusal
from runrig._internal.net.http_server.guard import Access, Guard
from runrig._internal.net.http_server.messages import HttpRequest
from tests.support.local_users import acting_as, needs_root
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE


@pytest.fixture(params=["netlink", "proc"])
def connect(request, monkeypatch):
    """Gives both ends of a new connection."""
    if request.param == "proc":
        monkeypatch.setattr(tcp_sockets, "_NETLINK_SOCK_DIAG", 999)  # As on a kernel without it.
    else:
        monkeypatch.setattr(tcp_sockets, "_rows", lambda *_: ())
    with contextlib.ExitStack() as stack:
        listening = stack.enter_context(socket.create_server((HOST, 0)))

        def connect(family=socket.AF_INET, host=HOST):
            client = stack.enter_context(socket.socket(family))
            client.connect((host, listening.getsockname()[1]))
            return client, stack.enter_context(listening.accept()[0])

        yield connect


def test_a_caller_is_known_also_once_it_has_stopped_sending(connect):
    client, accepted = connect()
    assert local_users.uid_at_other_end(accepted) == os.geteuid()
    client.shutdown(socket.SHUT_WR)
    assert local_users.uid_at_other_end(accepted) == os.geteuid()


@needs_root
def test_it_is_the_callers_uid_and_not_the_servers(connect):
    with acting_as("nobody"):
        _, accepted = connect()
    assert local_users.uid_at_other_end(accepted) == pwd.getpwnam("nobody").pw_uid


@pytest.mark.skipif(not os.path.exists("/proc/net/tcp6"), reason="the kernel has no IPv6")
def test_an_ipv6_socket_with_a_mapped_address_is_known(connect):
    _, accepted = connect(socket.AF_INET6, f"::ffff:{HOST}")
    assert local_users.uid_at_other_end(accepted) == os.geteuid()


@pytest.mark.parametrize("resets", [False, True])
def test_a_caller_that_has_hung_up_is_nobody_though_its_port_is_taken_again(connect, resets):
    client, accepted = connect()
    address = client.getsockname()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
    client.close()
    assert select.select([accepted], [], [], DEADLINE)[0]
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The closed socket may still hold the port.
            stack.enter_context(socket.create_server(address))
        assert local_users.uid_at_other_end(accepted) is None


@needs_root
@pytest.mark.skipif(not shutil.which("unshare"), reason="needs unshare")
def test_a_user_from_outside_the_servers_namespace_is_not_taken_for_nobody():
    program = (
        "import socket, sys; from runrig._internal.auth import local_users;"
        "print(*(local_users.uid_at_other_end(socket.socket(fileno=int(n))) for n in sys.argv[1:]))"
    )
    with contextlib.ExitStack() as stack:
        listening, ends = stack.enter_context(socket.create_server((HOST, 0))), []
        for user in ("root", "daemon"):
            with acting_as(user):
                stack.enter_context(socket.create_connection(listening.getsockname()))
            ends.append(stack.enter_context(listening.accept()[0]).fileno())
        words = ["unshare", "--map-root-user", sys.executable, "-c", program, *map(str, ends)]
        done = subprocess.run(words, pass_fds=ends, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0", "None"]


def admitted(uid, access=Access.WRITE, acls=None):
    guard = Guard(acls=acls or Acls(), trusted_uids=frozenset({0, 700}))
    return guard.admit(HttpRequest(b"GET", b"/", {}, b"", uid=uid), access)


def test_only_root_and_the_servers_user_are_operators():
    assert [admitted(uid).is_operator for uid in (0, 700, 54321)] == [True, True, False]
    other = admitted(54321)
    assert [other.may("run_tasks", user) for user in ("54321", "root", None)] == [
        True,
        False,
        False,
    ]


def test_the_acls_bind_a_local_user_as_an_anonymous_caller():
    acls = parse(
        '{"permissive": false,'
        ' "run_tasks": [{"principals": {"values": ["54321"]}, "users": {"type": "ANY"}}]}'
    )
    assert not admitted(54321, acls=acls).may("run_tasks", "54321")


def test_an_unknown_caller_may_read_metrics_and_do_nothing():
    reader = admitted(None, Access.READ)
    assert reader.may("get_endpoints", "/metrics/snapshot")
    assert not any(reader.may("access_sandboxes", user) for user in (None, "root", "None"))
    for access in set(Access) - {Access.READ, Access.PUBLIC, Access.MASTER}:
        with pytest.raises(Refusal, match="cannot tell which user"):
            admitted(None, access)
