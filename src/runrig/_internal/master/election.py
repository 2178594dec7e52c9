"""A master's part in the ZooKeeper election: standing by, leading, and joining again.

Each ZooKeeper session is one candidacy. The master redirects to whoever leads until its own node is
first, and then serves a `Term` until the session ends. It does not exit when it is deposed, as a
Mesos master does, but drops the term's state and stands again with a new id.
"""

import asyncio
import contextlib
import functools
import gc
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.logs import Logger
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.leadership import Standby, Term
from runrig._internal.net.link.connection import Epoch
from runrig._internal.store import namespace
from runrig._internal.store.committer import Committer
from runrig._internal.store.interface import Store, StoreError
from runrig._internal.store.sqlite import SqliteStore
from runrig._internal.store.zookeeper.acls import close_open_nodes
from runrig._internal.store.zookeeper.election import Candidacy, Contender, Roster
from runrig._internal.store.zookeeper.records import ZooKeeperStore
from runrig._internal.store.zookeeper.session import SessionOver, ZooKeeperSession
from runrig.wire import mesos

_CONFIRM_SECONDS = 1.0
_log = Logger(__name__)


class Election:
    """Stands for election for as long as the master runs. `lead` is cancelled as a term ends."""

    def __init__(
        self,
        config: MasterConfig,
        new_info: Callable[[], mesos.MasterInfo],
        standby: Standby,
        lead: Callable[[Term], Awaitable[NoReturn]],
        on_roster: Callable[[Roster], None],
    ) -> None:
        self._on_roster = on_roster
        self._config = config
        self._new_info = new_info
        self._standby = standby
        self._lead = lead
        # The session must be renewed even while all of the loop's own threads are busy.
        self._thread = ThreadPoolExecutor(1, "election")
        self._confirming = ThreadPoolExecutor(1, "confirming")

    async def run(self) -> NoReturn:
        """Run for ever, or raise StoreError if another attempt would not help."""
        config, loop = self._config, asyncio.get_running_loop()
        assert config.zk
        earlier, last_cause = None, None
        with contextlib.ExitStack() as stack:
            stack.callback(self._thread.shutdown, wait=False)
            stack.callback(self._confirming.shutdown, wait=False)
            while True:
                session = ZooKeeperSession(config.zk, config.zk_session_timeout)
                own = Contender(self._new_info(), config.keeps_files, config.own_certificate)
                candidacy = Candidacy(session, own, functools.partial(self._report, loop, session))
                try:
                    await self._stand(candidacy, earlier)
                except SessionOver as error:
                    if candidacy.node or str(error) != last_cause:
                        _log.warning("Not leading, and joining the election again: {}", error)
                    last_cause = str(error)
                finally:
                    self._standby.follow(None)
                    candidacy.withdraw()
                    self._on_roster(Roster())
                    await asyncio.to_thread(session.close)
                if candidacy.node:
                    earlier = candidacy
                    gc.collect()  # A term's whole state may be garbage, and now nobody waits.

    def _report(
        self, loop: asyncio.AbstractEventLoop, session: ZooKeeperSession, roster: Roster
    ) -> None:
        """Pass a change of members from the election's thread to the event loop."""
        with contextlib.suppress(RuntimeError):  # The loop has just closed.
            loop.call_soon_threadsafe(lambda: None if session.ended() else self._on_roster(roster))

    async def _stand(self, candidacy: Candidacy, earlier: Candidacy | None) -> None:
        """Follow each leader until this master is elected, and then lead until it is deposed."""
        loop, leaders, own = asyncio.get_running_loop(), candidacy.leaders(earlier), candidacy.info
        while (leader := await loop.run_in_executor(self._thread, next, leaders)) != own:
            _log.info("Standing by: the leader is {}", leader.pid)
            # The node of this master's last life is there until its session expires.
            self._standby.follow(
                None if leader.pid == own.pid else leader,
                functools.partial(self._has_gone, candidacy, leader),
            )
        self._standby.hold()
        deposed: asyncio.Future[object] = loop.run_in_executor(self._thread, next, leaders)
        leading: asyncio.Future[object] = asyncio.ensure_future(self._serve_term(candidacy))
        try:
            await asyncio.wait([deposed, leading], return_when=asyncio.FIRST_COMPLETED)
            (leading if leading.done() else deposed).result()
        finally:
            await cancel_and_wait(deposed, leading, ignore_errors=True)

    async def _has_gone(self, candidacy: Candidacy, leader: mesos.MasterInfo) -> bool:
        """Return whether ZooKeeper says, in time, that this master no longer leads."""
        loop = asyncio.get_running_loop()
        with contextlib.suppress(TimeoutError, StoreError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                return not await loop.run_in_executor(
                    self._confirming, candidacy.still_leads, leader
                )
        return False

    async def _serve_term(self, candidacy: Candidacy) -> NoReturn:
        """Open the store, fenced by this candidacy's node, and lead."""
        session = candidacy.session
        await asyncio.to_thread(close_open_nodes, session)
        shared = await asyncio.to_thread(ZooKeeperStore, session, candidacy.node)
        forgets = self._config.registry == "in_memory"
        store: Store = SqliteStore(None, namespace.FORMAT_VERSION) if forgets else shared
        committer = Committer(store)

        async def claim() -> Epoch:
            return Epoch(*await committer.between_commits(shared.claim))

        try:
            await self._lead(Term(candidacy.info, committer, claim, lambda: not session.ended()))
        finally:
            await committer.close()
