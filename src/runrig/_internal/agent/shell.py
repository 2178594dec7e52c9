"""The agent's shell: it feeds the core with events and the time, and carries out its effects."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from runrig._internal.agent.api.executor_api import ExecutorApi
from runrig._internal.agent.api.tunnel import TunnelEnd
from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.containerizer.containerizer import Containerizer
from runrig._internal.agent.core import effects, events
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.host.users import UserError, account_for
from runrig._internal.agent.leadership import ask_masters
from runrig._internal.agent.probes import NetworkProbes
from runrig._internal.agent.sampler import Sampler
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volume_owners import initial_policy
from runrig._internal.agent.storage.volumes import VolumeError, VolumeStorage
from runrig._internal.base.alarm import Alarm
from runrig._internal.base.cancellation import cancel_and_wait
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.net.http_server.routes import Router
from runrig._internal.net.link import messages
from runrig._internal.net.link.dialer import Dialer
from runrig._internal.net.link.leader_watcher import LeaderWatcher
from runrig._internal.resources import ResourceKind
from runrig._internal.store.committer import Committer
from runrig._internal.supervisor.messages import NotifyContainer, ResumeContainer, SignalContainer

_log = Logger(__name__)


class Shell:
    """Joins the core to the link, the containerizer, the store and the volumes."""

    def __init__(
        self,
        config: AgentConfig,
        core: Agent,
        committer: Committer,
        sandboxes: Sandboxes,
        storage: VolumeStorage,
        containerizer: Containerizer,
        router: Router,
        leader: LeaderWatcher,
    ) -> None:
        self.registered = asyncio.Event()
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.executor_api = ExecutorApi(core, self.feed)
        self._switch_user = config.switch_user
        self._core = core
        self._committer = committer
        self._sandboxes = sandboxes
        self._storage = storage
        self._storage_thread = ThreadPoolExecutor(1, "volumes")
        self._containerizer = containerizer
        self._probes = NetworkProbes(containerizer.find, self.feed)
        self._leader = leader
        self._poll: asyncio.Task[None] | None = None  # The core asks one question at a time.
        self._dialer = Dialer(leader, self)
        self._tunnel = TunnelEnd(self._dialer.send, router)
        self._alarm = Alarm(lambda: self.feed(events.Tick()))
        self._events: deque[events.Event] = deque()
        self._finished = asyncio.Event()
        self._closed = self._has_failed = False
        self._loops: list[asyncio.Task[None]] = []

    def open(self, first_events: list[events.Event], join: bool) -> None:
        """Feed the core its first events and begin to run. With `join`, dial the master."""
        self._containerizer.on_event = self.feed
        for event in first_events:
            self.feed(event)
        self._loops.append(asyncio.create_task(self._containerizer.supervisor.run()))
        sampler = Sampler(self._core, self._containerizer, self.feed)
        self._loops.append(asyncio.create_task(sampler.run()))
        if join:
            self._loops.append(asyncio.create_task(self._dialer.run()))

    async def close(self, leave_checkpointed: bool) -> None:
        """End the tasks, and wait for the disk."""
        self.feed(events.Stop(leave_checkpointed=leave_checkpointed))
        try:
            await self._finished.wait()
        finally:
            self._closed = True
            self._alarm.cancel()
            self._probes.cancel()
            if self._poll:
                self._poll.cancel()
            await cancel_and_wait(*self._loops)
            await asyncio.to_thread(self._storage_thread.shutdown, cancel_futures=True)

    def feed(self, event: events.Event) -> None:
        """Have the core handle an event. One that an effect causes waits for the other effects."""
        if self._closed:
            return
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            try:
                for effect in self._core.handle(self._events[0], time.monotonic(), time.time()):
                    self._perform(effect)
            except Exception:
                _log.exception("Failed to handle {}", type(self._events[0]).__name__)
            self._events.popleft()
        self._alarm.ring_by(self._core.next_deadline())

    def link_opened(self) -> None:
        self.feed(events.LinkOpened())

    def link_received(self, message: messages.ToAgent) -> None:
        if isinstance(message, messages.OpenChannel | messages.ChannelTraffic):
            self._tunnel.handle(message)
            return
        self._has_failed |= type(message) is messages.Shutdown and message.is_failure
        self.feed(message)
        if type(message) is messages.Registered:
            self.registered.set()

    def link_closed(self) -> None:
        self._tunnel.lose_all()
        self.feed(events.LinkClosed())

    def _perform(self, effect: effects.Effect) -> None:
        supervisor = self._containerizer.supervisor
        match effect:
            case messages.StatusUpdate():  # By far the most common.
                self._dialer.send(effect)
            case effects.StartProcess():
                self._containerizer.start(effect)
            case effects.ForgetProcess(container_id):
                supervisor.forget(container_id)
            case effects.UpdateContainer(container_id, resources, limits):
                self._containerizer.update(container_id, resources, limits)
            case effects.SignalProcess(container_id, force):
                self._containerizer.kill(container_id, force)
            case effects.SignalGroup(container_id, number):
                supervisor.send(SignalContainer(container_id, number))
            case effects.NotifyProcesses(container_id, number, seconds):
                supervisor.send(NotifyContainer(container_id, number, seconds))
            case effects.RenewLease(until):
                supervisor.renew_lease(until)
            case effects.ResumeProcess(container_id):
                supervisor.send(ResumeContainer(container_id))
            case effects.AskMasters():
                self._poll = asyncio.create_task(self._ask_masters(effect))
            case effects.ProbeNetwork():
                self._probes.start(effect)
            case effects.SendToExecutor(container_id, event):
                self.executor_api.send(container_id, event)
            case effects.CloseExecutorStream(container_id):
                self.executor_api.close(container_id)
            case effects.LinkVolumes(sandbox, volumes, effect_id):
                failure = _failure_of(lambda: self._link(sandbox, volumes))
                self.feed(events.EffectDone(effect_id, failure))
            case effects.UnlinkVolumes(sandbox, keep):
                self._sandboxes.unlink(sandbox.directory, keep)
            case effects.ChangeStorage():
                self._change_storage_soon(effect)
            case effects.Commit(writes, effect_id):
                self._committer.submit(
                    writes,
                    lambda error: self.feed(
                        events.EffectDone(effect_id, str(error) if error else None)
                    ),
                )
            case effects.HangUp():
                self._dialer.hang_up()
            case effects.Stopped(reason):
                self._finished.set()
                if self._has_failed and not self.stopped.done():
                    self.stopped.set_exception(StartupError(reason))
                elif not self.stopped.done():
                    self.stopped.set_result(reason)
            case _:
                self._dialer.send(effect)

    async def _ask_masters(self, effect: effects.AskMasters) -> None:
        leadership = await ask_masters(self._leader.masters, effect.masters, effect.timeout)
        self.feed(events.MastersAnswered(leadership))

    def _link(self, sandbox: effects.Sandbox, volumes: tuple[ResourceKind, ...]) -> None:
        account = account_for(sandbox.user, self._switch_user)
        self._sandboxes.link(sandbox.directory, volumes, sandbox.user, account)

    def _change_storage_soon(self, effect: effects.ChangeStorage) -> None:
        """Carry out the effect in the thread for volumes, and then answer it."""
        owners = self._sandboxes.volume_owners

        def change() -> None:
            for volume in effect.erase:
                self._storage.erase(volume)
                owners.forget(volume)
            for volume in effect.create:
                policy = initial_policy(effect.ownership, by_framework=effect.by_framework)
                account = account_for(policy.user or "", self._switch_user)
                self._storage.create(volume)
                owners.create(volume, policy, account)
            if effect.resize:
                self._storage.resize(*effect.resize)

        def report(job: asyncio.Future[str | None]) -> None:
            if not job.cancelled():
                self.feed(events.EffectDone(effect.effect_id, job.result()))

        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._storage_thread, _failure_of, change).add_done_callback(report)


def _failure_of(work: Callable[[], None]) -> str | None:
    """Do some work, and return the cause if it failed."""
    try:
        work()
    except (UserError, VolumeError, OSError) as error:
        return str(error)
    return None
