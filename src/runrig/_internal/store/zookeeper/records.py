"""A store on ZooKeeper: sorted pages of records, and a short log of the commits since.

A small commit is one more node of the log. One that does not fit rewrites the pages that it and
the log touch, and then points the head at a new index of pages, so it is atomic at any size. Only
the index and the log are held in memory.
"""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from runrig._internal.store.interface import Store, StoreError, Writes, first_page
from runrig._internal.store.zookeeper.nodes import Blob, NodeCache, StoreNodes, Superseded, pack
from runrig._internal.store.zookeeper.session import ZooKeeperSession

_PAGE_BYTES = 256 * 2**10
_ENTRY_BYTES = 512 * 2**10
_LOG_BYTES = 4 * 2**20
_LOG_ENTRIES = 500  # A new leader reads each.
_RECORD_OVERHEAD_BYTES = 16
_SNAPSHOT_ATTEMPTS = 20


class _Page(msgspec.Struct, frozen=True, array_like=True):
    """An entry of the index: a blob with the records from `first_key` up to the next page's."""

    first_key: str
    blob: Blob


class ZooKeeperStore(Store):
    """A store in ZooKeeper.

    Opening writes nothing. With `fence`, a write succeeds only while that node exists.
    """

    def __init__(
        self, session: ZooKeeperSession, fence: str | None = None, copies: NodeCache | None = None
    ) -> None:
        self._nodes = nodes = StoreNodes(session, fence, copies)
        self._pages = nodes.load(nodes.head.index, list[_Page]) if nodes.head.index else []
        self._log: dict[str, bytes | None] = {}
        self._log_bytes = 0
        entries = [_entry(number) for number in range(nodes.head.log_start, nodes.head.log_end)]
        for writes in nodes.load_all(entries, dict[str, bytes | None]):
            self._remember(writes)

    def __str__(self) -> str:
        return str(self._nodes)

    def claim(self) -> tuple[str, int]:
        """Record a new epoch, and return it with the cluster's id."""
        head = self._nodes.head
        self._nodes.write(head, {})
        return head.cluster, head.epoch

    def page(self, prefix: str = "", after: str = "") -> dict[str, bytes]:
        return first_page(self._scan(prefix, max(prefix, after)), prefix, after)

    def commit(self, writes: Writes) -> None:
        head, size = self._nodes.head, _size(writes)
        log_is_full = (
            self._log_bytes + size > _LOG_BYTES or head.log_end - head.log_start >= _LOG_ENTRIES
        )
        if size > _ENTRY_BYTES or log_is_full:
            self._rewrite({**self._log, **writes})
        else:
            (name,) = _entry(head.log_end).nodes()
            self._nodes.write(replace(head, log_end=head.log_end + 1), {name: pack(dict(writes))})
            self._remember(writes)

    def close(self) -> None:
        """Do nothing: the session is its maker's to close."""

    def _remember(self, writes: Writes) -> None:
        self._log.update(writes)
        self._log_bytes += _size(writes)

    def _scan(self, prefix: str, start: str) -> Iterator[tuple[str, bytes]]:
        changes = self._by_page(self._log)
        first = self._page_of(start)
        for number, page in itertools.islice(enumerate(self._pages or [None]), first, None):
            if page and number > first and not page.first_key.startswith(prefix):
                return
            records = self._merged(page, changes.get(number, {}))
            yield from ((key, value) for key, value in records if key >= start)

    def _rewrite(self, writes: Writes) -> None:
        """Fold the writes into new pages, empty the log, and delete the old blobs."""
        nodes, changes = self._nodes, self._by_page(writes)
        pages: list[_Page] = []
        for number, page in enumerate(self._pages or [None]):
            if number in changes:
                for records in _cut(self._merged(page, changes[number])):
                    pages.append(_Page(next(iter(records)), nodes.save(records)))
            elif page:
                pages.append(page)
        index = nodes.save(pages)
        nodes.write(replace(nodes.head, index=index, log_start=nodes.head.log_end), {})
        self._pages, self._log, self._log_bytes = pages, {}, 0
        with contextlib.suppress(StoreError):  # The commit stands, and the next rewrite sweeps.
            nodes.keep_only([index, *(page.blob for page in pages)])

    def _page_of(self, key: str) -> int:
        return max(0, bisect.bisect(self._pages, key, key=lambda page: page.first_key) - 1)

    def _by_page(self, writes: Writes) -> dict[int, dict[str, bytes | None]]:
        changes: dict[int, dict[str, bytes | None]] = {}
        for key, value in writes.items():
            changes.setdefault(self._page_of(key), {})[key] = value
        return changes

    def _merged(self, page: _Page | None, writes: Writes) -> list[tuple[str, bytes]]:
        stored = self._nodes.load(page.blob, dict[str, bytes]) if page else {}
        return sorted((k, v) for k, v in {**stored, **writes}.items() if v is not None)


def snapshot(session: ZooKeeperSession) -> Store:
    """Return the records of one moment, beside a leader that goes on writing.

    It copies the nodes, which never change, so each attempt has less to fetch than the last.
    """
    copies: NodeCache = {}
    for _ in range(_SNAPSHOT_ATTEMPTS):
        with contextlib.suppress(Superseded):
            store = ZooKeeperStore(session, copies=copies)
            collections.deque(store.scan(), 0)  # Shows that no page is missing.
            return store
    raise StoreError(f"the store at {session.url} changes faster than it can be read")


def _entry(number: int) -> Blob:
    return Blob(f"log-{number}")


def _size(writes: Writes) -> int:
    return sum(_record_bytes(key, value or b"") for key, value in writes.items())


def _record_bytes(key: str, value: bytes) -> int:
    return len(key.encode()) + len(value) + _RECORD_OVERHEAD_BYTES


def _cut(records: list[tuple[str, bytes]]) -> Iterator[dict[str, bytes]]:
    """Cut records into pages of about equal size.

    A large value has a page of its own, so that it is seldom rewritten.
    """
    sizes = [_record_bytes(*record) for record in records]
    total = sum(size for size in sizes if size <= _PAGE_BYTES)
    target = total / (total // _PAGE_BYTES + 1)
    page: dict[str, bytes] = {}
    filled = 0
    for (key, value), size in zip(records, sizes, strict=True):
        if page and (filled >= target or size > _PAGE_BYTES):
            yield page
            page, filled = {}, 0
        page[key] = value
        filled += size
    if page:
        yield page
