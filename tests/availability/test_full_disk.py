"""A master whose store cannot grow."""

import contextlib
import resource
import subprocess
from pathlib import Path

import pytest

from tests.availability.quotas import limits, set_limit
from tests.support import server
from tests.support.builders import quota

UNSHARE = ("unshare", "--user", "--map-root-user", "--mount")


def check_refusal_and_recovery(master, no_room, cause):
    set_limit(master, "before", 1)
    with no_room:
        response = master.call("UPDATE_QUOTA", quota_configs=[quota("lost", limits={"cpus": 1})])
        assert response.status == 503
        assert cause in response.body.decode() and "registry.db" in response.body.decode()
        assert limits(master) == {"before": 1}
    set_limit(master, "after", 1)
    assert limits(master) == {"before": 1, "after": 1}


def test_a_full_file_system(cluster, monkeypatch):
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    small = 'mount -t tmpfs -o size=1m small "$0" && exec "$@"'
    prefix = (*UNSHARE, "sh", "-c", small, cluster.root / "master")
    monkeypatch.setattr(server, "RUNRIG", (*prefix, *server.RUNRIG))
    master = cluster.start_master()

    @contextlib.contextmanager
    def filled():
        filler = Path(f"/proc/{master.process.pid}/root{master.work_dir}/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(2**20))
        yield
        filler.unlink()

    check_refusal_and_recovery(master, filled(), "disk is full")


def test_a_limit_on_file_size(cluster):
    master = cluster.start_master()

    @contextlib.contextmanager
    def limited():
        size = (master.work_dir / "registry.db-wal").stat().st_size
        usual = resource.prlimit(master.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(master.process.pid, resource.RLIMIT_FSIZE, (size, usual[1]))
        yield
        resource.prlimit(master.process.pid, resource.RLIMIT_FSIZE, usual)

    check_refusal_and_recovery(master, limited(), "file size")
    master.restart()
    assert limits(master) == {"before": 1, "after": 1}
