"""One owner's share of a store, with a format version of its own."""

import asyncio

from runrig._internal.store.committer import Committer, Done
from runrig._internal.store.interface import StoreError, Writes, check_format

FORMAT_VERSION = 1  # Of a store that is divided in this way.
FILE_NAME = "registry.db"  # Of such a store in a master's work directory.


class Namespace:
    """The records of a store whose keys begin with one name.

    The record `NAME` holds the format version, and the owner's `KEY` is kept as `NAME/KEY`. Nothing
    is cached. A read sees every commit that has been reported done.
    """

    def __init__(self, committer: Committer, name: str) -> None:
        self._committer = committer
        self._prefix = f"{name}/"

    @classmethod
    async def open(cls, committer: Committer, name: str, format_version: int) -> "Namespace":
        """Make the namespace if it is new. Raise StoreError if it is from a newer release.

        An older version is raised at once, so that no older release misreads what is written now.
        """
        what = f"the namespace {name!r} of {committer.store}"
        first = await committer.page(name, "")
        if name not in first and not await committer.page(f"{name}/", ""):
            await _committed(committer, {name: b"%d" % format_version})
        elif (found := first.get(name, b"")).isdigit():
            check_format(what, int(found), format_version)
            if int(found) < format_version:
                await _committed(committer, {name: b"%d" % format_version})
        else:
            raise StoreError(f"{what} is damaged: it has no format version")
        return cls(committer, name)

    def submit(self, writes: Writes, done: Done) -> None:
        """Make all the writes or none, in the order of submission, and then call `done`."""
        self._committer.submit({self._prefix + key: value for key, value in writes.items()}, done)

    async def commit(self, writes: Writes) -> None:
        """Submit the writes, and wait until they are durable. Raises StoreError."""
        await _committed(self, writes)

    async def page(self, prefix: str = "", after: str = "") -> dict[str, bytes]:
        """Return about a MiB of records in the order of keys, or none after the last."""
        page = await self._committer.page(self._prefix + prefix, after and self._prefix + after)
        return {key.removeprefix(self._prefix): value for key, value in page.items()}

    async def load(self, prefix: str = "") -> dict[str, bytes]:
        records: dict[str, bytes] = {}
        while page := await self.page(prefix, next(reversed(records), "")):
            records |= page
        return records


async def _committed(target: Committer | Namespace, writes: Writes) -> None:
    outcome: asyncio.Future[StoreError | None] = asyncio.get_running_loop().create_future()
    target.submit(writes, lambda failure: None if outcome.done() else outcome.set_result(failure))
    if failure := await outcome:
        raise failure
