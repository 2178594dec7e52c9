"""Collecting the uploads and the history for a backup, from a work directory or from masters."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from runrig._internal.base.errors import StartupError
from runrig._internal.master.copies import ledger
from runrig._internal.master.copies.holdings import HISTORY_PART, UPLOAD_PART, Holdings, Page
from runrig._internal.master.copies.ledger import Ledger, Positions
from runrig._internal.master.copies.peer import DamagedCopy, Peer, Question
from runrig._internal.net.http_client import TransferError
from runrig._internal.queue import upload_records
from runrig._internal.queue.history_store import HistoryError
from runrig._internal.queue.upload_records import CONTENT_PREFIX, ENTRY_PREFIX, Entry
from runrig._internal.store import StoreError
from runrig._internal.store.archive import Gap, Piece

_PIECE_BYTES = 4 * 2**20
_MOST_NAMED = 5


class _OldPlan(msgspec.Struct):
    send: str | None = None


class _OldProgress(msgspec.Struct):
    ended_at: float | None = None


class Wanted:
    """What the store's records say should be beside them."""

    def __init__(self) -> None:
        self.ledger: Ledger | None = None
        self._entries: dict[str, Entry] = {}
        self._in_store: set[str] = set()
        self._has_no_list = False  # The first release wrote it, so its jobs must be asked.
        self._sent_by_job: dict[str, str] = {}
        self._ended_jobs: set[str] = set()

    def noting(self, records: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, bytes]]:
        """Passes them on. They must be in the order of keys."""
        for key, value in records:
            try:
                self._note(key, value)
            except (ValueError, StartupError) as error:
                raise StoreError(f"the record {key!r} is damaged: {error}") from None
            yield key, value

    def uploads(self) -> dict[str, Entry]:
        jobs = self._sent_by_job.keys() - self._ended_jobs
        return {self._sent_by_job[job]: Entry(0) for job in jobs} | self._entries

    def is_in_store(self, upload_id: str) -> bool:
        return upload_id in self._in_store

    def _note(self, key: str, value: bytes) -> None:
        namespace, _, name = key.partition("/")
        if (namespace, name) == (ledger.NAMESPACE, ledger.KEY):
            self.ledger = ledger.decode(value)
        elif namespace != "jobs":
            return
        elif not name:
            self._has_no_list = value == b"1"
        elif name.startswith(ENTRY_PREFIX):
            self._entries |= upload_records.entries_in({name: value})
        elif name.startswith(CONTENT_PREFIX):
            self._in_store.add(name.removeprefix(CONTENT_PREFIX))
        elif self._has_no_list:
            kind, _, job = name.partition("/")
            if kind == "plan" and (sent := msgspec.msgpack.decode(value, type=_OldPlan).send):
                self._sent_by_job[job] = sent
            elif kind == "progress" and msgspec.msgpack.decode(value, type=_OldProgress).ended_at:
                self._ended_jobs.add(job)


class Gathering:
    """The work directory is tried first, and then each master. Downloads pass through `scratch`."""

    def __init__(self, work_dir: Path | None, peers: Sequence[Peer], scratch: Path) -> None:
        self._holdings = Holdings(work_dir) if work_dir else None
        self._peers, self._scratch = list(peers), scratch
        self._runner = asyncio.Runner()
        self._troubles: list[str] = []
        if not (work_dir or peers):
            self._troubles.append(
                "no master that keeps copies is running; add --work_dir, on a master's machine"
            )

    def pieces(self, wanted: Wanted) -> Generator[Piece | Gap, None, None]:
        """After the store has been read, because records move from there to the history."""
        try:
            with self._runner:
                if wanted.ledger:
                    yield from self._history(wanted.ledger)
                yield from self._uploads(wanted)
        except HistoryError as error:
            raise StoreError(str(error)) from None
        except OSError as error:
            raise StoreError(
                f"cannot use {error.filename or self._scratch}: {error.strerror}"
            ) from None
        finally:
            if self._holdings:
                self._holdings.close()

    def _history(self, book: Ledger) -> Iterator[Piece | Gap]:
        held: Positions = {}
        has_backup = book.restored is None
        sources: list[Holdings | Peer] = [self._holdings] if self._holdings else []
        for number, source in enumerate([*sources, *self._peers]):
            if number and has_backup and not ledger.lacking(held, book.written):
                break
            while found := self._page(source, book.cluster, held):
                page, source_has_backup = found
                if page.rows:
                    yield Piece(HISTORY_PART, page.rows)
                held = ledger.furthest(held, page.reached)
                if page.is_last:
                    has_backup = has_backup or source_has_backup
                    break
        if ledger.lacking(held, book.written):
            yield self._gap("records of ended jobs")
        if book.restored and not has_backup:
            yield self._gap(f"the history that is still in {os.fsdecode(book.restored.path)}")

    def _page(
        self, source: Holdings | Peer, cluster: str, held: Positions
    ) -> tuple[Page, bool] | None:
        """With whether the source has the files of the backup that was last restored."""
        if isinstance(source, Holdings):
            return (source.page(held), source.label.has_backup) if source.inspect(cluster) else None
        with self._asking(source):
            news = self._runner.run(source.ask(Question(cluster=cluster, held=held)))
            return (news.page, news.has_backup) if news.page else None
        return None

    def _uploads(self, wanted: Wanted) -> Iterator[Piece | Gap]:
        entries, lacking = wanted.uploads(), []
        # Those that the first release keeps for a retry are in no list.
        files = upload_records.files_in(self._holdings.uploads) if self._holdings else {}
        for upload_id, entry in (dict.fromkeys(files, Entry(0)) | entries).items():
            with tempfile.TemporaryDirectory(".part", ".upload.", self._scratch) as directory:
                if (path := self._find(upload_id, entry, Path(directory))) is None:
                    if upload_id in entries and not wanted.is_in_store(upload_id):
                        lacking.append(f"{upload_id[:8]}...")
                    continue
                with path.open("rb") as file:
                    yield Piece(UPLOAD_PART + upload_id, file.read(_PIECE_BYTES))
                    while data := file.read(_PIECE_BYTES):
                        yield Piece(UPLOAD_PART + upload_id, data)
        if lacking:
            yield self._gap(f"{len(lacking)} of the uploads ({', '.join(lacking[:_MOST_NAMED])})")

    def _find(self, upload_id: str, entry: Entry, directory: Path) -> Path | None:
        if self._holdings:
            path = upload_records.file_of(self._holdings.uploads, upload_id)
            with contextlib.suppress(FileNotFoundError):
                if entry.sha256 in (None, upload_records.digest_of(path)):
                    return path
                self._troubles.append(f"{path} is damaged")
        for peer in list(self._peers):
            with self._asking(peer):
                if self._runner.run(peer.fetch(upload_id, entry, directory)):
                    return upload_records.file_of(directory, upload_id)
        return None

    @contextlib.contextmanager
    def _asking(self, peer: Peer) -> Iterator[None]:
        try:
            yield
        except DamagedCopy as error:
            self._troubles.append(str(error))
        except TransferError as error:
            self._troubles.append(f"the master at {peer.address} failed: {error}")
            self._peers.remove(peer)

    def _gap(self, what: str) -> Gap:
        causes = "; ".join(self._troubles[:_MOST_NAMED]) or "no copy was found"
        return Gap(f"{what}: {causes}")
