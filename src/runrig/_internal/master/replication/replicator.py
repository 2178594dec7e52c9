"""Keeps this master's files up to date with the other masters', and serves theirs in turn.

Every master in the election follows every other, each in a task that long-polls (`_follow`).
History is merged from all of them, because a former leader may hold rows that the present one
lacks. Uploads are mirrored from the leader alone, since only it knows which are still listed.

Any change here raises `revision`, which wakes the requests that are being held. A request also says
which revision its asker has reached, and that is how the leader learns that a standby has caught
up. All disk work runs in one thread.
"""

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

from runrig._internal.base.backoff import backoff_delay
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
from runrig._internal.net.http_client.asynchronous import TransferError
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpRequest, HttpResponse, Reply, Sliced
from runrig._internal.net.http_server.routes import POST, Router, path_parts
from runrig._internal.queue import upload_records

if TYPE_CHECKING:
    from runrig._internal.store.zookeeper.election import Contender, Roster

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_FULL_DISK_PAUSE_SECONDS = 10.0
_SLICE_BYTES = 256 * 2**10
_log = Logger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class LeaderHooks(Protocol):
    """What the replicator tells and asks the `ReplicationLeader`, while this master leads."""

    def listing(self, after: int | None) -> UploadListing | None: ...

    def roster_changed(self) -> None: ...

    def on_sync_request(self, sync: SyncRequest) -> None: ...

    def progressed(self, address: str) -> None: ...

    def history_merged(self) -> None: ...

    def caught_up_with(self, peer: Peer, response: SyncResponse) -> None: ...


class Replicator:
    """One master's side of replication, from its start to its exit. Close it."""

    def __init__(self, config: MasterConfig, own_address: str) -> None:
        self.replica = Replica(config.work_dir)
        self.members: tuple[Contender, ...] = ()  # Of the election, in which a lone master is not.
        self.seen: set[str] = set()  # The addresses of the other masters that it has met.
        self.peers: dict[str, Peer] = {}  # By address: the others that keep copies.
        self.leader_hooks: LeaderHooks | None = None
        self.revision = Revision(secrets.token_hex(8))
        self._config, self.own_address = config, own_address
        self._thread = ThreadPoolExecutor(1, "copies")
        self._followers: dict[Peer, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()

    def add_routes(self, router: Router) -> None:
        router.add(protocol.SYNC_PATH, self._answer, POST, access=Access.MASTER)
        router.add(protocol.UPLOAD_PATH, self._serve_upload, ("GET",), access=Access.MASTER)

    async def close(self) -> None:
        await cancel_and_wait(*self._followers.values(), ignore_errors=True)
        self._thread.submit(self.replica.close)
        self._thread.shutdown()

    async def on_disk(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a method of `replica` in the one thread that may."""
        call = functools.partial(work, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._thread, call)

    def announce(self, *, new_series: bool = False) -> int:
        """Raise the revision, wake the held requests, and return the new number.

        A new series makes the other masters ask for the whole list of uploads.
        """
        series = secrets.token_hex(8) if new_series else self.revision.series
        self.revision = Revision(series, self.revision.number + 1)
        self._changed.set()
        self._changed = asyncio.Event()
        return self.revision.number

    def others(self) -> dict[str, Contender]:
        """Return the election's other members, by address.

        A master that has restarted has two nodes for a while, of which the later counts.
        """
        members = {str(protocol.address_of(member)): member for member in self.members}
        members.pop(self.own_address, None)
        return members

    def set_roster(self, roster: Roster) -> None:
        """Start and stop following other masters, as they join and leave the election."""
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
        if self.leader_hooks:
            self.leader_hooks.roster_changed()

    # Answering

    async def _answer(self, request: HttpRequest) -> Reply:
        """Answer a `SyncRequest`, after holding it if the asker is up to date."""
        try:
            sync = msgspec.msgpack.decode(request.body, type=SyncRequest)
        except ValueError as error:
            raise Refusal(f"This is not a master's question: {error}") from None
        if self.leader_hooks:
            self.leader_hooks.on_sync_request(sync)
        if sync.done == self.revision and sync.cluster == self.replica.label.cluster:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), protocol.POLL_SECONDS)
        revision = self.revision  # Before the history is read, which is then no older.
        listing = None
        if self.leader_hooks and sync.asker:
            is_known = sync.listed.series == revision.series
            listing = self.leader_hooks.listing(sync.listed.number if is_known else None)

        def read() -> SyncResponse:
            label = self.replica.label
            is_ours = label.cluster and label.cluster == sync.cluster
            page = self.replica.page(sync.held) if is_ours else None
            return SyncResponse(label.cluster, revision, label.has_backup, listing, page)

        try:
            response = await self.on_disk(read)
        except REPLICA_ERRORS as error:
            raise Refusal(str(error), ErrorCode.INTERNAL) from None
        return HttpResponse(200, msgspec.msgpack.encode(response), "application/msgpack")

    def _serve_upload(self, request: HttpRequest) -> Reply:
        asker = request.query.get("asker", "")

        def progressed() -> None:
            if self.leader_hooks:
                self.leader_hooks.progressed(asker)

        if reply := upload_reply(self.replica.uploads, path_parts(request)[-1], progressed):
            return reply
        raise Refusal("This master has no such upload", ErrorCode.NOT_FOUND)

    # Following

    async def _follow(self, peer: Peer) -> None:
        """Copy from `peer` until cancelled, backing off after failures."""
        sync = SyncRequest(cluster="", held={}, asker=self.own_address)
        failures, last_failure = 0, None
        while True:
            try:
                sync = await self._catch_up(peer, sync)
                failures, last_failure = 0, None
            except (TransferError, *REPLICA_ERRORS) as error:
                is_local = not isinstance(error, TransferError)
                failure = getattr(error, "strerror", None) or str(error)
                failures += 1
                longest = _FULL_DISK_PAUSE_SECONDS if is_local else _LONGEST_PAUSE_SECONDS
                pause = backoff_delay(failures, _FIRST_PAUSE_SECONDS, longest)
                if failure != last_failure and (is_local or pause == longest):
                    _log.warning("Cannot copy from the master at {}: {}", peer.address, error)
                    last_failure = failure
                if is_local:  # It is told at once, so that it does not wait, and asked for nothing.
                    sync = replace(sync, cluster="", done=Revision(), problem=failure)
                    with contextlib.suppress(TransferError):
                        await peer.ask(sync)
                await asyncio.sleep(pause)

    async def _catch_up(self, peer: Peer, last: SyncRequest) -> SyncRequest:
        """Ask once, and store what the answer brings. Return the next request."""
        replica = self.replica
        cluster, held = await self.on_disk(
            lambda: (replica.label.cluster, replica.positions() if replica.label.cluster else {})
        )
        if cluster != last.cluster:
            last = replace(last, listed=Revision(), done=Revision())
        response = await peer.ask(sync := replace(last, cluster=cluster, held=held))
        if response.listing and self.members[0] == peer.member:
            before = replica.label
            await self.on_disk(replica.adopt, response.cluster, response.listing.restored)
            if (replica.label.cluster, replica.label.has_backup) != (cluster, before.has_backup):
                self.announce()
                return sync
            await self._mirror(peer, response.listing)
            sync = replace(sync, listed=response.revision)
        elif response.listing or response.cluster != cluster:
            # One of the two has yet to hear who leads.
            await asyncio.sleep(_LONGEST_PAUSE_SECONDS / 4)
            return sync
        if response.page:
            if await self.on_disk(replica.merge, cluster, response.page):
                self.announce()
                if self.leader_hooks:
                    self.leader_hooks.history_merged()
            if not response.page.is_last:
                return replace(sync, problem=None)
        if self.leader_hooks:
            self.leader_hooks.caught_up_with(peer, response)
        return replace(sync, done=response.revision, problem=None)

    async def _mirror(self, leader: Peer, listing: UploadListing) -> None:
        """Drop and fetch uploads to match the leader's listing.

        One that the leader itself lacks is skipped: the leader lists it again when it has it.
        """
        replica = self.replica
        listed = {upload_id: entry for upload_id, entry in listing.uploads.items() if entry}
        if listing.is_whole:
            await self.on_disk(replica.drop_all_but, listed.keys())
        elif dropped := listing.uploads.keys() - listed.keys():
            await self.on_disk(replica.drop, dropped)
        missing = await self.on_disk(replica.missing, listed.keys()) if listed else set()
        for upload_id in sorted(missing, key=lambda each: -listed[each].used_at):
            try:
                await leader.fetch(upload_id, listed[upload_id], replica.uploads, self.own_address)
            except DamagedCopy as error:
                _log.error("Cannot copy the upload {}...: {}", upload_id[:8], error)


def upload_reply(
    directory: Path, upload_id: str, on_slice: Callable[[], None] = lambda: None
) -> Sliced | None:
    """Return a reply that streams the upload's file, or None if there is none."""
    path = upload_records.file_of(directory, upload_id)
    if not (UPLOAD_ID.fullmatch(upload_id) and path.is_file()):
        return None

    def slices() -> Iterator[bytes]:
        with path.open("rb") as file:
            while piece := file.read(_SLICE_BYTES):
                on_slice()
                yield piece

    return Sliced(slices(), "application/gzip")
