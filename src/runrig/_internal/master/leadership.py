"""A master's two conditions: leading for a `Term`, and redirecting clients as a `Standby`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from runrig._internal.net.discovery.masters import NO_LEADER_BODY, NO_LEADER_HEADER
from runrig._internal.net.http_server.messages import Handler, HttpRequest, HttpResponse, Reply
from runrig._internal.net.http_server.routes import Router, path_parts
from runrig._internal.net.link.connection import Epoch
from runrig._internal.store.committer import Committer
from runrig.wire import mesos


async def _unelected() -> None:
    """Claim no epoch. A lone master needs none, because the lock on its store keeps others out."""


@dataclass(frozen=True)
class Term:
    """One period of leadership, from an election (or a lone master's start) to its loss."""

    info: mesos.MasterInfo  # With an id that no other term has.
    committer: Committer
    claim: Callable[[], Awaitable[Epoch | None]] = _unelected  # Once the store has proved sound.
    # False from when another might lead. A master that was paused learns it here first.
    is_current: Callable[[], bool] = lambda: True


_ABOUT_THIS_PROCESS = frozenset({"health", "version", "flags", "metrics", "logging", "files"})
_COPIES = ["internal", "copies"]
_SCHEDULER = ["api", "v1", "scheduler"]


class Standby:
    """The HTTP handler of a master that does not lead. It redirects to the one that does.

    Questions about this process are answered here. As in Mesos, a redirect names no scheme, so that
    the client keeps its own.
    """

    def __init__(self, own: Router, ask_again: Handler) -> None:
        self._own = own
        self._ask_again = ask_again
        self._leader: mesos.MasterInfo | None = None
        self._has_gone: Callable[[], Awaitable[bool]] | None = None
        self._settled = asyncio.Event()
        self._settled.set()

    def follow(
        self, leader: mesos.MasterInfo | None, has_gone: Callable[[], Awaitable[bool]] | None = None
    ) -> None:
        """Redirect to `leader` from now on, or with None answer 503. `has_gone` asks afresh."""
        self._leader, self._has_gone = leader, has_gone
        self._settled.set()

    def hold(self) -> None:
        """Make requests wait until `follow`, so that they survive this master's taking over."""
        self._leader = None
        self._settled.clear()

    def __call__(self, request: HttpRequest) -> Reply | Awaitable[Reply]:
        parts = path_parts(request)
        if parts[:1] == ["master"]:
            del parts[0]
        if (parts and parts[0] in _ABOUT_THIS_PROCESS) or parts[:2] == _COPIES:
            return self._own(request)
        if not self._settled.is_set():
            return self._answer_later(request)
        if (leader := self._leader) is None:
            return _no_leader()
        rest = "" if parts == ["redirect"] else request.target.decode(errors="replace")
        if not rest.startswith("/"):  # It would become part of the host's name.
            rest = ""
        location = f"//{leader.hostname}:{leader.port}{rest}"
        redirect = HttpResponse(307, headers={"Location": location})
        if parts == _SCHEDULER and self._has_gone:
            return _unless_gone(redirect, self._has_gone)
        return redirect

    async def _answer_later(self, request: HttpRequest) -> Reply:
        await self._settled.wait()
        reply = self._ask_again(request)
        return reply if isinstance(reply, Reply) else await reply


def _no_leader() -> HttpResponse:
    return HttpResponse.text(503, NO_LEADER_BODY, {"Retry-After": "1", NO_LEADER_HEADER: "1"})


async def _unless_gone(redirect: HttpResponse, has_gone: Callable[[], Awaitable[bool]]) -> Reply:
    """Return a scheduler's redirect, unless that leader has just gone.

    A scheduler may hear from ZooKeeper that this master leads before this master does. If it were
    sent back then, a client such as pymesos would dial the old leader for ever.
    """
    return _no_leader() if await has_gone() else redirect
