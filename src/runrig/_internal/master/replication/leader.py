"""The leader's care of the uploads and the history: that standbys get them, and that it does."""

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
from runrig._internal.master.replication import record as ledger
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
from runrig._internal.net.http_client import TransferError
from runrig._internal.queue import upload_records
from runrig._internal.queue.upload_records import RECORD_PREFIX, UploadRecord
from runrig._internal.store.namespace import Namespace

ABSENCE_SECONDS = 86400.0  # For so long, a master that has left may still bring what is lacking.
_RETRY_SECONDS, _REVIEW_SECONDS = 2.0, 600.0
_MOST_DROPPED = 10_000  # That are remembered, to be passed on as changes.
_log = Logger(__name__)


class ReplicationLeader:
    """It lasts for one term, and does nothing until `begin`. Close it."""

    def __init__(self, exchange: Replicator, term: Term, patience: float) -> None:
        self._exchange, self._holdings, self._term = exchange, exchange.holdings, term
        self._standbys = StandbyTracker(patience)
        self._ledger = ReplicationRecord("")
        self._writing = asyncio.Lock()
        self._entries: dict[str, UploadRecord] = {}
        self._changes: dict[str, int] = {}  # Each upload's latest stamp, the oldest first.
        self._lacking: set[str] = set()
        self._asked: dict[Peer, set[str]] = {}  # For what they have been asked in vain.
        self._heard: dict[Peer, bool] = {}  # Whose history is here: whether they have the backup.
        self._answered, self._changed = asyncio.Event(), asyncio.Event()
        self._reviewer: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        """Before a queue opens the history. It may raise `REPLICA_ERRORS`, and be repeated."""
        if self._reviewer:
            return
        exchange = self._exchange
        self._store = await Namespace.open(
            self._term.committer, ledger.NAMESPACE, ledger.FORMAT_VERSION
        )
        if record := (await self._store.page(ledger.KEY)).get(ledger.KEY):
            self._ledger = ledger.decode(record)
        else:
            await self._amend(lambda _: ReplicationRecord(secrets.token_hex(8)))
        await exchange.on_disk(self._holdings.adopt, self._ledger.cluster)
        if restored := self._ledger.restored:
            await self._take_backup_from_store(restored)
            await exchange.on_disk(self._holdings.adopt, self._ledger.cluster, restored)
        self._reviewer = asyncio.create_task(self._keep_reviewing())

    async def set_uploads(self, entries: dict[str, UploadRecord]) -> None:
        """As a queue is about to start. Standbys drop what is not in it, so it must be whole."""
        self._lacking = await self._exchange.on_disk(self._holdings.lacking, entries.keys())
        self._entries, self._changes = entries, {}
        self._exchange.leading = self
        self._exchange.announce(new_series=True)
        self.roster_changed()

    async def close(self) -> None:
        self._exchange.leading = None
        self._exchange.announce(new_series=True)
        await cancel_and_wait(self._reviewer)

    # For the queue

    def committed(self, writes: Mapping[str, bytes | None]) -> None:
        """Follow the list of uploads in the queue's records."""
        for key, value in writes.items():
            if key.startswith(RECORD_PREFIX):
                upload_id = key.removeprefix(RECORD_PREFIX)
                if value is None:
                    self._entries.pop(upload_id, None)
                    self._lacking.discard(upload_id)
                else:
                    self._entries[upload_id] = msgspec.msgpack.decode(value, type=UploadRecord)
                    if not upload_records.file_of(self._holdings.uploads, upload_id).exists():
                        self._miss(upload_id)
                self._announce(upload_id)

    async def replicate(self) -> None:
        """Return once the standbys have what is here now. May raise one of `REPLICA_ERRORS`."""
        stamp = self._exchange.announce()
        self._standbys.expect(stamp, time.monotonic())
        await self._note_history()
        while seconds := self._standbys.seconds_to_wait(stamp, time.monotonic()):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), seconds)

    def may_yet_come(self, upload_id: str) -> bool:
        """Whether another master might bring an upload that is not here."""
        if is_listed := upload_id in self._entries:
            self._miss(upload_id)
        peers = self._exchange.peers.values()
        is_unasked = any(upload_id not in self._asked.get(peer, ()) for peer in peers)
        has_come = upload_records.file_of(self._holdings.uploads, upload_id).exists()
        return is_listed and (has_come or is_unasked or self._awaits_someone())

    # For the exchange

    def listing(self, after: int | None) -> UploadListing | None:
        if not self._term.is_current():
            return None
        if after is None:
            return UploadListing(dict(self._entries), True, self._ledger.restored)
        uploads = {}
        for upload_id, stamp in reversed(self._changes.items()):
            if stamp <= after:
                break
            uploads[upload_id] = self._entries.get(upload_id)
        return UploadListing(uploads, False, self._ledger.restored)

    def roster_changed(self) -> None:
        peers = self._exchange.peers
        self._standbys.set_present(peers.keys())
        self._asked = {peer: self._asked.get(peer, set()) for peer in peers.values()}
        self._heard = {peer: self._heard[peer] for peer in peers.values() if peer in self._heard}
        self._changed.set()
        self._wake_replications()

    def asked(self, question: SyncRequest) -> None:
        if question.asker:
            is_ours = question.done.series == self._exchange.stamp.series
            done = question.done.number if is_ours else -1
            self._standbys.heard(question.asker, done, question.problem, time.monotonic())
            self._wake_replications()

    def progressed(self, address: str) -> None:
        self._standbys.progressed(address, time.monotonic())

    def caught_up_with(self, peer: Peer, news: SyncResponse) -> None:
        if news.page and self._heard.get(peer) != news.has_backup:
            self._heard[peer], self._asked[peer] = news.has_backup, set()
            self._changed.set()

    def _wake_replications(self) -> None:
        self._answered.set()
        self._answered = asyncio.Event()

    def _announce(self, upload_id: str) -> None:
        self._changes.pop(upload_id, None)
        self._changes[upload_id] = self._exchange.announce()
        if len(self._changes) > len(self._entries) + _MOST_DROPPED:
            self._changes = {}
            self._exchange.announce(new_series=True)

    # Getting what this master lacks

    async def _take_backup_from_store(self, restored: PendingRestore) -> None:
        holdings = self._holdings
        if holdings.label.has_backup or not (
            pieces := await self._store.load(ledger.BACKUP_PREFIX)
        ):
            return

        def take() -> None:
            draft = new_draft(holdings.uploads)
            try:
                with draft.open("wb") as file:
                    file.writelines(pieces.values())
                holdings.take_from(draft, restored)
            finally:
                draft.unlink()

        await self._exchange.on_disk(take)

    def _miss(self, upload_id: str) -> None:
        if upload_id not in self._lacking:
            self._lacking.add(upload_id)
            self._changed.set()

    def _awaits_someone(self) -> bool:
        """A master that is away or of the first release, or the files of a restored backup."""
        exchange = self._exchange
        able = {exchange.own_address, *exchange.peers}
        return bool((exchange.seen | self._ledger.masters.keys()) - able or self._ledger.restored)

    async def _keep_reviewing(self) -> None:
        last_failure = None
        while True:
            await self._changed.wait()
            self._changed.clear()
            pause = _RETRY_SECONDS
            try:
                await self._amend(self._with_masters)
                if await self._fetch_the_lacking():
                    await self._settle()
                    pause, last_failure = _REVIEW_SECONDS, None
            except REPLICA_ERRORS as error:
                if str(error) != last_failure:
                    _log.error("Cannot look after the uploads and the history: {}", error)
                last_failure = str(error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), pause)
            self._changed.set()

    def _with_masters(self, old: ReplicationRecord) -> ReplicationRecord:
        exchange, now = self._exchange, time.time()
        if not exchange.members:
            return replace(old, masters={})
        present = [exchange.own_address, *exchange.others()]
        known = dict.fromkeys(exchange.seen) | old.masters
        left = {address: at or now for address, at in known.items() if address not in present}
        awaited = {address: at for address, at in left.items() if now - at < ABSENCE_SECONDS}
        exchange.seen -= left.keys() - awaited.keys()
        return replace(old, masters={**awaited, **dict.fromkeys(present)})

    async def _fetch_the_lacking(self) -> bool:
        """False if a master did not answer."""
        all_answered = True
        for peer, asked in list(self._asked.items()):
            try:
                for upload_id in self._lacking - asked:
                    await self._fetch(peer, upload_id)
                    asked.add(upload_id)
            except TransferError:
                all_answered = False
            asked &= self._lacking
        return all_answered

    async def _fetch(self, peer: Peer, upload_id: str) -> None:
        directory = self._holdings.uploads
        if (entry := self._entries.get(upload_id)) is None:
            return
        try:
            is_here = upload_records.file_of(directory, upload_id).exists()
            if is_here or await peer.fetch(upload_id, entry, directory):
                self._lacking.discard(upload_id)
                self._announce(upload_id)
        except DamagedCopy as error:
            _log.error("Cannot copy the upload {}...: {}", upload_id[:8], error)

    # The ledger

    async def _note_history(self) -> None:
        """So that a later leader, or a backup, can tell whether its own history is whole."""
        holdings = self._holdings
        held, own = await self._exchange.on_disk(
            lambda: (holdings.positions(), holdings.own_position())
        )
        await self._amend(
            lambda old: replace(
                old, written=ledger.furthest(ledger.lacking(held, old.written), own)
            )
        )

    async def _settle(self) -> None:
        """Stop waiting for what has come, and for what nobody can bring any more."""
        if restored := self._ledger.restored:
            has_come = self._holdings.label.has_backup or any(self._heard.values())
            since = restored.since or time.time()
            if not has_come:
                _log.error(
                    "The restored cluster lacks its uploads and history: start a master that can "
                    "read {}, within a day of the first",
                    os.fsdecode(restored.path),
                )
            is_over = has_come or time.time() - since > ABSENCE_SECONDS
            while is_over and (pieces := await self._store.page(ledger.BACKUP_PREFIX)):
                await self._store.commit(dict.fromkeys(pieces))
            awaited = None if is_over else replace(restored, since=since)
            await self._amend(lambda old: replace(old, restored=awaited))
        await self._note_history()
        if self._heard.keys() >= self._asked.keys() and not self._awaits_someone():
            wanted = self._ledger.written
            if lost := ledger.lacking(
                await self._exchange.on_disk(self._holdings.positions), wanted
            ):
                _log.error("Records of ended jobs are lost: no master has the whole history")
                await self._amend(
                    lambda old: replace(
                        old, written={k: v for k, v in old.written.items() if k not in lost}
                    )
                )

    async def _amend(self, change: Callable[[ReplicationRecord], ReplicationRecord]) -> None:
        async with self._writing:
            if (new := change(self._ledger)) != self._ledger:
                await self._store.commit({ledger.KEY: msgspec.msgpack.encode(new)})
                self._ledger = new


LONGEST_WAIT_SECONDS = 45.0  # For one that is making progress, but has far to go.
_MOST_OWED = 10_000


@dataclass
class _Standby:
    done: int = -1
    owes_since: dict[int, float] = field(default_factory=dict)  # By stamp, the oldest first.
    progress_at: float = -math.inf
    problem: str | None = None
    is_passed_over: bool = False


class StandbyTracker:
    """Patience runs from the oldest change that a standby lacks, so a dead one costs it once."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._by_address: dict[str, _Standby] = {}

    def set_present(self, addresses: Collection[str]) -> None:
        self._by_address = {each: self._by_address.get(each) or _Standby() for each in addresses}

    def expect(self, stamp: int, now: float) -> None:
        for standby in self._by_address.values():
            if len(standby.owes_since) < _MOST_OWED:
                standby.owes_since[stamp] = now

    def heard(self, address: str, done: int, problem: str | None, now: float) -> None:
        if (standby := self._by_address.get(address)) is None:
            return
        standby.done, standby.problem, standby.progress_at = done, problem, now
        standby.owes_since = {s: at for s, at in standby.owes_since.items() if s > done}
        if standby.is_passed_over and not (standby.owes_since or problem):
            standby.is_passed_over = False
            _log.info("The standby at {} has caught up", address)

    def progressed(self, address: str, now: float) -> None:
        if standby := self._by_address.get(address):
            standby.progress_at = now

    def seconds_to_wait(self, stamp: int, now: float) -> float:
        """Until the next standby that lacks this is given up on, or 0 if none is awaited."""
        waits = []
        for address, standby in self._by_address.items():
            if standby.done >= stamp or not standby.owes_since:
                continue
            since = next(iter(standby.owes_since.values()))
            stalls_at = max(since, standby.progress_at) + self._patience
            wait = min(stalls_at, since + max(LONGEST_WAIT_SECONDS, self._patience)) - now
            if wait > 0 and not standby.problem:
                waits.append(wait)
            elif not standby.is_passed_over:
                standby.is_passed_over = True
                _log.warning(
                    "Going on without the standby at {}, which lacks uploads or history: {}",
                    address,
                    standby.problem or ("it is silent" if stalls_at <= now else "it is far behind"),
                )
        return min(waits, default=0)
