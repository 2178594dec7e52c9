"""The leader's part in replication: waiting for the standbys, and recovering what it lacks.

The queue relies on an upload or a history row only once `replicate` has returned. That waits for
every standby that is making progress, and skips one that is silent, failing or far behind
(`StandbyTracker`), so a dead standby delays the queue only once.

A new leader may itself have been such a standby. A background task therefore fetches the listed
uploads that are missing here, and compares the history with the `ReplicationRecord`. It gives
something up as lost only when no master that might have it can still return.
"""

import asyncio
import contextlib
import math
import os
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger
from runrig._internal.master.leadership import Term
from runrig._internal.master.replication import record
from runrig._internal.master.replication.peer import (
    DamagedCopy,
    Peer,
    SyncRequest,
    SyncResponse,
    UploadListing,
)
from runrig._internal.master.replication.record import PendingRestore, ReplicationRecord
from runrig._internal.master.replication.replica import REPLICA_ERRORS, new_draft
from runrig._internal.master.replication.replicator import Replicator
from runrig._internal.net.http_client.asynchronous import TransferError
from runrig._internal.queue import upload_records
from runrig._internal.queue.upload_records import RECORD_PREFIX, UploadRecord
from runrig._internal.store.namespace import Namespace

ABSENCE_SECONDS = 86400.0  # For so long, a master that has left may still bring what is missing.
_RETRY_SECONDS, _RECONCILE_SECONDS = 2.0, 600.0
_MAX_DROPPED = 10_000  # Dropped uploads that are remembered, to pass on as changes.
_log = Logger(__name__)


class ReplicationLeader:
    """Replication for one term as leader. It does nothing until `begin`. Close it."""

    def __init__(self, replicator: Replicator, term: Term, timeout: float) -> None:
        self._replicator, self._replica, self._term = replicator, replicator.replica, term
        self._standbys = StandbyTracker(timeout)
        self._state = ReplicationRecord("")
        self._writing = asyncio.Lock()
        self._entries: dict[str, UploadRecord] = {}
        self._changes: dict[str, int] = {}  # Each upload's latest revision, the oldest first.
        self._missing: set[str] = set()
        self._asked: dict[Peer, set[str]] = {}  # The uploads that each was asked for, in vain.
        # The peers whose history is all here, and whether each has the restored backup's files.
        self._caught_up: dict[Peer, bool] = {}
        self._answered, self._changed = asyncio.Event(), asyncio.Event()
        self._reconciler: asyncio.Task[None] | None = None
        self.on_history_merged: Callable[[], None] = lambda: None  # Set by the queue's host.

    async def begin(self) -> None:
        """Load or create the record, and adopt the cluster's files, before a queue opens them.

        It may raise one of `REPLICA_ERRORS`, and can then be called again.
        """
        if self._reconciler:
            return
        replicator = self._replicator
        self._store = await Namespace.open(
            self._term.committer, record.NAMESPACE, record.FORMAT_VERSION
        )
        if stored := (await self._store.page(record.KEY)).get(record.KEY):
            self._state = record.decode(stored)
        else:
            await self._update_record(lambda _: ReplicationRecord(secrets.token_hex(8)))
        await replicator.on_disk(self._replica.adopt, self._state.cluster)
        if restored := self._state.restored:
            await self._unpack_backup_from_store(restored)
            await replicator.on_disk(self._replica.adopt, self._state.cluster, restored)
        self._reconciler = asyncio.create_task(self._reconcile_forever())

    async def set_uploads(self, entries: dict[str, UploadRecord]) -> None:
        """Replace the list of uploads, as a queue is about to start.

        Standbys delete what is not in it, so it must be complete.
        """
        self._missing = await self._replicator.on_disk(self._replica.missing, entries.keys())
        self._entries, self._changes = entries, {}
        self._replicator.leader_hooks = self
        self._replicator.announce(new_series=True)
        self.roster_changed()

    async def close(self) -> None:
        self._replicator.leader_hooks = None
        self._replicator.announce(new_series=True)
        await cancel_and_wait(self._reconciler)

    # For the queue

    def committed(self, writes: Mapping[str, bytes | None]) -> None:
        """Update the list of uploads from records that the queue has just stored."""
        for key, value in writes.items():
            if key.startswith(RECORD_PREFIX):
                upload_id = key.removeprefix(RECORD_PREFIX)
                if value is None:
                    self._entries.pop(upload_id, None)
                    self._missing.discard(upload_id)
                else:
                    self._entries[upload_id] = msgspec.msgpack.decode(value, type=UploadRecord)
                    if not upload_records.file_of(self._replica.uploads, upload_id).exists():
                        self._note_missing(upload_id)
                self._announce(upload_id)

    async def replicate(self) -> None:
        """Wait until the standbys have what is here now. It may raise one of `REPLICA_ERRORS`."""
        revision = self._replicator.announce()
        self._standbys.expect(revision, time.monotonic())
        await self._record_history_positions()
        while seconds := self._standbys.seconds_to_wait(revision, time.monotonic()):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), seconds)

    def may_yet_come(self, upload_id: str) -> bool:
        """Return whether another master might still supply an upload that is not here."""
        if is_listed := upload_id in self._entries:
            self._note_missing(upload_id)
        peers = self._replicator.peers.values()
        is_unasked = any(upload_id not in self._asked.get(peer, ()) for peer in peers)
        has_come = upload_records.file_of(self._replica.uploads, upload_id).exists()
        return is_listed and (has_come or is_unasked or self._expects_more_sources())

    # For the replicator

    def listing(self, after: int | None) -> UploadListing | None:
        """Return the uploads changed `after` that revision, or else all. None once deposed."""
        if not self._term.is_current():
            return None
        if after is None:
            return UploadListing(dict(self._entries), True, self._state.restored)
        uploads = {}
        for upload_id, revision in reversed(self._changes.items()):
            if revision <= after:
                break
            uploads[upload_id] = self._entries.get(upload_id)
        return UploadListing(uploads, False, self._state.restored)

    def roster_changed(self) -> None:
        peers = self._replicator.peers
        self._standbys.set_present(peers.keys())
        self._asked = {peer: self._asked.get(peer, set()) for peer in peers.values()}
        self._caught_up = {
            peer: self._caught_up[peer] for peer in peers.values() if peer in self._caught_up
        }
        self._changed.set()
        self._wake_replications()

    def on_sync_request(self, sync: SyncRequest) -> None:
        """Note how far the asking standby has got."""
        if sync.asker:
            is_ours = sync.done.series == self._replicator.revision.series
            done = sync.done.number if is_ours else -1
            self._standbys.heard(sync.asker, done, sync.problem, time.monotonic())
            self._wake_replications()

    def progressed(self, address: str) -> None:
        """Note that a standby is downloading, and so has not stalled."""
        self._standbys.progressed(address, time.monotonic())

    def history_merged(self) -> None:
        self.on_history_merged()

    def caught_up_with(self, peer: Peer, response: SyncResponse) -> None:
        """Note that all of the peer's history is here, and ask it anew for missing uploads."""
        if response.page and self._caught_up.get(peer) != response.has_backup:
            self._caught_up[peer], self._asked[peer] = response.has_backup, set()
            self._changed.set()

    def _wake_replications(self) -> None:
        self._answered.set()
        self._answered = asyncio.Event()

    def _announce(self, upload_id: str) -> None:
        """Tell the standbys that this upload was added, changed or dropped."""
        self._changes.pop(upload_id, None)
        self._changes[upload_id] = self._replicator.announce()
        if len(self._changes) > len(self._entries) + _MAX_DROPPED:
            self._changes = {}
            self._replicator.announce(new_series=True)

    # Getting what this master lacks

    async def _unpack_backup_from_store(self, restored: PendingRestore) -> None:
        """Unpack a restored backup that was small enough to travel in the store."""
        replica = self._replica
        if replica.label.has_backup or not (pieces := await self._store.load(record.BACKUP_PREFIX)):
            return

        def take() -> None:
            draft = new_draft(replica.uploads)
            try:
                with draft.open("wb") as file:
                    file.writelines(pieces.values())
                replica.take_from(draft, restored)
            finally:
                draft.unlink()

        await self._replicator.on_disk(take)

    def _note_missing(self, upload_id: str) -> None:
        if upload_id not in self._missing:
            self._missing.add(upload_id)
            self._changed.set()

    def _expects_more_sources(self) -> bool:
        """Return whether files may still come from a source that cannot be asked now.

        That is a master that is away or of the first release, or a restored backup.
        """
        replicator = self._replicator
        able = {replicator.own_address, *replicator.peers}
        return bool((replicator.seen | self._state.masters.keys()) - able or self._state.restored)

    async def _reconcile_forever(self) -> None:
        """Fetch what is missing and update the record, at each change and now and then."""
        last_failure = None
        while True:
            await self._changed.wait()
            self._changed.clear()
            pause = _RETRY_SECONDS
            try:
                await self._update_record(self._with_masters)
                if await self._fetch_missing():
                    await self._stop_awaiting()
                    pause, last_failure = _RECONCILE_SECONDS, None
            except REPLICA_ERRORS as error:
                if str(error) != last_failure:
                    _log.error("Cannot look after the uploads and the history: {}", error)
                last_failure = str(error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), pause)
            self._changed.set()

    def _with_masters(self, old: ReplicationRecord) -> ReplicationRecord:
        """Return the record with the masters that are present, and those that left lately."""
        replicator, now = self._replicator, time.time()
        if not replicator.members:
            return replace(old, masters={})
        present = [replicator.own_address, *replicator.others()]
        known = dict.fromkeys(replicator.seen) | old.masters
        left = {address: at or now for address, at in known.items() if address not in present}
        awaited = {address: at for address, at in left.items() if now - at < ABSENCE_SECONDS}
        replicator.seen -= left.keys() - awaited.keys()
        return replace(old, masters={**awaited, **dict.fromkeys(present)})

    async def _fetch_missing(self) -> bool:
        """Ask each peer for the missing uploads. Return False if one did not answer."""
        all_answered = True
        for peer, asked in list(self._asked.items()):
            try:
                for upload_id in self._missing - asked:
                    await self._fetch(peer, upload_id)
                    asked.add(upload_id)
            except TransferError:
                all_answered = False
            asked &= self._missing
        return all_answered

    async def _fetch(self, peer: Peer, upload_id: str) -> None:
        directory = self._replica.uploads
        if (entry := self._entries.get(upload_id)) is None:
            return
        try:
            is_here = upload_records.file_of(directory, upload_id).exists()
            if is_here or await peer.fetch(upload_id, entry, directory):
                self._missing.discard(upload_id)
                self._announce(upload_id)
        except DamagedCopy as error:
            _log.error("Cannot copy the upload {}...: {}", upload_id[:8], error)

    # The replication record

    async def _record_history_positions(self) -> None:
        """Store how far the history goes, so that a later leader or a backup can check its own."""
        replica = self._replica
        held, own = await self._replicator.on_disk(
            lambda: (replica.positions(), replica.own_position())
        )
        await self._update_record(
            lambda old: replace(
                old, written=record.furthest(record.missing(held, old.written), own)
            )
        )

    async def _stop_awaiting(self) -> None:
        """Stop waiting for what has come, and for what nobody can bring any more."""
        if restored := self._state.restored:
            has_come = self._replica.label.has_backup or any(self._caught_up.values())
            since = restored.since or time.time()
            if not has_come:
                _log.error(
                    "The restored cluster lacks its uploads and history: start a master that can "
                    "read {}, within a day of the first",
                    os.fsdecode(restored.path),
                )
            is_over = has_come or time.time() - since > ABSENCE_SECONDS
            while is_over and (pieces := await self._store.page(record.BACKUP_PREFIX)):
                await self._store.commit(dict.fromkeys(pieces))
            awaited = None if is_over else replace(restored, since=since)
            await self._update_record(lambda old: replace(old, restored=awaited))
        await self._record_history_positions()
        if self._caught_up.keys() >= self._asked.keys() and not self._expects_more_sources():
            expected = self._state.written
            if lost := record.missing(
                await self._replicator.on_disk(self._replica.positions), expected
            ):
                _log.error("Records of ended jobs are lost: no master has the whole history")
                await self._update_record(
                    lambda old: replace(
                        old, written={k: v for k, v in old.written.items() if k not in lost}
                    )
                )

    async def _update_record(
        self, change: Callable[[ReplicationRecord], ReplicationRecord]
    ) -> None:
        async with self._writing:
            if (new := change(self._state)) != self._state:
                await self._store.commit({record.KEY: msgspec.msgpack.encode(new)})
                self._state = new


LONGEST_WAIT_SECONDS = 45.0  # For one that is making progress, but has far to go.
_MAX_PENDING = 10_000


@dataclass
class _Standby:
    done: int = -1
    pending_since: dict[int, float] = field(default_factory=dict)  # By revision, the oldest first.
    progress_at: float = -math.inf
    problem: str | None = None
    is_skipped: bool = False


class StandbyTracker:
    """How far each standby has got, and whether it is worth waiting for. It reads no clock.

    The timeout runs from the oldest change that a standby lacks, so a dead one costs it only once.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._by_address: dict[str, _Standby] = {}

    def set_present(self, addresses: Collection[str]) -> None:
        self._by_address = {each: self._by_address.get(each) or _Standby() for each in addresses}

    def expect(self, revision: int, now: float) -> None:
        """Note that every standby is to reach `revision`."""
        for standby in self._by_address.values():
            if len(standby.pending_since) < _MAX_PENDING:
                standby.pending_since[revision] = now

    def heard(self, address: str, done: int, problem: str | None, now: float) -> None:
        """Note that a standby has reached the revision `done`, or why it cannot keep up."""
        if (standby := self._by_address.get(address)) is None:
            return
        standby.done, standby.problem, standby.progress_at = done, problem, now
        standby.pending_since = {s: at for s, at in standby.pending_since.items() if s > done}
        if standby.is_skipped and not (standby.pending_since or problem):
            standby.is_skipped = False
            _log.info("The standby at {} has caught up", address)

    def progressed(self, address: str, now: float) -> None:
        if standby := self._by_address.get(address):
            standby.progress_at = now

    def seconds_to_wait(self, revision: int, now: float) -> float:
        """Return the time until the next standby that lacks `revision` is skipped; 0 if none is."""
        waits = []
        for address, standby in self._by_address.items():
            if standby.done >= revision or not standby.pending_since:
                continue
            since = next(iter(standby.pending_since.values()))
            stalls_at = max(since, standby.progress_at) + self._timeout
            wait = min(stalls_at, since + max(LONGEST_WAIT_SECONDS, self._timeout)) - now
            if wait > 0 and not standby.problem:
                waits.append(wait)
            elif not standby.is_skipped:
                standby.is_skipped = True
                _log.warning(
                    "Going on without the standby at {}, which lacks uploads or history: {}",
                    address,
                    standby.problem or ("it is silent" if stalls_at <= now else "it is far behind"),
                )
        return min(waits, default=0)
