"""The queue's end of its channel, with the test as its master."""

import asyncio
import socket

import pytest

from runrig._internal.auth.acls import Users
from runrig._internal.base.errors import ErrorCode
from runrig._internal.queue import channel
from runrig._internal.queue.service import QueueService


def heard_until_answered(directory, route, **query):
    """What a queue that has just started sends, up to its answer to one read."""

    async def main():
        (ours, theirs), inbox = socket.socketpair(), asyncio.Queue()
        serving = asyncio.create_task(QueueService().serve(theirs))
        master = channel.Channel(channel.ToMaster, inbox.put_nowait)
        await master.open(ours)
        history = str(directory / "history.db")
        master.send(channel.Start("queue", str(directory), history))
        master.send(channel.Ping())
        master.send(
            channel.UserRequest(0, "GET", route, query, b"", None, True, Users(), Users(), True)
        )
        heard = [await inbox.get()]
        while not isinstance(heard[-1], channel.UserResponse):
            heard.append(await inbox.get())
        master.abort("done")
        await serving
        return heard

    return asyncio.run(asyncio.wait_for(main(), 30))


def test_a_queue_that_cannot_start_says_why_and_leaves_pings_unanswered(tmp_path):
    (tmp_path / "history.db").mkdir()
    (answer,) = heard_until_answered(tmp_path, "")
    assert answer.error is ErrorCode.INTERNAL and b"history.db" in answer.body
    (tmp_path / "history.db").rmdir()
    pong, answer = heard_until_answered(tmp_path, "")
    assert (pong, answer.error) == (channel.Pong(), None)


@pytest.mark.parametrize(("route", "name"), [("", "first"), ("changes", "cursor")])
def test_a_number_that_the_history_cannot_hold_is_refused(tmp_path, route, name):
    assert (
        heard_until_answered(tmp_path, route, **{name: str(2**63)})[-1].error is ErrorCode.INVALID
    )
