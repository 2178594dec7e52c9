"""The protocol by which masters copy files from each other, and its client.

A master sends a `SyncRequest` that says what it has. The other answers with the next page of
history and, if it leads, with the list of uploads; with nothing new, it holds the request for up to
`POLL_SECONDS`. Uploads are then fetched one by one. Masters of different releases speak this to
each other, so the names of the fields must stay.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import msgspec

from runrig._internal.auth import login as login
from runrig._internal.master.replication.record import PendingRestore, Positions
from runrig._internal.master.replication.replica import HistoryPage, new_draft
from runrig._internal.net.address import Address
from runrig._internal.net.http_client import asynchronous
from runrig._internal.net.http_client.asynchronous import AsyncResponse, TransferError
from runrig._internal.queue import upload_records
from runrig._internal.queue.upload_records import UploadRecord

if TYPE_CHECKING:
    from runrig._internal.store.zookeeper.election import Contender

SYNC_PATH = "/internal/copies/news"
UPLOAD_PATH = "/internal/copies/upload"
POLL_SECONDS = 20.0  # How long a master holds a request to which it has no new answer.
_SILENCE_SECONDS = 10.0
_SYNC_BYTES = 16 * 2**20  # So that the last sync is short, and is not taken for a stall.


class Revision(msgspec.Struct, frozen=True):
    """A count of the changes to one master's files. Numbers compare only within a series."""

    series: str = ""
    number: int = 0


class SyncRequest(msgspec.Struct, frozen=True, kw_only=True):
    """What the asker has already, and so what it needs next."""

    cluster: str
    held: Positions
    asker: str | None = None  # A master's address. A backup has none, and is answered at once.
    listed: Revision = Revision()  # The asker has the uploads as of then,
    done: Revision = Revision()  # and the history too.
    problem: str | None = None  # Why it cannot keep up.


class UploadListing(msgspec.Struct, frozen=True):
    """The leader's list of uploads, or the changes to it since the asker's revision."""

    uploads: dict[str, UploadRecord | None]  # None for one that was dropped.
    is_whole: bool  # Or else it has only the changes.
    restored: PendingRestore | None


class SyncResponse(msgspec.Struct, frozen=True):
    """A master's current revision, and the next part of what the asker lacks."""

    cluster: str
    revision: Revision = msgspec.field(name="stamp")
    has_backup: bool
    listing: UploadListing | None  # Only the leader has one.
    page: HistoryPage | None  # Only for one of the same cluster.


class DamagedCopy(Exception):
    """An upload's size or digest differs from its entry in the list."""


def address_of(member: Contender) -> Address:
    info = member.info
    return Address((info.address and info.address.ip) or info.hostname or "", info.port)


class Peer:
    """A client of another master, which is known by the certificate in its election node.

    Its methods raise TransferError.
    """

    def __init__(self, member: Contender, secret: str, own_tls: Mapping[str, str]) -> None:
        """`own_tls` may name a client certificate and key, for a master that demands them."""
        self.member, self.address = member, address_of(member)
        self._headers = {"Authorization": f"Bearer {secret}"}
        self._own_tls = own_tls

    async def ask(self, sync: SyncRequest) -> SyncResponse:
        """Send the request and return the answer, which may take `POLL_SECONDS`."""
        body, timeout = msgspec.msgpack.encode(sync), POLL_SECONDS + _SILENCE_SECONDS
        async with self._request(SYNC_PATH, body, timeout) as answer:
            await _require_success(answer)
            try:
                return msgspec.msgpack.decode(await answer.read(), type=SyncResponse)
            except ValueError as error:
                raise TransferError(f"its answer makes no sense: {error}") from None

    async def fetch(
        self, upload_id: str, entry: UploadRecord, directory: Path, asker: str = ""
    ) -> bool:
        """Download an upload durably into `directory`. Return False if that master lacks it.

        It may also raise OSError or DamagedCopy.
        """
        target = f"{UPLOAD_PATH}/{upload_id}?asker={asker}"
        async with self._request(target, None, _SILENCE_SECONDS) as answer:
            if answer.status == 404:
                return False
            await _require_success(answer)
            draft = new_draft(directory)
            try:
                with draft.open("wb") as file:
                    size, digest = await _save(answer, file)
                if entry.size not in (None, size) or entry.sha256 not in (None, digest):
                    raise DamagedCopy(f"the master at {self.address} has a damaged copy")
                whole = upload_records.file_of(directory, upload_id)
                await asyncio.to_thread(upload_records.put_in_place, draft, whole)
            finally:
                draft.unlink(missing_ok=True)
        return True

    @contextlib.asynccontextmanager
    async def _request(
        self, path: str, body: bytes | None, timeout: float
    ) -> AsyncIterator[AsyncResponse]:
        async with asynchronous.request(
            self.address, self._tls, self._headers, path, body, timeout=timeout
        ) as answer:
            yield answer

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext | None:
        if not self.member.certificate:
            return None
        own = (self._own_tls.get(name) for name in ("client_certificate", "client_key"))
        try:
            return login.tls_context(None, self.member.certificate, *own)
        except ValueError as error:
            raise TransferError(str(error)) from None


async def _require_success(answer: AsyncResponse) -> None:
    if answer.status != 200:
        raise TransferError(f"it answers {answer.status}: {await answer.cause()}")


async def _save(answer: AsyncResponse, file: BinaryIO) -> tuple[int, str]:
    """Write the body to `file`, and return its size and SHA-256."""
    digest = hashlib.sha256()

    def write(piece: bytes) -> None:
        digest.update(piece)
        file.write(piece)
        if file.tell() % _SYNC_BYTES < len(piece):
            os.fdatasync(file.fileno())

    async for piece in answer.pieces():
        await asyncio.to_thread(write, piece)
    return file.tell(), digest.hexdigest()
