"""Asking the masters themselves whether any leads, since ZooKeeper may be what is away."""

import asyncio
import contextlib
from collections.abc import Iterable

from runrig._agent.core.events import Leadership
from runrig._discovery.address import MASTER_PORT, Address, parse_address
from runrig._discovery.errors import ClientError
from runrig._discovery.masters import Masters

_NO_LEADER = b"No leader elected"
_MOST_BYTES = 8192


async def ask_masters(masters: Masters, known: Iterable[str], timeout: float) -> Leadership:
    """One master that names a leader outweighs any that know of none, which may be cut off.

    A standby learns late that its leader has stepped down, so the one that it names is asked too.
    """
    answers: dict[Address, Address | None] = {}  # Whom each names.
    asked: set[Address] = set()

    async def ask(address: Address) -> None:
        with contextlib.suppress(OSError, EOFError, ValueError, ClientError):
            answers[address] = named = await _leader_named_by(masters, address)
            if named:
                begin(named)

    def begin(address: Address) -> None:
        if address not in asked:
            asked.add(address)
            group.create_task(ask(address))

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout), asyncio.TaskGroup() as group:
            for address in masters.listed:
                begin(address)
            for text in known:
                with contextlib.suppress(ValueError):
                    begin(parse_address(text, MASTER_PORT))
    if any(named and answers.get(named, named) for named in answers.values()):
        return "led"
    return "vacant" if answers else "unknown"


async def _leader_named_by(masters: Masters, address: Address) -> Address | None:
    """Raises ValueError for an answer that is no master's, such as a proxy's own 503."""
    login = masters.login_at(address)
    reader, writer = await asyncio.open_connection(*address, ssl=login.tls)
    try:
        sent = {"Host": str(address), "Connection": "close", **login.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in sent.items())
        writer.write(f"GET /redirect HTTP/1.1\r\n{lines}\r\n".encode())
        first, *rest = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
        headers = {name.lower(): value for name, _, value in (row.partition(":") for row in rest)}
        status = first.split()[1:2]
        if status == ["307"]:
            return parse_address(headers.get("location", ""), MASTER_PORT)
        length = min(int(headers.get("content-length", 0)), _MOST_BYTES)
        if status == ["503"] and _NO_LEADER in await reader.readexactly(length):
            return None
        raise ValueError(first)
    except asyncio.LimitOverrunError as error:
        raise ValueError(str(error)) from None
    finally:
        writer.transport.abort()
