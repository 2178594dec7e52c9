"""One cluster for the tests that can share it. They set `pytestmark = SHARED`."""

import pytest

from tests.cli.jobs.user import User

RESOURCES = "cpus:4;mem:4096;disk:1024;gpus:2"


@pytest.fixture(scope="session")
def shared_cluster(new_cluster):
    with new_cluster() as cluster:
        cluster.start_master()
        for rack in "ab":
            port = cluster.free_port()
            cluster.start_agent(f"{RESOURCES};ports:[{port}-{port}]", attributes=f"rack:{rack}")
        yield cluster


@pytest.fixture
def user(request, shared_cluster, tmp_path, monkeypatch):
    """At work in an empty directory. What they leave running is cancelled."""
    request.node.cluster = shared_cluster
    monkeypatch.chdir(tmp_path)
    user = User(shared_cluster)
    monkeypatch.setenv("RUNRIG_MASTER", user.master)
    yield user
    user.cancel_all()
