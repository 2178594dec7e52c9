"""The uploads and the history, which masters keep beside the store and copy from one another."""

import json
import resource
import shutil
import ssl
import time

import msgspec
import pytest

from runrig._internal.master.replication import backups
from runrig._internal.master.replication.leader import LONGEST_WAIT_SECONDS, StandbyTracker
from runrig._internal.net.address import parse_zookeeper
from runrig._internal.queue.upload_records import UploadRecord
from runrig._internal.store.sqlite import SqliteStore
from tests.availability.sending import (
    NOWHERE,
    add_history,
    download,
    ended,
    file_of,
    has_history,
    send,
)
from tests.availability.test_backup import stop, succeed
from tests.cli.program import runrig
from tests.support.secure import ALICE, credentials
from tests.support.waiting import eventually, settles
from tests.support.web import self_signed
from tests.support.zookeeper import SESSION_SECONDS, shares_zookeeper


def standbys(ensemble):
    return [master for master in ensemble.masters if master is not ensemble.master]


@shares_zookeeper
def test_standbys_have_both_before_the_id_is_given_and_the_job_outlives_the_leader(ensemble):
    old = ensemble.start_masters(3)
    send(old, 10, **NOWHERE)
    rows = add_history(old, 6000)  # More than one page.
    job, upload, archive = send(old)
    old.kill()
    for standby in standbys(ensemble):
        assert file_of(standby, upload).read_bytes() == archive
        assert has_history(standby, rows)
    shutil.rmtree(old.work_dir)
    new = ensemble.await_leader(other_than=old)
    ensemble.start_agent()
    assert ended(new, job)["state"] == "succeeded"


@shares_zookeeper
def test_a_leader_gets_what_it_lacks_from_a_master_that_returns(ensemble):
    first = ensemble.start_masters(1)
    _, lost, _ = send(first, **NOWHERE)
    rows = add_history(first)
    _, upload, archive = send(first, **NOWHERE)
    stop(first)
    file_of(first, lost).unlink()
    second = ensemble.start_masters(1)
    assert second.get("/jobs")["total"] == 2
    assert [download(second, each).status for each in (upload, lost)] == [503, 503]
    assert download(second, "0" * 32).status == 404

    ensemble.start_masters(1)
    third = ensemble.masters[-1]
    first.spawn()
    settles(lambda: download(second, upload).body, archive)
    settles(lambda: download(second, lost).status, 404)
    eventually(lambda: file_of(third, upload).exists())
    eventually(lambda: has_history(second, rows) and has_history(third, rows))


@shares_zookeeper
def test_a_standby_that_cannot_keep_up_is_passed_over_and_catches_up_later(ensemble):
    leader = ensemble.start_masters(2)
    (standby,) = standbys(ensemble)
    send(leader, 10, **NOWHERE)
    limit = resource.prlimit(standby.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(standby.process.pid, resource.RLIMIT_FSIZE, (2**20, limit[1]))
    _, upload, archive = send(leader, **NOWHERE)
    assert "lacks uploads or history: File too large" in leader.log.read_text()
    assert not file_of(standby, upload).exists()
    resource.prlimit(standby.process.pid, resource.RLIMIT_FSIZE, limit)
    eventually(lambda: "has caught up" in leader.log.read_text())
    assert file_of(standby, upload).read_bytes() == archive

    standby.pause()
    began = time.monotonic()
    uploads = [send(leader, 10, **NOWHERE)[1] for _ in range(4)]
    assert time.monotonic() - began < 3 * SESSION_SECONDS
    standby.resume()
    eventually(lambda: all(file_of(standby, each).exists() for each in uploads))
    assert not list(standby.work_dir.glob("snapshots/*.draft"))


@shares_zookeeper
def test_what_the_leader_drops_goes_on_standbys_but_not_what_a_job_needs(
    ensemble, tmp_path, monkeypatch
):
    lone = ensemble.start_master()
    (_, needed, _), (job, old, _) = send(lone, **NOWHERE), send(lone, **NOWHERE)
    lone.request("POST", "/jobs/cancel", {"jobs": [job]})
    stop(lone)
    store = SqliteStore(lone.work_dir / "registry.db", 1)
    store.commit(
        {f"jobs/upload/{each}": msgspec.msgpack.encode(UploadRecord(0)) for each in (needed, old)}
    )
    ((key, record),) = store.load(f"jobs/progress/{job}").items()  # Its job ended long ago, too.
    store.commit({key: msgspec.msgpack.encode(msgspec.msgpack.decode(record) | {"ended_at": 1.0})})
    store.close()
    succeed("backup", f"--work_dir={lone.work_dir}", tmp_path / "backup.gz")
    monkeypatch.setattr(backups, "MAX_CARRIED_BYTES", 0)  # So a master must read the file itself.
    assert backups.restore(parse_zookeeper(ensemble.url), tmp_path / "backup.gz", overwrite=False)[
        1
    ]
    (tmp_path / "backup.gz").rename(tmp_path / "moved.gz")
    leader = ensemble.start_masters(1)
    eventually(lambda: "start a master that can read" in leader.log.read_text())
    assert download(leader, needed).status == 503
    (tmp_path / "moved.gz").rename(tmp_path / "backup.gz")

    ensemble.start_masters(1)
    eventually(lambda: all(file_of(master, old).exists() for master in ensemble.masters))
    leader.request("POST", "/jobs/uploads", b"another")
    eventually(lambda: not any(file_of(master, old).exists() for master in ensemble.masters))
    eventually(lambda: all(file_of(master, needed).exists() for master in ensemble.masters))


@shares_zookeeper
def test_a_rebuilt_cluster_sets_the_old_history_aside(ensemble, zookeeper):
    leader = ensemble.start_masters(2)
    send(leader, 10, **NOWHERE)
    rows = add_history(leader)
    send(leader, 10, **NOWHERE)
    url = zookeeper.new_url()
    for master in ensemble.masters:
        master.kill()
        master.spawn(zk=url)
    send(ensemble.await_leader(), 10, **NOWHERE)
    for master in ensemble.masters:
        eventually(lambda master=master: list(master.work_dir.glob("history-*.db")))
        (aside,) = master.work_dir.glob("history-*.db")
        assert has_history(master, rows, aside.name) and not has_history(master, rows)


@shares_zookeeper
def test_copies_and_backups_pass_between_masters_that_demand_certificates(
    ensemble, zookeeper, tmp_path, monkeypatch
):
    ensemble.url = zookeeper.new_url("masters:password")
    _, certificate = self_signed(tmp_path)
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    context = ssl.create_default_context(cadata=certificate)
    context.load_cert_chain(*files)
    tls = {"tls_cert": files[0], "tls_key": files[1], "tls_ca": files[0]}
    leader = ensemble.start_masters(
        2,
        hostname="127.0.0.1",
        tls=context,
        auth=ALICE,
        credentials=credentials(ensemble),
        authenticate_http_readonly=True,
        authenticate_http_readwrite=True,
        tls_require_client_cert=True,
        **tls,
    )
    (standby,) = standbys(ensemble)
    job, upload, archive = send(leader)
    assert file_of(standby, upload).read_bytes() == archive
    for master in ensemble.masters:
        assert master.request("POST", "/internal/copies/news", b"").status == 403
        assert master.as_user(None).request("POST", "/internal/copies/news", b"").status == 401

    backup = ("backup", f"--zk={ensemble.url}", "--overwrite", tmp_path / "backup.gz")
    assert "1 of the uploads" in runrig(*backup).stderr
    own = {"client_certificate": str(files[0]), "client_key": str(files[1])}
    (tmp_path / "me").write_text(json.dumps({"principal": "me", "secret": "unused"} | own))
    (tmp_path / "runrig").mkdir()
    (tmp_path / "runrig/config.toml").write_text(f'master = "{ensemble.url}"\ncredential = "../me"')
    with monkeypatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        succeed(*backup)
    monkeypatch.setenv("RUNRIG_CREDENTIAL", str(tmp_path / "me"))
    succeed(*backup)

    # The agent asks the standby, which redirects it.
    ensemble.start_agent(master=f"127.0.0.1:{standby.port}", switch_user=False, tls=context, **tls)
    assert ended(leader, job)["state"] == "succeeded"


def test_a_lone_master_that_starts_empty_sets_the_old_history_aside(cluster):
    master = cluster.start_master()
    send(master, 10, **NOWHERE)
    rows = add_history(master)
    master.kill()
    for path in master.work_dir.glob("registry.db*"):
        path.unlink()
    master.start()
    assert send(master, 10, **NOWHERE)[0] == "1"
    (aside,) = master.work_dir.glob("history-*.db")
    assert has_history(master, rows, aside.name) and not has_history(master, rows)


class TestWaitingForStandbys:
    @pytest.fixture
    def waiting(self):
        waiting = StandbyTracker(timeout=10)
        waiting.set_present(["a", "b"])
        waiting.expect(1, now=100)
        waiting.heard("a", 1, None, now=101)
        return waiting

    def test_it_ends_when_all_have_it_or_the_others_have_left(self, waiting):
        assert waiting.seconds_to_wait(1, now=102) == 8
        waiting.set_present(["a"])
        assert waiting.seconds_to_wait(1, now=102) == 0

    def test_a_silent_one_costs_the_timeout_once_and_counts_again_when_it_is_back(self, waiting):
        assert waiting.seconds_to_wait(1, now=110) == 0
        waiting.expect(2, now=111)
        waiting.heard("a", 2, None, now=111)
        assert waiting.seconds_to_wait(2, now=111) == 0
        waiting.heard("b", 1, None, now=112)
        assert waiting.seconds_to_wait(2, now=112) == 10

    def test_progress_prolongs_it_but_not_for_good(self, waiting):
        waiting.progressed("b", now=120)
        assert waiting.seconds_to_wait(1, now=121) == 9
        waiting.progressed("b", now=100 + LONGEST_WAIT_SECONDS)
        assert waiting.seconds_to_wait(1, now=100 + LONGEST_WAIT_SECONDS) == 0
