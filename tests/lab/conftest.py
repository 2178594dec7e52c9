"""A lab: a cluster from `runrig init`, whose tasks run as real Unix users."""

import pytest

from tests.cli.jobs.user import User
from tests.support.local_users import cluster_open_to_all
from tests.support.site import credential_of, init, start_site
from tests.support.waiting import settles

USERS = ("nobody", "www-data", "daemon")


class Member(User):
    """Someone whose commands show their own credential."""

    def __init__(self, cluster, name):
        super().__init__(cluster)
        self.master = f"localhost:{cluster.master.port}"
        self._credential = str(credential_of(cluster, name))

    def run(self, *words, **environment):
        return super().run(*words, RUNRIG_CREDENTIAL=self._credential, **environment)


class Lab:
    """One agent with 8 CPUs and 4 GPUs, an operator and three users."""

    def __init__(self, cluster):
        start_site(cluster, resources="cpus:8;mem:16384;gpus:4", switch_user=True)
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


@pytest.fixture(scope="module")
def _running_lab():
    with cluster_open_to_all() as cluster:
        yield Lab(cluster)


@pytest.fixture
def lab(_running_lab, monkeypatch):
    monkeypatch.chdir("/")  # Tasks start where they were submitted.
    yield _running_lab
    _running_lab.clear()
