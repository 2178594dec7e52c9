"""Asking the masters themselves whether any leads, since ZooKeeper may be what is away."""

import asyncio
import contextlib
from collections.abc import Iterable

from runrig._internal.agent.core.events import Leadership
from runrig._internal.net.address import MASTER_PORT, Address, parse_address, redirect_target
from runrig._internal.net.discovery.masters import NO_LEADER_BODY, NO_LEADER_HEADER, Masters
from runrig._internal.net.errors import ClientError
from runrig._internal.net.http_client.asynchronous import AsyncResponse, TransferError, request


async def ask_masters(masters: Masters, known: Iterable[str], timeout: float) -> Leadership:
    """Return whether any master leads, by asking the listed and the `known` ones.

    One master that names a leader outweighs any that know of none, which may be cut off. A standby
    learns late that its leader has stepped down, so the one that it names is asked too.
    """
    answers: dict[Address, Address | None] = {}  # Whom each names.
    asked: set[Address] = set()

    async def ask(address: Address) -> None:
        with contextlib.suppress(OSError, TransferError, ValueError, ClientError):
            answers[address] = named = await _leader_named_by(masters, address, timeout)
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


async def _leader_named_by(masters: Masters, address: Address, timeout: float) -> Address | None:
    """Return the leader that a master names, or None if it knows of none.

    Raises ValueError for an answer that is no master's, such as a proxy's own 503.
    """
    login = masters.login_at(address)
    async with request(address, login.tls, login.headers, "/redirect", timeout=timeout) as answer:
        if answer.status == 307:
            return redirect_target(answer.location)
        if answer.status == 503 and await _is_from_standby(answer):
            return None
        raise ValueError(answer.status)


async def _is_from_standby(answer: AsyncResponse) -> bool:
    """Whether a 503 is a master's. One that is not upgraded yet can be told only by the body."""
    return NO_LEADER_HEADER.lower() in answer.headers or NO_LEADER_BODY in await answer.cause()
