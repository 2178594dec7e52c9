"""`runrig forward`, `--until-rank`, `--check-grace` and free ports, through the command line."""

import contextlib
import json
import os
import pwd
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from runrig._internal.jobs.client import tunnel
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.jobs.forwarding import PATH, PROTOCOL
from runrig.jobs import Client, Refused
from tests.cli.jobs.user import sh
from tests.support.local_users import acting_as, needs_root
from tests.support.server import RUNRIG
from tests.support.waiting import DEADLINE, eventually, settles

pytestmark = [needs_root, pytest.mark.xdist_group("lab")]

PYTHON = "/usr/bin/python3"  # Other users may be unable to reach ours.
# It says which uid calls, sends back all that it gets, and after the end of that says goodbye.
ECHO = """
import os, socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        caller = ":%04X" % self.client_address[1]
        rows = map(str.split, open("/proc/net/tcp"))
        self.request.sendall(next(r[7] for r in rows if r[1].endswith(caller)).encode() + b" ")
        while data := self.request.recv(65536):
            self.request.sendall(data)
        self.request.sendall(b" bye")
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address, request_queue_size = True, 64
Server(("127.0.0.1", int(os.environ["RUNRIG_PORT_ECHO"])), Echo).serve_forever()
"""
NOBODY = b"%d " % pwd.getpwnam("nobody").pw_uid


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_echo(member):
    """Return the job and its port."""
    job = member.submit("--port", "echo", "--", PYTHON, "-c", ECHO)
    port = eventually(lambda: member.tasks(job)[0]["attempts"])[0]["ports"]["echo"]
    eventually(lambda: is_open(port))
    return job, port


@contextlib.contextmanager
def forwarding(member, *words):
    command = [*RUNRIG, "forward", "--json", *words]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=member.environment, text=True, **pipes) as process:
        try:
            yield process, json.loads(process.stdout.readline())["local_port"]
        finally:
            process.kill()


def exchange(port, data=b"hello"):
    """Send the data and its end, and return all of the answer."""

    def send():
        with contextlib.suppress(OSError):
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    with (
        socket.create_connection(("127.0.0.1", port), DEADLINE) as connection,
        ThreadPoolExecutor(1) as sender,
    ):
        sender.submit(send)
        return b"".join(iter(lambda: connection.recv(2**20), b""))


def test_the_owner_reaches_a_port_by_name_until_the_task_ends(lab):
    job, _ = start_echo(lab.nobody)
    with forwarding(lab.nobody, job, "echo") as (forward, port):
        sent = [os.urandom(size) for size in (0, 1, 10, 1000, 2**16, 3 * 2**20)]
        with ThreadPoolExecutor(len(sent)) as pool:
            answers = list(pool.map(lambda data: exchange(port, data), sent))
        assert answers == [NOBODY + data + b" bye" for data in sent]

        with (
            acting_as("www-data"),
            socket.socket() as stranger,
            contextlib.suppress(ConnectionError),
        ):
            stranger.settimeout(DEADLINE)
            stranger.connect(("127.0.0.1", port))
            assert not stranger.recv(100)
        assert "it is from user 'www-data'" in forward.stderr.readline()

        lab.nobody.ok("cancel", job)
        assert forward.wait(DEADLINE) == 0 and not is_open(port)


def test_only_the_owner_and_operators_get_in_and_only_to_the_tasks_own_ports(lab, monkeypatch):
    job, own = start_echo(lab.nobody)
    _, other = start_echo(lab.nobody)
    assert "belongs to 'nobody'" in lab.www_data.fails("forward", job, "echo")
    refusal = lab.nobody.fails("forward", job, f"0:{other}")
    assert f"which another process has; it listens on {own}" in refusal

    # The agent refuses too, for a client that does not ask the queue first.
    monkeypatch.setenv("RUNRIG_CREDENTIAL", lab.www_data.credential)
    task = tunnel.RunningTask(lab.job(job), 0, lab.nobody.tasks(job)[0]["attempts"][-1])
    with (
        contextlib.closing(Transport(lab.www_data.master)) as transport,
        pytest.raises(Refused, match="No such task of yours"),
    ):
        tunnel.connect(transport, task, PATH, PROTOCOL, 1)

    monkeypatch.setenv("RUNRIG_CREDENTIAL", lab.operator.credential)
    with Client(lab.operator.master) as client:
        found = client.job(job)
        with found.forward(own) as forward:
            assert exchange(forward.local_port) == NOBODY + b"hello bye"
            with pytest.raises(Refused, match="Address already in use"):
                found.forward(own, forward.local_port)
        assert not is_open(forward.local_port)
        with pytest.raises(Refused, match="no port named 'http'; it has echo"):
            found.forward("http")
        with pytest.raises(Refused, match="another process has"):
            found.forward(lab.master.port)
        with pytest.raises(ValueError, match="from 1 to 65535"):
            found.forward(70000)

        # Each connection is checked anew, so one who takes the port later gets none.
        late = lab.cluster.free_port()
        with pytest.warns(UserWarning) as warned, found.forward(late) as forward:
            with socket.create_server(("127.0.0.1", late)), pytest.raises(ConnectionResetError):
                exchange(forward.local_port, b"")
            settles(lambda: len(warned), 2)
        assert "a process that is not the task's listens" in str(warned[1].message)


def test_a_gang_ends_with_the_outcome_of_one_rank(lab):
    script = "[ {index} = 0 ] || exec sleep 600; echo done"
    assert "0: done" in lab.nobody.ok("run", "--nodes", 2, "--until-rank", 0, *sh(script))


def test_a_port_that_another_program_has_is_not_handed_out(lab):
    with contextlib.ExitStack() as stack:
        for port in range(30101, 30200):
            with contextlib.suppress(OSError):  # Then it is taken already.
                if port % 2:
                    stack.enter_context(socket.create_server(("127.0.0.1", port)))
                else:
                    udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                    udp.bind(("127.0.0.1", port))
        given = lab.nobody.ok("run", "--no-requeue", "--port", "p", *sh("echo $RUNRIG_PORT_P"))
    assert given == "30100\n"


def test_the_grace_of_a_check_is_the_users_to_set(lab):
    check = ("--port", "http", "--check", "/", "--check-grace", "0.1s")
    result = lab.nobody.run("run", *check, "--", "sleep", "25")  # Within the usual grace.
    assert result.returncode == 125 and "failed its health check" in result.stderr
