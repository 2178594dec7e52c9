"""Reserving, creating, destroying and resizing, one operation at a time.

One commit decides each operation. Before it, storage is only prepared; after it, a destroyed
volume is erased, under a record that outlives a crash and that creating it again removes.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable

import msgspec

from runrig._internal.agent.core import stored_state
from runrig._internal.agent.core.context import Context
from runrig._internal.agent.core.effects import ChangeStorage
from runrig._internal.agent.core.statuses import FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS
from runrig._internal.agent.core.timers import Timers
from runrig._internal.base.backoff import Backoff
from runrig._internal.base.logs import Logger
from runrig._internal.net.link.messages import ApplyOperation, OperationUpdate
from runrig._internal.resources import ResourceError, ResourceKind, Resources
from runrig._internal.resources.conversions import RESIZES, Conversion, conversion_of
from runrig.wire import mesos

MAX_UNACKNOWLEDGED_OPERATIONS = 10_000
_log = Logger(__name__)


class Operations:
    """The agent's `total` resources, and the queue of operations that change them.

    `register_again` is called when the master has assumed a success that did not come.
    """

    def __init__(
        self,
        context: Context,
        stored: stored_state.StoredState,
        is_in_use: Callable[[ResourceKind], bool],
        register_again: Callable[[], None],
    ) -> None:
        self.total = stored.total
        self.updates = OperationUpdates(context.timers, context.send_reliably, stored.operations)
        self.queue: deque[ApplyOperation] = deque()  # The first is under way.
        self._context = context
        self._destroyed = dict(stored.destroyed)
        self._is_in_use = is_in_use
        self._register_again = register_again
        disks = {kind.source for kind in self.total}
        for volume in self._destroyed.values():
            if volume.source in disks:  # Otherwise its directory may have a new use by now.
                self._erase(volume)

    @property
    def ahead_of_disk(self) -> bool:
        """Whether the master already counts on a change that is not yet durable."""
        return any(order.operation.type not in RESIZES for order in self.queue)

    def submit(self, order: ApplyOperation) -> None:
        self.queue.append(order)
        if len(self.queue) == 1:
            self._prepare()

    def drop_waiting(self) -> None:
        """Drop all operations but the one that is under way."""
        while len(self.queue) > 1:
            self.queue.pop()

    def forget(self, uuids: list[bytes]) -> None:
        """Stop repeating these operations' updates, and remove them from the store."""
        known = self.updates.forget(uuids)
        self._context.store(dict.fromkeys(map(stored_state.operation_key, known)))

    def _prepare(self) -> None:
        """Begin the first operation: check it, and prepare the storage that it needs."""
        operation = self.queue[0].operation
        try:
            conversion = self._conversion_of(operation)
        except ResourceError as error:
            self._decide(None, str(error))
            return
        decide = functools.partial(self._decide, conversion)
        old, new = _volumes(conversion.before), _volumes(conversion.after)
        if operation.type == "CREATE" and operation.create:
            keys = map(stored_state.destroyed_key, new)
            stale = tuple(self._destroyed[key] for key in keys if key in self._destroyed)
            self._context.emit(
                ChangeStorage(
                    self._context.await_answer(decide),
                    erase=stale,
                    create=new,
                    ownership=operation.create.ownership,
                    by_framework=bool(self.queue[0].framework_id),
                )
            )
        elif operation.type in RESIZES:
            effect_id = self._context.await_answer(decide)
            self._context.emit(ChangeStorage(effect_id, resize=(old[0], new[0].size)))
        else:
            decide(None)

    def _conversion_of(self, operation: mesos.Offer.Operation) -> Conversion:
        conversion = conversion_of(operation, self.total)
        conversion.applied_to(self.total)  # Raises unless all that it needs is there.
        for volume in _volumes(conversion.before):
            if self._is_in_use(volume):
                raise ResourceError(f"{volume} is in use")
        return conversion

    def _decide(self, conversion: Conversion | None, failure: str | None) -> None:
        """Commit the operation's result, or its failure."""
        conversion = None if failure else conversion
        outcome = self._outcome(failure)
        writes = self._writes_for(conversion) if conversion else {}
        if outcome.latest_status.uuid:
            writes[stored_state.operation_key(outcome.uuid.value)] = msgspec.json.encode(outcome)
        self._context.commit(writes, functools.partial(self._finish, conversion, outcome))

    def _writes_for(self, conversion: Conversion) -> dict[str, bytes | None]:
        total = stored_state.encode_resources(conversion.applied_to(self.total))
        writes: dict[str, bytes | None] = {stored_state.TOTAL_KEY: total}
        for volume in self._destroyed_by(conversion):
            record = stored_state.encode_resources(Resources({volume: volume.size}))
            writes[stored_state.destroyed_key(volume)] = record
        return writes | dict.fromkeys(map(stored_state.destroyed_key, _volumes(conversion.after)))

    def _destroyed_by(self, conversion: Conversion) -> tuple[ResourceKind, ...]:
        return _volumes(conversion.before) if self.queue[0].operation.type == "DESTROY" else ()

    def _finish(
        self, conversion: Conversion | None, outcome: mesos.Operation, failure: str | None
    ) -> None:
        """Apply and report what was committed, and go on to the next operation."""
        if failure:
            outcome = self._outcome(failure)
        elif conversion:
            self._take_effect(conversion)
        order = self.queue.popleft()
        self.updates.report(outcome)
        self.forget(self.updates.over_the_limit())
        if cause := outcome.latest_status.message:
            _log.warning("{} failed: {}", order.operation.type, cause)
            if order.operation.type not in RESIZES:
                self.queue.clear()
                self._register_again()
        if self.queue:
            self._prepare()

    def _take_effect(self, conversion: Conversion) -> None:
        self.total = conversion.applied_to(self.total)
        for volume in _volumes(conversion.after):
            self._destroyed.pop(stored_state.destroyed_key(volume), None)
        for volume in self._destroyed_by(conversion):
            self._destroyed[stored_state.destroyed_key(volume)] = volume
            self._erase(volume)

    def _outcome(self, failure: str | None) -> mesos.Operation:
        context = self._context
        return finished_operation(
            self.queue[0], context.agent_id, context.new_uuid().bytes, failure
        )

    def _erase(self, volume: ResourceKind) -> None:
        effect_id = self._context.await_answer(functools.partial(self._erased, volume))
        self._context.emit(ChangeStorage(effect_id, erase=(volume,)))

    def _erased(self, volume: ResourceKind, failure: str | None) -> None:
        if failure:
            _log.error("{}. The agent will try again when it restarts", failure)
        elif self._destroyed.pop(key := stored_state.destroyed_key(volume), None):
            self._context.store({key: None})


def _volumes(resources: Resources) -> tuple[ResourceKind, ...]:
    return tuple(kind for kind in resources if kind.volume_id)


def finished_operation(
    order: ApplyOperation, agent_id: str, status_uuid: bytes, failure: str | None
) -> mesos.Operation:
    """Return an operation with its final status."""
    status = mesos.OperationStatus(
        "OPERATION_FAILED" if failure else "OPERATION_FINISHED",
        operation_id=order.operation.id,
        message=failure,
        uuid=mesos.UUID(status_uuid) if order.operation.id else None,
        agent_id=mesos.AgentID(agent_id),
    )
    return mesos.Operation(
        order.operation,
        status,
        mesos.UUID(order.uuid),
        framework_id=mesos.FrameworkID(order.framework_id) if order.framework_id else None,
        agent_id=status.agent_id,
        statuses=(status,),
    )


class OperationUpdates:
    """The results of operations, each repeated until it is acknowledged."""

    def __init__(
        self,
        timers: Timers,
        send: Callable[[OperationUpdate], None],
        unacknowledged: Iterable[mesos.Operation] = (),
    ) -> None:
        self.unacknowledged = {outcome.uuid.value: outcome for outcome in unacknowledged}
        self._timers = timers
        self._send = send
        self._backoff = Backoff(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)

    def report(self, outcome: mesos.Operation) -> None:
        self._send(OperationUpdate(outcome.uuid.value, outcome.latest_status))
        if outcome.latest_status.uuid:
            self.unacknowledged[outcome.uuid.value] = outcome
            self._backoff.reset()
            self._timers.after(self._backoff.next_delay(), self._retry)

    def repeat(self) -> None:
        for outcome in list(self.unacknowledged.values()):
            self.report(outcome)

    def forget(self, uuids: Iterable[bytes]) -> list[bytes]:
        """Stop repeating these, and return those that were known."""
        known = [uuid for uuid in list(uuids) if self.unacknowledged.pop(uuid, None)]
        if not self.unacknowledged:
            self._timers.cancel(self._retry)
        return known

    def of_framework(self, framework_id: str) -> list[bytes]:
        owner = mesos.FrameworkID(framework_id)
        return [uuid for uuid, item in self.unacknowledged.items() if item.framework_id == owner]

    def over_the_limit(self) -> list[bytes]:
        """Return the oldest, which are given up on if there are too many."""
        excess = len(self.unacknowledged) - MAX_UNACKNOWLEDGED_OPERATIONS
        return list(self.unacknowledged)[:excess] if excess > 0 else []

    def _retry(self) -> None:
        for uuid, outcome in self.unacknowledged.items():
            self._send(OperationUpdate(uuid, outcome.latest_status))
        self._timers.after(self._backoff.next_delay(), self._retry)
