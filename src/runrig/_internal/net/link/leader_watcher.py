"""Following the leader from the event loop: where it is, and which masters have been deposed.

It is the agent's counterpart of `net.leader_client`. Its users choose for themselves when to retry.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from runrig._internal.net.address import Address, redirect_target
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import ClientError, Unreachable
from runrig._internal.net.http_client.asynchronous import AsyncResponse, TransferError, request
from runrig._internal.net.link.connection import Epoch

_MAX_ATTEMPTS = 3  # Of one request, when each is redirected.


class LeaderWatcher:
    """Keeps the leader's `address` up to date on the event loop. Dialers may share one."""

    def __init__(self, masters: Masters) -> None:
        self.masters = masters
        self.address = masters.only
        self.problem: str | None = None  # Why there is no address yet.
        self._loop = asyncio.get_running_loop()
        self._followers: set[Callable[[], None]] = set()
        self._latest: Epoch | None = None

    @contextlib.contextmanager
    def followed(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Call `on_change` with each change while this lasts.

        The elections are watched from when the first follower comes until the last has gone.
        """
        if not self._followers:
            self.masters.watch(self._report_from_thread)
        self._followers.add(on_change)
        try:
            yield
        finally:
            self._followers.remove(on_change)
            if not (self._followers or self.masters.only):
                self._loop.run_in_executor(None, self.masters.close)

    @contextlib.asynccontextmanager
    async def get(self, target: str, timeout: float) -> AsyncIterator[AsyncResponse]:
        """Yield the leader's answer to a GET, following redirects. `timeout` is for each silence.

        Raises Unreachable, also if the body then fails to arrive.
        """
        if (address := self.address) is None:
            raise Unreachable("no master is known")
        try:
            for _ in range(_MAX_ATTEMPTS):
                login = self.masters.login_at(address)
                asking = request(address, login.tls, login.headers, target, timeout=timeout)
                async with asking as answer:
                    if answer.status != 307:
                        yield answer
                        return
                address = redirect_target(answer.location)
        except (TransferError, ClientError, ValueError) as error:
            raise Unreachable(f"the master at {address} did not deliver it ({error})") from None
        raise Unreachable("the masters do not agree which of them leads")

    def is_deposed(self, epoch: Epoch | None) -> bool:
        """Note a master's epoch, and return whether a later one of its cluster has been seen.

        A restored or rebuilt cluster has another id, and its epochs begin again.
        """
        latest = self._latest
        if epoch and latest and epoch.cluster == latest.cluster and epoch.number < latest.number:
            return True
        self._latest = epoch or latest
        return False

    def _report_from_thread(self, found: Address | ClientError) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            self._loop.call_soon_threadsafe(self._report, found)

    def _report(self, found: Address | ClientError) -> None:
        """Take in what was found. An error keeps the last leader: only ZooKeeper may be away."""
        before = (self.address, self.problem)
        if isinstance(found, Address):
            self.address = found
        elif not self.address:
            self.problem = str(found)
        if (self.address, self.problem) != before:
            for on_change in self._followers:
                on_change()
