"""Debian's ZooKeeper on loopback, and a cluster whose masters elect their leader there.

    def test_it(ensemble):
        ensemble.start_masters(3)          # `ensemble.url` is what agents and clients are given
        ensemble.start_agent()
        old = ensemble.master
        old.kill()
        ensemble.await_leader(other_than=old)

Mark such tests `shares_zookeeper`, so that they run in one worker and start one JVM between them.
"""

import contextlib
import http.client
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from kazoo.client import KazooClient

from tests.support.builders import serial
from tests.support.cluster import RESOURCES, Cluster
from tests.support.server import Server
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE, eventually

JAR = Path("/usr/share/java/zookeeper.jar")
SESSION_SECONDS = 4  # Long enough that a busy machine deposes nobody.

_JAVA = ("java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")

shares_zookeeper = pytest.mark.xdist_group("zookeeper")


class ZooKeeper:
    """One server. Its port and its data survive restarts."""

    def __init__(self, root):
        self.root, self.process = Path(root), None
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind((HOST, 0))
        self.port = self._holder.getsockname()[1]
        self.address = f"{HOST}:{self.port}"

    def start(self):
        settings = {
            "dataDir": self.root / "data",
            "clientPortAddress": HOST,
            "clientPort": self.port,
            "admin.enableServer": "false",
            "tickTime": 200,
            "maxSessionTimeout": 60_000,
            "maxClientCnxns": 0,
            "preAllocSize": 1024,
        }
        config = self.root / "zoo.cfg"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        with (self.root / "zookeeper.log").open("ab") as log:
            self.process = subprocess.Popen(
                [*_JAVA, "-cp", JAR, "org.apache.zookeeper.server.ZooKeeperServerMain", config],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        eventually(self._serves)
        return self

    def _serves(self):
        assert self.process.poll() is None, (self.root / "zookeeper.log").read_text()
        with contextlib.suppress(OSError), socket.create_connection((HOST, self.port), 1) as probe:
            probe.sendall(b"srvr")
            return b"Mode: " in probe.makefile("rb").read()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def wipe(self):
        self.kill()
        shutil.rmtree(self.root / "data")

    def close(self):
        self.kill()
        self._holder.close()

    def new_url(self, credentials=None):
        """With a path that nothing has used."""
        login = f"{credentials}@" if credentials else ""
        return f"zk://{login}{self.address}/cluster{next(serial)}/runrig"

    @contextlib.contextmanager
    def client(self, **options):
        client = KazooClient(self.address, **options)
        client.start(DEADLINE)
        try:
            yield client
        finally:
            client.stop()
            client.close()


class Ensemble(Cluster):
    """`master` is the leader, as of the last `await_leader`."""

    def __init__(self, root, url):
        super().__init__(root)
        self.url, self.masters = url, []

    @property
    def servers(self):
        return [*self.masters, *self.agents]

    @property
    def addresses(self):
        return ",".join(f"{HOST}:{master.port}" for master in self.masters)

    def start_masters(self, count, **flags):
        flags = {
            "hostname": "localhost",
            "allocation_interval": "50ms",
            "zk": self.url,
            "zk_session_timeout": f"{SESSION_SECONDS}secs",
        } | flags
        for _ in range(count):
            self.masters.append(Server(self, f"master{len(self.masters) + 1}", "master", flags))
            self.masters[-1].spawn()
        eventually(lambda: all(map(_knows_a_leader, self.masters[-count:])))
        return self.await_leader()

    def start_agent(self, resources=RESOURCES, **flags):
        return super().start_agent(resources, **{"master": self.url} | flags)

    def await_leader(self, other_than=None):
        """A paused master is not to be asked, so name it."""
        candidates = [master for master in self.masters if master is not other_than]
        self.master = eventually(lambda: next(filter(leads, candidates), None))
        return self.master


def leads(master):
    with contextlib.suppress(OSError, http.client.HTTPException):
        return master.get("/metrics/snapshot")["master/elected"] == 1
    return False


def _knows_a_leader(master):
    assert master.process.poll() is None, master.log.read_text()
    with contextlib.suppress(OSError, http.client.HTTPException):
        return master.request("GET", "/redirect").status == 307


def running_zookeeper(root):
    if not (JAR.exists() and shutil.which("java")):
        pytest.skip("Debian's package zookeeper is not installed")
    return contextlib.closing(ZooKeeper(root))


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    """Shared, so a test must not stop it."""
    with running_zookeeper(tmp_path_factory.mktemp("zookeeper")) as server:
        yield server.start()


@pytest.fixture
def ensemble(request, zookeeper, tmp_path_factory):
    """With nothing running yet but ZooKeeper."""
    root = tmp_path_factory.mktemp("cluster")
    with contextlib.closing(Ensemble(root, zookeeper.new_url())) as request.node.cluster:
        yield request.node.cluster
