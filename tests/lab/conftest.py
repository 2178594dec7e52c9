"""A lab: a cluster from `runrig init`, whose tasks run as real Unix users."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.cli.jobs.user import User
from tests.support.local_users import cluster_open_to_all
from tests.support.site import add_agent, credential_of, init, start_site
from tests.support.waiting import settles

USERS = ("nobody", "www-data", "daemon")


class Member(User):
    """Someone whose commands show their own credential."""

    def __init__(self, cluster, name):
        super().__init__(cluster)
        self.master = f"localhost:{cluster.master.port}"
        self.credential = str(credential_of(cluster, name))

    @property
    def environment(self):
        """For a command that is started by hand."""
        return os.environ | {"RUNRIG_MASTER": self.master, "RUNRIG_CREDENTIAL": self.credential}

    def run(self, *words, **environment):
        return super().run(*words, **{"RUNRIG_CREDENTIAL": self.credential} | environment)


class Lab:
    """Agents with these resources, an operator and three users."""

    def __init__(self, cluster, *resources):
        start_site(cluster, resources=resources[0], switch_user=True)
        for each in resources[1:]:
            add_agent(cluster, resources=each)
        self.cluster = cluster
        for name in USERS:
            init(cluster.root / "etc", "--add-user", name)
        self.master = cluster.master
        self.operator = Member(cluster, "olga")
        self.nobody, self.www_data, self.daemon = (Member(cluster, name) for name in USERS)

    def job(self, job):
        return self.master.get("/jobs/wait", job=job)["job"]

    def until_running(self, job, count):
        settles(lambda: self.job(job)["counts"]["running"], count)

    def clear(self):
        self.operator.cancel_all()
        settles(lambda: self.operator.jobs(state="waiting,running"), [])
        for role in self.master.call("GET_QUOTA").json()["get_quota"]["status"].get("configs", ()):
            self.operator.ok("role", "remove", role["role"])


def _running(*resources):
    with cluster_open_to_all() as cluster:
        yield Lab(cluster, *resources)


@pytest.fixture(scope="package")
def _running_lab():
    yield from _running(*(f"cpus:4;mem:8192;ports:[{n}-{n + 49}]" for n in (30100, 30150)))


@pytest.fixture(scope="module")
def _running_gpu_lab():
    yield from _running("cpus:8;mem:16384;gpus:4")


@pytest.fixture
def lab(_running_lab, monkeypatch):
    """Two agents of 4 CPUs, agent1.localhost and agent2.localhost. Tests share them."""
    monkeypatch.chdir("/")  # Tasks start where they were submitted.
    yield _running_lab
    _running_lab.clear()


@pytest.fixture
def gpu_lab(_running_gpu_lab, monkeypatch):
    """One agent with 8 CPUs and 4 GPUs."""
    monkeypatch.chdir("/")
    yield _running_gpu_lab
    _running_gpu_lab.clear()


@pytest.fixture
def scratch(lab):
    """A directory in which every user's tasks can write."""
    path = Path(tempfile.mkdtemp(dir=lab.cluster.root))
    path.chmod(0o777)
    return path
