"""The queue's scheduler connection. The client blocks, so one thread reads and another sends."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue

from runrig._internal.auth.login import Credential
from runrig._internal.queue.core import ticks
from runrig._internal.queue.core.model.state import QueueState
from runrig.client import Refused, Scheduler, Unreachable
from runrig.wire import mesos
from runrig.wire.scheduler import Call

# The master is on this machine and takes the queue down with it, so silence is only a pause.
PATIENCE_SECONDS = 365 * 86400.0
_RECEIPTS_PER_CALL = 1000
# Nothing waits for most acknowledgements, so they share a call, after a waiter has had its answer.
_RECEIPT_PAUSE_SECONDS = 0.01


class Subscription:
    def __init__(
        self,
        info: mesos.FrameworkInfo,
        master: str,
        credential: Credential,
        enter: Callable[[], QueueState],
    ) -> None:
        self._scheduler = Scheduler(
            info,
            master,
            credential=credential,
            acknowledge=False,
            timeout=PATIENCE_SECONDS,
            heartbeat_timeout=PATIENCE_SECONDS,
        )
        self._enter = enter
        self._loop = asyncio.get_running_loop()
        self._closed = False
        self._receipts: list[Call] = []
        self._outgoing: SimpleQueue[list[Call]] = SimpleQueue()
        for work in (self._read, self._send):
            threading.Thread(target=work, daemon=True).start()

    def send(self, calls: list[Call]) -> None:
        if urgent := [call for call in calls if not call.acknowledge]:
            self._outgoing.put(urgent)
        if receipts := [call for call in calls if call.acknowledge]:
            if not self._receipts:
                self._loop.call_later(_RECEIPT_PAUSE_SECONDS, self._release_receipts)
            self._receipts += receipts

    def close(self) -> None:
        self._closed = True
        self._outgoing.put([])
        self._scheduler.close()

    def _release_receipts(self) -> None:
        receipts, self._receipts = self._receipts, []
        self._outgoing.put(receipts)

    def _read(self) -> None:
        try:
            events = self._scheduler.events(on_disconnect=lambda _: self._tell(ticks.disconnected))
            for event in events:
                self._tell(ticks.on_event, event)
        except Refused as refusal:
            self._tell(ticks.subscription_refused, refusal.message)

    def _send(self) -> None:
        """Acknowledgements go last and together, since no other call depends on them."""
        while not self._closed and (calls := self._outgoing.get()):
            while not self._outgoing.empty():
                calls += self._outgoing.get()
            for call in calls:
                if not call.acknowledge:
                    self._make(call)
            receipts = [_status(call.acknowledge) for call in calls if call.acknowledge]
            for start in range(0, len(receipts), _RECEIPTS_PER_CALL):
                with contextlib.suppress(Refused):  # The subscription has ended.
                    self._scheduler.acknowledge_all(receipts[start : start + _RECEIPTS_PER_CALL])

    def _make(self, call: Call) -> None:
        try:
            _make(self._scheduler, call)
        except Refused as refusal:
            self._tell(ticks.call_refused, call, refusal.message)
        except Unreachable:
            pass  # The next subscription reconciles, and states everything again.

    def _tell(self, handler: Callable[..., None], *arguments: object) -> None:
        def tell() -> None:
            if not self._closed:
                handler(self._enter(), *arguments)

        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(tell)


def _make(scheduler: Scheduler, call: Call) -> None:
    if accept := call.accept:
        scheduler.accept(_offers(accept), accept.operations, refuse_seconds=_refusal(accept))
    elif decline := call.decline:
        scheduler.decline(_offers(decline), refuse_seconds=_refusal(decline))
    elif call.request:
        scheduler.request(call.request.requests)
    elif kill := call.kill:
        grace = kill.kill_policy.grace_period if kill.kill_policy else None
        seconds = grace.nanoseconds / 1e9 if grace else None
        scheduler.kill(kill.task_id, agent_id=kill.agent_id, grace_seconds=seconds)
    elif call.reconcile:
        tasks = call.reconcile.tasks
        scheduler.reconcile(
            mesos.TaskStatus(t.task_id, "TASK_UNKNOWN", agent_id=t.agent_id) for t in tasks
        )
    else:
        assert call.update_framework
        scheduler.update_framework(call.update_framework.framework_info)


def _status(receipt: Call.Acknowledge) -> mesos.TaskStatus:
    """The client does not read its state."""
    return mesos.TaskStatus(
        receipt.task_id,
        "TASK_UNKNOWN",
        agent_id=receipt.agent_id,
        uuid=receipt.uuid,
        paused=receipt.resume,
    )


def _offers(answer: Call.Accept | Call.Decline) -> list[mesos.Offer]:
    """The client reads only their ids."""
    nobody, nowhere = mesos.FrameworkID(""), mesos.AgentID("")
    return [mesos.Offer(offer_id, nobody, nowhere, "") for offer_id in answer.offer_ids]


def _refusal(answer: Call.Accept | Call.Decline) -> float | None:
    return answer.filters.refuse_seconds if answer.filters else None
