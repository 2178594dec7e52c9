"""What every store does, on a real file and on a real ZooKeeper."""

import asyncio
import contextlib
import random

import pytest

from runrig._internal.net.address import parse_zookeeper
from runrig._internal.store.committer import Committer
from runrig._internal.store.interface import PAGE_BYTES, PAGE_RECORDS, StoreError
from runrig._internal.store.namespace import Namespace
from runrig._internal.store.sqlite import SqliteStore
from runrig._internal.store.zookeeper import records
from runrig._internal.store.zookeeper.session import ZooKeeperSession
from tests.support.waiting import DEADLINE
from tests.support.zookeeper import shares_zookeeper


@pytest.fixture(params=["sqlite", pytest.param("zookeeper", marks=shares_zookeeper)])
def opened(request, tmp_path):
    """Opens the same store again and again, each time in a `with` block."""
    if request.param == "sqlite":
        yield lambda: contextlib.closing(SqliteStore(tmp_path / "records.db", 1))
        return
    url = parse_zookeeper(request.getfixturevalue("zookeeper").new_url())
    with contextlib.closing(ZooKeeperSession(url, DEADLINE)) as session:
        yield lambda: contextlib.closing(records.ZooKeeperStore(session))


def write(opened, writes):
    with opened() as store:
        store.commit(writes)


def read(opened, prefix=""):
    with opened() as store:
        return store.load(prefix)


def test_records_are_written_replaced_and_deleted(opened):
    assert read(opened) == {}
    write(opened, {"a": b"1", "b": b"2", "café/../\n": b""})
    write(opened, {"a": b"\0\xff", "b": None, "never there": None})
    assert read(opened) == {"a": b"\0\xff", "café/../\n": b""}


def test_large_values_and_many_records_come_back_in_bounded_pages(opened):
    noise = random.Random(1).randbytes
    large = {f"large/{n}": noise(3 * 2**20) for n in range(2)}
    many = {f"many/{n:05}-{'long' * 10}": noise(20) for n in range(30_000)}
    write(opened, large | many | {"other": b""})
    with opened() as store:
        assert list(store.page("large/")) == ["large/0"]
        page = store.page("many/")
        assert len(page) == PAGE_RECORDS and sum(map(len, page.values())) < PAGE_BYTES
        assert store.load("large/") == large
        assert list(store.scan("many/")) == list(many.items())
        store.commit(dict.fromkeys(large | many))
    assert read(opened) == {"other": b""}


def test_random_commits_agree_with_a_dictionary(opened, monkeypatch):
    for name, small in {"_PAGE_BYTES": 300, "_ENTRY_BYTES": 900, "_LOG_ENTRIES": 4}.items():
        monkeypatch.setattr(records, name, small)
    chance, model = random.Random(2), {}

    def key():
        return "".join(chance.choices("ab/é\U0001f600\uffff", k=chance.randint(1, 3)))

    def value():
        return chance.choice([None, None, b"", chance.randbytes(30), chance.randbytes(400)])

    for _ in range(8):
        with opened() as store:
            for _ in range(7):
                writes = {key(): value() for _ in range(chance.randint(1, 9))}
                store.commit(writes)
                model = {k: v for k, v in sorted((model | writes).items()) if v is not None}
                prefix, after = key()[:1], chance.choice(["", key()])
                expected = [(k, v) for k, v in model.items() if k.startswith(prefix) and k > after]
                assert list(store.page(prefix, after).items()) == expected
        assert read(opened) == model


def test_namespaces_are_apart_and_each_has_its_own_format(opened):
    async def use(name, format_version, writes):
        with opened() as store:
            committer = Committer(store)
            try:
                namespace = await Namespace.open(committer, name, format_version)
                await namespace.commit(writes)
                return await namespace.load()
            finally:
                await committer.close()

    assert asyncio.run(use("jobs2", 2, {"key": b"2"})) == {"key": b"2"}
    assert asyncio.run(use("jobs", 1, {"key": b"1", "": b""})) == {"": b"", "key": b"1"}
    before = read(opened)
    with pytest.raises(StoreError, match=r"namespace 'jobs2' of .+ has format 2, from a newer"):
        asyncio.run(use("jobs2", 1, {"key": None}))
    assert read(opened) == before

    write(opened, {"jobs": None})
    with pytest.raises(StoreError, match=r"namespace 'jobs' of .+ is damaged"):
        asyncio.run(use("jobs", 1, {}))
