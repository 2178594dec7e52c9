"""The dialer against a scripted master on loopback."""

import asyncio
import contextlib
import time

from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.link import messages
from runrig._internal.net.link.connection import LinkToAgent
from runrig._internal.net.link.dialer import Dialer
from runrig._internal.net.link.leader_watcher import LeaderWatcher
from runrig._internal.net.link.pacing import Pacer
from runrig.wire import mesos
from tests.support.waiting import DEADLINE

MASTER = mesos.MasterInfo("master", 0, 5050)


class Script:
    """Both ends. Each connection is answered with the next of `answers`."""

    def __init__(self, *answers, epochs=()):
        self.epochs = list(epochs)
        self.answers, self.seen, self.warnings = list(answers), [], []
        self.frames = asyncio.Queue()

    def link_opened(self):
        self.seen.append("opened")
        self.dialer.send(messages.FrameworkEnded("first"))
        self.dialer.send(messages.FrameworkEnded("second"))

    def link_received(self, message):
        self.seen.append(type(message).__name__)

    def link_closed(self):
        self.seen.append("closed")

    async def serve(self, reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            epoch = f"Runrig-Epoch: {self.epochs.pop(0)}\r\n" if self.epochs else ""
            writer.write(f"HTTP/1.1 101 Switching Protocols\r\n{epoch}\r\n".encode())
            link = LinkToAgent(self.frames.put_nowait, print, Pacer())
            link.connection_made(writer.transport)
            link.data_received(await reader.read(4096))
            link.send(self.answers.pop(0) if self.answers else [])
            while data := await reader.read(4096):
                link.data_received(data)

    async def play(self, frames):
        async with await asyncio.start_server(self.serve, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            self.dialer = Dialer(
                LeaderWatcher(Masters(f"127.0.0.1:{port}")), self, warn=self.warnings.append
            )
            dialling = asyncio.create_task(self.dialer.run())
            async with asyncio.timeout(DEADLINE):
                received = [await self.frames.get() for _ in range(frames)]
            dialling.cancel()
            await asyncio.wait([dialling])
        return received


def test_one_turns_messages_share_a_frame_and_pings_are_answered():
    script = Script([messages.Registered("agent", MASTER, DEADLINE), messages.Ping()])
    greeting, pong = asyncio.run(script.play(2))
    assert (len(greeting), [type(message) for message in pong]) == (2, [messages.Pong])
    assert pong[0].sent_at <= time.monotonic()
    assert script.seen == ["opened", "Registered", "closed"]


def test_a_silent_master_is_dialled_again():
    script = Script([messages.Registered("agent", MASTER, 0.05)])
    asyncio.run(script.play(2))
    assert script.seen[:4] == ["opened", "Registered", "closed", "opened"]
    assert "silent for 0.05 seconds" in script.warnings[0]


def test_a_refusal_is_logged_once_and_tried_again():
    script = Script(*[[messages.RegistrationRefused("the disk is full")]] * 3)
    asyncio.run(script.play(4))
    (warning,) = script.warnings
    assert "the disk is full" in warning


def test_a_deposed_master_is_refused_but_a_rebuilt_cluster_is_not():
    welcome, order = messages.Registered("agent", MASTER, 0.05), messages.ShutdownFramework("f")
    answers = [[welcome], [welcome, order], [welcome], [welcome]]
    script = Script(*answers, epochs=["old/8", "old/7", "old/8", "rebuilt/1"])
    asyncio.run(script.play(3))
    assert script.seen[:7] == ["opened", "Registered", "closed"] * 2 + ["opened"]
    assert script.epochs == []
    assert "deposed" in script.warnings[1]
