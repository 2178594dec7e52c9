"""Who can read and change the masters' nodes in ZooKeeper."""

import contextlib

import pytest
from kazoo.exceptions import NoAuthError
from kazoo.security import ANYONE_ID_UNSAFE, OPEN_ACL_UNSAFE, Permissions, make_acl, make_digest_acl

from runrig._internal.net.address import parse_zookeeper
from runrig._internal.store.zookeeper.acls import close_open_nodes
from runrig._internal.store.zookeeper.records import ZooKeeperStore
from runrig._internal.store.zookeeper.session import ZooKeeperSession
from runrig.client import Operator
from tests.availability.sending import NOWHERE, ended, file_of, send
from tests.availability.test_backup import stop, succeed
from tests.cli.program import refusal, runrig
from tests.support.secure import credentials
from tests.support.waiting import DEADLINE, eventually
from tests.support.zookeeper import shares_zookeeper

pytestmark = shares_zookeeper

LOGIN = "masters:hunter2"


def with_password(url):
    return url.replace("zk://", f"zk://{LOGIN}@")


def session_at(url):
    return contextlib.closing(ZooKeeperSession(parse_zookeeper(url), DEADLINE))


def open_to_all(zookeeper, url):
    """What everyone may do to each node at and beneath the path, by the start of its name."""
    found = {}
    with zookeeper.client(auth_data=[("digest", LOGIN)]) as client:
        paths = [parse_zookeeper(url).path]
        for path in paths:
            paths += [f"{path}/{name}" for name in client.get_children(path)]
            for entry in client.get_acls(path)[0]:
                if entry.id == ANYONE_ID_UNSAFE:
                    name = path.removeprefix(paths[0]).rstrip("0123456789")
                    found[name] = found.get(name, 0) | entry.perms
    return found


@pytest.mark.parametrize(
    "flags", [["--authenticate_agents"], ["--insecure", "--authenticate_http_readonly"]]
)
def test_a_master_that_authenticates_refuses_an_address_without_a_password(
    ensemble, zookeeper, flags
):
    flags = [*flags, f"--credentials={credentials(ensemble)}", f"--work_dir={ensemble.root}"]
    assert "--zk has no password" in refusal("master", f"--zk={ensemble.url}", "--port=0", *flags)
    with zookeeper.client() as client:
        assert not client.exists(parse_zookeeper(ensemble.url).path)


def test_masters_that_gain_a_password_close_what_was_open(ensemble, zookeeper):
    url, path = ensemble.url, parse_zookeeper(ensemble.url).path
    secret_node = f"{path}/log_replicas/runrig-secret"
    old = ensemble.start_masters(1)
    assert "--zk has no password" in old.log.read_text()
    send(old, 10, **NOWHERE)
    ensemble.start_masters(2, zk=with_password(url))
    with zookeeper.client() as client:
        exposed = client.get(secret_node)[0].decode()
    job, _, _ = send(old, 10)  # The standbys have not locked the leader out.

    stop(old)
    leader = ensemble.await_leader(other_than=old)
    _, upload, archive = send(leader, **NOWHERE)
    (standby,) = set(ensemble.masters) - {old, leader}
    assert file_of(standby, upload).read_bytes() == archive
    assert open_to_all(zookeeper, url) == {"": Permissions.READ, "/json.info_": Permissions.READ}
    bearer = {"Authorization": f"Bearer {exposed}"}
    for master in (leader, standby):
        eventually(
            lambda m=master: m.request("POST", "/internal/copies/news", b"", bearer).status == 401
        )
        assert "hunter2" not in master.log.read_text() + str(master.get("/flags"))

    ensemble.start_agent()  # Neither it nor a client needs the password.
    assert ended(leader, job)["state"] == "succeeded"
    with Operator(url) as operator:
        assert len(operator.agents().agents) == 1
    old.spawn()
    assert old.process.wait(DEADLINE) != 0
    assert "denies access" in old.log.read_text()


def test_a_restore_with_a_password_closes_what_was_open(zookeeper, tmp_path):
    url = zookeeper.new_url()
    with session_at(url) as session:
        ZooKeeperStore(session).commit({"key": b"value"})
    succeed("backup", f"--zk={url}", tmp_path / "backup.gz")
    result = runrig("restore", f"--zk={with_password(url)}", tmp_path / "backup.gz")
    assert (result.returncode, "was open to all" in result.stderr) == (0, True)
    assert open_to_all(zookeeper, url) == {"": Permissions.READ}


def test_closing_reaches_every_node_and_spares_what_an_administrator_set(zookeeper, caplog):
    url = zookeeper.new_url()
    path, reader = parse_zookeeper(url).path, make_digest_acl("audit", "word", read=True)
    head = f"{path}/log_replicas/runrig"
    with session_at(url) as session, zookeeper.client() as client:
        store = ZooKeeperStore(session)
        for number in range(120):  # More nodes than one batch of requests.
            store.commit({f"key{number}": b"value"})
        client.set_acls(head, [*OPEN_ACL_UNSAFE, reader])
        client.set_acls(path, [make_acl("world", "anyone", read=True, create=True, delete=True)])
        with session_at(with_password(url)) as closer:
            close_open_nodes(closer)
            assert len(ZooKeeperStore(closer).load()) == 120
        with pytest.raises(NoAuthError):
            client.get(f"{head}/log-119.0")
    assert open_to_all(zookeeper, url).keys() == {""}
    assert "Anyone can join the election" in caplog.text
    with zookeeper.client(auth_data=[("digest", "audit:word")]) as client:
        assert client.get(head)
