"""Many agents that speak at once, over real sockets. Each message takes a pass's whole share."""

import asyncio
import socket
import time

import msgspec
import uvloop

from runrig._internal.net.link import messages, pacing
from runrig._internal.net.link.connection import LinkToAgent
from runrig._internal.net.link.pacing import Pacer
from tests.support.waiting import DEADLINE

BODY = msgspec.msgpack.encode([messages.Pong()])
FRAME = len(BODY).to_bytes(4) + BODY


class Master:
    def __init__(self):
        self.pacer, self.heard, self.closed, self.passes = Pacer(), [], {}, 0
        self._count_passes()

    def _count_passes(self):
        self.passes += 1
        asyncio.get_running_loop().call_soon(self._count_passes)

    async def join(self, name, fails=False):
        def hear(_):
            assert name not in self.closed and not fails
            self.heard.append((name, self.passes))
            time.sleep(pacing._SECONDS_PER_ITERATION)

        ours, theirs = socket.socketpair()
        link = LinkToAgent(hear, lambda cause: self.closed.update({name: cause}), self.pacer)
        await asyncio.get_running_loop().connect_accepted_socket(lambda: link, ours)
        return theirs

    def names(self):
        return sorted(name for name, _ in self.heard)

    async def until(self, condition):
        async with asyncio.timeout(DEADLINE):
            while not condition():
                await asyncio.sleep(0)


def test_the_loop_gets_on_with_other_things_between_agents_and_nothing_is_lost():
    async def scene():
        master = Master()
        agents = [await master.join(name) for name in range(8)]
        for agent in agents:
            agent.send(FRAME)
        await master.until(lambda: len(master.heard) == 8)
        assert len({when for _, when in master.heard}) == 8

        for _ in range(4):  # Those that still await their turn are not read meanwhile.
            for agent in agents:
                agent.send(FRAME)
            await asyncio.sleep(0)
        await master.until(lambda: len(master.heard) == 40)
        assert master.names() == sorted([*range(8)] * 5)
        for agent in agents:
            agent.close()
        await master.until(lambda: len(master.closed) == 8)

    uvloop.run(scene())


def test_last_words_are_heard_and_a_message_that_fails_ends_only_its_own_link():
    async def scene():
        master = Master()
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)
        agents = [await master.join(name, fails=name == 4) for name in range(8)]
        for agent in agents:
            agent.send(FRAME)
        for agent in agents[5:]:
            agent.close()
        await master.until(lambda: len(master.heard) == 7 and len(master.closed) == 4)
        assert master.names() == [0, 1, 2, 3, 5, 6, 7]
        assert sorted(master.closed) == [4, 5, 6, 7]
        for agent in agents:
            agent.close()
        await master.until(lambda: len(master.closed) == 8)

    uvloop.run(scene())
