"""What only the ZooKeeper store has to get right: fencing, lost answers, ACLs and damage."""

import contextlib
import json
import random

import pytest
from kazoo.exceptions import NoAuthError

from runrig._internal.net.address import parse_zookeeper
from runrig._internal.store.interface import StoreError
from runrig._internal.store.zookeeper import records
from runrig._internal.store.zookeeper.records import ZooKeeperStore, snapshot
from runrig._internal.store.zookeeper.session import SessionOver, ZooKeeperSession
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE
from tests.support.zookeeper import shares_zookeeper

pytestmark = shares_zookeeper

LARGE = {f"large{n}": random.Random(n).randbytes(600_000) for n in range(3)}


class Place:
    def __init__(self, zookeeper, stack, credentials=None):
        self.zookeeper, self._stack = zookeeper, stack
        self.url = zookeeper.new_url(credentials)
        self.path = parse_zookeeper(self.url).path
        self.head = f"{self.path}/log_replicas/runrig"
        self.client = stack.enter_context(zookeeper.client())

    def session(self, url=None, seconds=DEADLINE):
        session = ZooKeeperSession(parse_zookeeper(url or self.url), seconds)
        return self._stack.enter_context(contextlib.closing(session))

    def store(self, url=None, fence=None):
        return ZooKeeperStore(self.session(url), fence)

    def through_a_proxy(self):
        proxy = self._stack.enter_context(Proxy(self.zookeeper.port))
        return proxy, self.url.replace(self.zookeeper.address, proxy.address)

    def nodes(self):
        paths = [self.head, *(f"{self.head}/{n}" for n in self.client.get_children(self.head))]
        return {path: self.client.get(path) for path in paths}


@pytest.fixture
def place(zookeeper):
    with contextlib.ExitStack() as stack:
        yield Place(zookeeper, stack)


@pytest.mark.parametrize("writes", [{"key": b"stale"}, LARGE], ids=["small", "large"])
def test_a_store_that_another_has_claimed_takes_no_write(place, writes):
    old = place.store()
    cluster, epoch = old.claim()
    old.commit({"key": b"first"})
    same_cluster, later_epoch = place.store().claim()
    assert same_cluster == cluster and later_epoch > epoch
    before = place.nodes()
    with pytest.raises(SessionOver, match="another master has taken over"):
        old.commit(writes)
    assert place.nodes() == before


def test_a_leader_whose_node_has_gone_is_fenced_before_anyone_claims(place):
    fence = place.client.create(f"{place.path}/json.info_0", makepath=True)
    store = place.store(fence=fence)
    store.commit({"key": b"first"})
    place.client.delete(fence)
    with pytest.raises(SessionOver):
        store.commit({"key": b"stale"})
    assert place.store().load() == {"key": b"first"}


@pytest.mark.parametrize(
    ("request_with", "writes"),
    [(b"/log-1.0", {"key": b"second"}), (b"-1.0", LARGE), (b'"log_start":1', LARGE)],
    ids=["an entry", "a page", "the head"],
)
def test_a_write_whose_answer_is_lost_is_settled(place, request_with, writes):
    proxy, url = place.through_a_proxy()
    store = place.store(url)
    store.commit({"key": b"first"})
    proxy.lose_answer_to(request_with)
    store.commit(writes)
    assert len(proxy.links) > 1
    store.commit({"later": b""})
    assert place.store().load() == {"key": b"first", "later": b""} | writes


def test_a_session_ends_when_zookeeper_is_out_of_reach_for_its_timeout(place):
    proxy, url = place.through_a_proxy()
    session = place.session(url)
    store = ZooKeeperStore(session)
    session.seconds = 0.3
    with proxy.outage(), pytest.raises(SessionOver, match="no word from zk://"):
        store.commit({"key": b""})
    with pytest.raises(SessionOver):
        store.commit({"key": b""})
    assert place.store().load() == {}


def test_a_large_commit_that_is_cut_short_leaves_nothing_and_is_swept(place, monkeypatch):
    session = place.session()
    store, call, calls = ZooKeeperStore(session), session.call, iter(range(2))
    store.commit({"key": b"first"})
    monkeypatch.setattr(session, "call", lambda request: (next(calls), call(request))[1])
    with pytest.raises(StopIteration):
        store.commit(LARGE | {"key": b"second"})
    assert len(place.nodes()) == 4  # The head, the log's entry and two pages.

    store = place.store()
    assert store.load() == {"key": b"first"}
    store.commit({"zeros": bytes(600_000)})
    assert sum(len(data) for data, _ in place.nodes().values()) < 10_000


def test_a_snapshot_is_of_one_moment_though_the_leader_rewrites_meanwhile(place, monkeypatch):
    monkeypatch.setattr(records, "_PAGE_BYTES", 20)
    monkeypatch.setattr(records, "_ENTRY_BYTES", 0)
    leader, session = place.store(), place.session()
    leader.commit(dict.fromkeys("abcdef", b"old"))
    read_all, changes = session.read_all, [dict.fromkeys("abcdef", b"new")]

    def read_and_interfere(paths):
        first = read_all(paths[:3])
        if changes:
            leader.commit(changes.pop())
        return first + read_all(paths[3:])

    monkeypatch.setattr(session, "read_all", read_and_interfere)
    copy = snapshot(session)
    leader.commit(dict.fromkeys("abcdef"))
    assert copy.load() == dict.fromkeys("abcdef", b"new")


def test_credentials_keep_everyone_else_out(zookeeper):
    with contextlib.ExitStack() as stack:
        place = Place(zookeeper, stack, "masters:right")
        place.store().commit({"key": b"secret"})
        assert place.store().load() == {"key": b"secret"}
        for login in ("", "masters:wrong@"):
            with pytest.raises(StoreError, match="denies access") as refusal:
                place.store(place.url.replace("masters:right@", login))
            assert "wrong" not in str(refusal.value)
        for trespass in (
            lambda: place.client.get(f"{place.head}/log-0.0"),
            lambda: place.client.delete(f"{place.head}/log-0.0"),
            lambda: place.client.create(f"{place.path}/json.info_"),
        ):
            with pytest.raises(NoAuthError):
                trespass()


def _largest(place):
    return max(place.nodes().items(), key=lambda node: len(node[1][0]))


def _flip_a_bit(place):
    path, (data, _) = _largest(place)
    place.client.set(path, data[:99] + bytes([data[99] ^ 1]) + data[100:])


DAMAGE = {
    "format 2, from a newer release": lambda place: place.client.set(
        place.head, json.dumps({"format": 2}).encode()
    ),
    "damaged at .+/runrig: ": lambda place: place.client.set(place.head, b""),
    "log-0.0 is missing": lambda place: place.client.delete(f"{place.head}/log-0.0"),
    r"-\d\.0 is missing": lambda place: place.client.delete(_largest(place)[0]),
    "incorrect data check": _flip_a_bit,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_newer_or_damaged_data_is_refused_by_name_and_untouched(place, cause):
    store = place.store()
    store.commit(LARGE)
    store.commit({"key": b""})
    DAMAGE[cause](place)
    before = place.nodes()
    with pytest.raises(StoreError, match=cause) as refusal:
        place.store().load()
    assert place.url in str(refusal.value)
    assert place.nodes() == before


def test_a_path_that_zookeeper_refuses_is_named(place):
    with pytest.raises(StoreError, match=r"cannot (use|write to) .*zk://.*BadArguments"):
        place.store(f"{place.url}/\U0001f600").commit({})
