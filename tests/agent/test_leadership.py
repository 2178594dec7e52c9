"""What an agent concludes from the masters' own word on who leads."""

import asyncio
import contextlib
import functools

import pytest

from runrig._internal.agent.leadership import ask_masters
from runrig._internal.net.discovery.masters import Masters
from tests.support.transport import HOST

NO_LEADER, SILENT, PROXY, GARBAGE = "No leader elected", "", "Bad gateway", "\0"
REWORDED = "An election is under way"  # It comes with the header, which NO_LEADER lacks.


async def _ask(answers, host=HOST):
    """A number is the place of the master that is named. Only the first two are known."""
    addresses = []

    async def serve(answer, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if f"Host: {HOST}:".encode() not in await reader.readuntil(b"\r\n\r\n"):
                text = "HTTP/1.1 403 Not a name of this server\r\nContent-Length: 0\r\n\r\n"
            elif isinstance(answer, int):
                text = f"HTTP/1.1 307 Moved\r\nLocation: //{addresses[answer]}\r\n\r\n"
            else:
                mark = "Runrig-No-Leader: 1\r\n" if answer == REWORDED else ""
                text = f"HTTP/1.1 503 Away\r\n{mark}Content-Length: {len(answer)}\r\n\r\n{answer}"
            writer.write({SILENT: b"", GARBAGE: bytes(100_000)}.get(answer, text.encode()))
            await reader.read()

    async with contextlib.AsyncExitStack() as stack:
        for answer in answers:
            server = await asyncio.start_server(functools.partial(serve, answer), HOST, 0)
            await stack.enter_async_context(server)
            addresses.append(f"{host}:{server.sockets[0].getsockname()[1]}")
        timeout = 0.5 if SILENT in answers else 30
        return await ask_masters(Masters(addresses[0]), addresses[1:2], timeout)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([NO_LEADER, NO_LEADER], "vacant"),
        ([PROXY, REWORDED], "vacant"),
        ([SILENT, NO_LEADER], "vacant"),
        ([NO_LEADER, 1], "led"),
        ([NO_LEADER, 2, SILENT], "led"),
        ([NO_LEADER, 0], "vacant"),
        ([SILENT, 2, NO_LEADER], "vacant"),
        ([PROXY, GARBAGE], "unknown"),
    ],
)
def test_a_named_leader_counts_unless_it_denies_that_itself(answers, expected):
    assert asyncio.run(_ask(answers)) == expected


def test_a_master_is_heard_under_a_name_that_it_does_not_know():
    assert asyncio.run(_ask([NO_LEADER], host="localhost")) == "vacant"
