"""Group commit, on a disk that takes as long as the test says."""

import asyncio
import functools
import queue

from runrig._internal.store.committer import Committer
from runrig._internal.store.interface import Deposed, StoreError
from tests.support.waiting import DEADLINE


def on_event_loop(test):
    return functools.wraps(test)(lambda: asyncio.run(test()))


class HeldStore:
    """Each commit waits for an outcome: None, or the error to raise."""

    def __init__(self):
        self.begun, self.outcomes = queue.Queue(), queue.Queue()
        self.closed = False

    def commit(self, writes):
        assert not self.closed
        self.begun.put(dict(writes))
        if error := self.outcomes.get(timeout=DEADLINE):
            raise error

    def close(self):
        self.closed = True

    async def next_commit(self):
        return await asyncio.to_thread(self.begun.get, timeout=DEADLINE)


class Scene:
    def __init__(self):
        self.store, self.answers = HeldStore(), []
        self.committer = Committer(self.store)

    def submit(self, name, **writes):
        self.committer.submit(writes, lambda failure: self.answers.append((name, failure)))


@on_event_loop
async def test_what_is_submitted_during_a_commit_shares_the_next_and_waits_for_it():
    scene = Scene()
    scene.submit("first", a=b"1")
    assert await scene.store.next_commit() == {"a": b"1"}
    scene.submit("second", a=b"2", b=b"2")
    scene.submit("no writes")
    scene.submit("third", b=None)
    assert scene.answers == []

    scene.store.outcomes.put(None)
    assert await scene.store.next_commit() == {"a": b"2", "b": None}
    assert scene.answers == [("first", None)]

    scene.store.outcomes.put(None)
    await scene.committer.close()
    assert scene.answers[1:] == [("second", None), ("no writes", None), ("third", None)]
    assert scene.store.closed


@on_event_loop
async def test_a_failure_reaches_everyone_in_that_commit_and_nobody_else():
    scene, failure = Scene(), StoreError("the disk is full")
    scene.submit("first", a=b"1")
    scene.submit("second", b=b"2")
    await scene.store.next_commit()
    scene.submit("later", c=b"3")
    scene.store.outcomes.put(failure)
    scene.store.outcomes.put(None)
    await scene.committer.close()
    assert scene.answers == [("first", failure), ("second", failure), ("later", None)]
    assert await scene.store.next_commit() == {"c": b"3"}


@on_event_loop
async def test_nothing_to_write_leaves_the_disk_alone():
    scene = Scene()
    scene.submit("no writes")
    await scene.committer.close()
    assert scene.answers == [("no writes", None)]
    assert scene.store.begun.empty()


@on_event_loop
async def test_a_callback_that_raises_spares_the_others():
    scene, faults = Scene(), []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    scene.committer.submit({}, lambda _: 1 / 0)
    scene.submit("bystander")
    await scene.committer.close()
    assert scene.answers == [("bystander", None)]
    assert [type(fault["exception"]) for fault in faults] == [ZeroDivisionError]


@on_event_loop
async def test_nobody_is_told_an_outcome_that_is_unknown():
    scene = Scene()
    scene.submit("unknown", a=b"1")
    await scene.store.next_commit()
    scene.submit("behind it")
    scene.store.outcomes.put(Deposed("the session has expired"))
    await scene.committer.close()
    scene.submit("later")
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert scene.answers == []
