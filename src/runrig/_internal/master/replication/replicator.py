"""Each master in the election follows the history of each other, and the leader's uploads."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.ids import UPLOAD_ID
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.replication import peer as protocol
from runrig._internal.master.replication.peer import (
    DamagedCopy,
    Peer,
    Revision,
    SyncRequest,
    SyncResponse,
    UploadListing,
)
from runrig._internal.master.replication.replica import REPLICA_ERRORS, Replica
from runrig._internal.net.http_client import TransferError
from runrig._internal.queue import upload_records
from runrig._internal.server.guard import Access
from runrig._internal.server.messages import Reply, Request, Response, Sliced
from runrig._internal.server.routes import POST, Router, path_parts

if TYPE_CHECKING:
    from runrig._internal.store.zookeeper.election import Member, Roster

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_FULL_DISK_PAUSE_SECONDS = 10.0
_SLICE_BYTES = 256 * 2**10
_log = Logger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class LeaderHooks(Protocol):
    """What the exchange needs of a master that leads."""

    def listing(self, after: int | None) -> UploadListing | None: ...

    def roster_changed(self) -> None: ...

    def asked(self, question: SyncRequest) -> None: ...

    def progressed(self, address: str) -> None: ...

    def caught_up_with(self, peer: Peer, news: SyncResponse) -> None: ...


class Replicator:
    """It lasts from the master's start to its exit. Close it."""

    def __init__(self, config: MasterConfig, own_address: str) -> None:
        self.holdings = Replica(config.work_dir)
        self.members: tuple[Member, ...] = ()  # Of the election, in which a lone master is not.
        self.seen: set[str] = set()  # The addresses of the other masters that it has met.
        self.peers: dict[str, Peer] = {}  # By address: the others that keep copies.
        self.leading: LeaderHooks | None = None
        self.stamp = Revision(secrets.token_hex(8))
        self._config, self.own_address = config, own_address
        self._thread = ThreadPoolExecutor(1, "copies")
        self._followers: dict[Peer, asyncio.Task[None]] = {}
        self._news = asyncio.Event()

    def add_routes(self, router: Router) -> None:
        router.add(protocol.SYNC_PATH, self._answer, POST, access=Access.MASTER)
        router.add(protocol.UPLOAD_PATH, self._serve_upload, ("GET",), access=Access.MASTER)

    async def close(self) -> None:
        await cancel_and_wait(*self._followers.values(), ignore_errors=True)
        self._thread.submit(self.holdings.close)
        self._thread.shutdown()

    async def on_disk(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For the methods of `holdings`."""
        call = functools.partial(work, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)

    def announce(self, *, new_series: bool = False) -> int:
        """Wake those who wait for news. A new series makes them ask for the whole list."""
        series = secrets.token_hex(8) if new_series else self.stamp.series
        self.stamp = Revision(series, self.stamp.number + 1)
        self._news.set()
        self._news = asyncio.Event()
        return self.stamp.number

    def others(self) -> dict[str, Member]:
        """By address. A master that has restarted has two nodes for a while: the later counts."""
        members = {str(protocol.address_of(member)): member for member in self.members}
        members.pop(self.own_address, None)
        return members

    def set_roster(self, roster: Roster) -> None:
        self.members = roster.members
        self.seen |= self.others().keys()
        old, self.peers = self.peers, {}
        if self._config.keeps_files and roster.secret:
            guard = self._config.guard
            is_same, guard.masters_secret = guard.masters_secret == roster.secret, roster.secret
            for address, member in self.others().items():
                if is_same and address in old and old[address].member == member:
                    self.peers[address] = old.pop(address)
                elif member.keeps_copies:
                    peer = self.peers[address] = Peer(member, roster.secret, guard.own_clients_tls)
                    self._followers[peer] = asyncio.create_task(self._follow(peer))
        for peer in old.values():
            self._followers.pop(peer).cancel()
        if self.leading:
            self.leading.roster_changed()

    # Answering

    async def _answer(self, request: Request) -> Reply:
        try:
            question = msgspec.msgpack.decode(request.body, type=SyncRequest)
        except ValueError as error:
            raise Refusal(f"This is not a master's question: {error}") from None
        if self.leading:
            self.leading.asked(question)
        if question.done == self.stamp and question.cluster == self.holdings.label.cluster:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), protocol.POLL_SECONDS)
        stamp, listing = self.stamp, None  # Before the history is read, which is then no older.
        if self.leading and question.asker:
            is_known = question.listed.series == stamp.series
            listing = self.leading.listing(question.listed.number if is_known else None)

        def read() -> SyncResponse:
            label = self.holdings.label
            is_ours = label.cluster and label.cluster == question.cluster
            page = self.holdings.page(question.held) if is_ours else None
            return SyncResponse(label.cluster, stamp, label.has_backup, listing, page)

        try:
            news = await self.on_disk(read)
        except REPLICA_ERRORS as error:
            raise Refusal(str(error), ErrorCode.INTERNAL) from None
        return Response(200, msgspec.msgpack.encode(news), "application/msgpack")

    def _serve_upload(self, request: Request) -> Reply:
        asker = request.query.get("asker", "")

        def progressed() -> None:
            if self.leading:
                self.leading.progressed(asker)

        if reply := upload_reply(self.holdings.uploads, path_parts(request)[-1], progressed):
            return reply
        raise Refusal("This master has no such upload", ErrorCode.NOT_FOUND)

    # Following

    async def _follow(self, peer: Peer) -> None:
        question = SyncRequest(cluster="", held={}, asker=self.own_address)
        pause, last_failure = _FIRST_PAUSE_SECONDS, None
        while True:
            try:
                question = await self._catch_up(peer, question)
                pause, last_failure = _FIRST_PAUSE_SECONDS, None
            except (TransferError, *REPLICA_ERRORS) as error:
                is_local = not isinstance(error, TransferError)
                failure = getattr(error, "strerror", None) or str(error)
                if failure != last_failure and (is_local or pause == _LONGEST_PAUSE_SECONDS):
                    _log.warning("Cannot copy from the master at {}: {}", peer.address, error)
                    last_failure = failure
                if is_local:  # It is told at once, so that it does not wait, and asked for nothing.
                    question = replace(question, cluster="", done=Revision(), problem=failure)
                    with contextlib.suppress(TransferError):
                        await peer.ask(question)
                await asyncio.sleep(pause)
                longest = _FULL_DISK_PAUSE_SECONDS if is_local else _LONGEST_PAUSE_SECONDS
                pause = min(2 * pause, longest)

    async def _catch_up(self, peer: Peer, last: SyncRequest) -> SyncRequest:
        """Ask once, and take what the answer offers. Returns the next question."""
        holdings = self.holdings
        cluster, held = await self.on_disk(
            lambda: (holdings.label.cluster, holdings.positions() if holdings.label.cluster else {})
        )
        if cluster != last.cluster:
            last = replace(last, listed=Revision(), done=Revision())
        news = await peer.ask(question := replace(last, cluster=cluster, held=held))
        if news.listing and self.members[0] == peer.member:
            before = holdings.label
            await self.on_disk(holdings.adopt, news.cluster, news.listing.restored)
            if (holdings.label.cluster, holdings.label.has_backup) != (cluster, before.has_backup):
                self.announce()
                return question
            await self._mirror(peer, news.listing)
            question = replace(question, listed=news.stamp)
        elif news.listing or news.cluster != cluster:  # One of the two has yet to hear who leads.
            await asyncio.sleep(_LONGEST_PAUSE_SECONDS / 4)
            return question
        if news.page:
            if await self.on_disk(holdings.merge, cluster, news.page):
                self.announce()
            if not news.page.is_last:
                return replace(question, problem=None)
        if self.leading:
            self.leading.caught_up_with(peer, news)
        return replace(question, done=news.stamp, problem=None)

    async def _mirror(self, leader: Peer, listing: UploadListing) -> None:
        """One that the leader lacks is passed over: it lists it again when it has it."""
        holdings = self.holdings
        listed = {upload_id: entry for upload_id, entry in listing.uploads.items() if entry}
        if listing.is_whole:
            await self.on_disk(holdings.drop_all_but, listed.keys())
        elif dropped := listing.uploads.keys() - listed.keys():
            await self.on_disk(holdings.drop, dropped)
        lacking = await self.on_disk(holdings.lacking, listed.keys()) if listed else set()
        for upload_id in sorted(lacking, key=lambda each: -listed[each].used_at):
            try:
                await leader.fetch(upload_id, listed[upload_id], holdings.uploads, self.own_address)
            except DamagedCopy as error:
                _log.error("Cannot copy the upload {}...: {}", upload_id[:8], error)


def upload_reply(
    directory: Path, upload_id: str, on_slice: Callable[[], None] = lambda: None
) -> Sliced | None:
    """None if there is no such file."""
    path = upload_records.file_of(directory, upload_id)
    if not (UPLOAD_ID.fullmatch(upload_id) and path.is_file()):
        return None

    def slices() -> Iterator[bytes]:
        with path.open("rb") as file:
            while piece := file.read(_SLICE_BYTES):
                on_slice()
                yield piece

    return Sliced(slices(), "application/gzip")
