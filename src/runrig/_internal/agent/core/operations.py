"""Reserving, creating, destroying and resizing, one operation at a time.

One commit decides each operation. Before it, storage is only prepared; after it, a destroyed
volume is erased, under a record that outlives a crash and that creating it again removes.
"""

import functools
from collections import deque
from collections.abc import Callable

import msgspec

from runrig._internal.agent.core import records
from runrig._internal.agent.core.context import Context
from runrig._internal.agent.core.effects import ChangeStorage, Commit
from runrig._internal.agent.core.feedback import Feedback, outcome_of
from runrig._internal.base.logs import Logger
from runrig._internal.net.link.messages import ApplyOperation
from runrig._internal.resources import ResourceError, ResourceKind, Resources
from runrig._internal.resources.conversions import RESIZES, Conversion, conversion_of
from runrig.wire import mesos

_log = Logger(__name__)


class Operations:
    """`register_again` is called when the master has assumed a success that did not come."""

    def __init__(
        self,
        context: Context,
        memory: records.Memory,
        is_in_use: Callable[[ResourceKind], bool],
        register_again: Callable[[], None],
    ) -> None:
        self.total = memory.total
        self.feedback = Feedback(context.timers, context.tell, memory.operations)
        self.queue: deque[ApplyOperation] = deque()  # The first is under way.
        self._context = context
        self._destroyed = dict(memory.destroyed)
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
        while len(self.queue) > 1:
            self.queue.pop()

    def forget(self, uuids: list[bytes]) -> None:
        known = self.feedback.forget(uuids)
        self._context.store(dict.fromkeys(map(records.operation_key, known)))

    def _prepare(self) -> None:
        operation = self.queue[0].operation
        try:
            conversion = self._conversion_of(operation)
        except ResourceError as error:
            self._decide(None, str(error))
            return
        then = functools.partial(self._decide, conversion)
        old, new = _volumes(conversion.before), _volumes(conversion.after)
        if operation.type == "CREATE" and operation.create:
            keys = map(records.destroyed_key, new)
            stale = tuple(self._destroyed[key] for key in keys if key in self._destroyed)
            self._context.emit(
                ChangeStorage(
                    then,
                    erase=stale,
                    create=new,
                    ownership=operation.create.ownership,
                    by_framework=bool(self.queue[0].framework_id),
                )
            )
        elif operation.type in RESIZES:
            self._context.emit(ChangeStorage(then, resize=(old[0], new[0].size)))
        else:
            then(None)

    def _conversion_of(self, operation: mesos.Offer.Operation) -> Conversion:
        conversion = conversion_of(operation, self.total)
        conversion.applied_to(self.total)  # Raises unless all that it needs is there.
        for volume in _volumes(conversion.before):
            if self._is_in_use(volume):
                raise ResourceError(f"{volume} is in use")
        return conversion

    def _decide(self, conversion: Conversion | None, failure: str | None) -> None:
        conversion = None if failure else conversion
        outcome = self._outcome(failure)
        writes = self._writes_for(conversion) if conversion else {}
        if outcome.latest_status.uuid:
            writes[records.operation_key(outcome.uuid.value)] = msgspec.json.encode(outcome)
        self._context.emit(Commit(writes, functools.partial(self._finish, conversion, outcome)))

    def _writes_for(self, conversion: Conversion) -> dict[str, bytes | None]:
        total = records.encode_resources(conversion.applied_to(self.total))
        writes: dict[str, bytes | None] = {records.TOTAL_KEY: total}
        for volume in self._destroyed_by(conversion):
            record = records.encode_resources(Resources({volume: volume.size}))
            writes[records.destroyed_key(volume)] = record
        return writes | dict.fromkeys(map(records.destroyed_key, _volumes(conversion.after)))

    def _destroyed_by(self, conversion: Conversion) -> tuple[ResourceKind, ...]:
        return _volumes(conversion.before) if self.queue[0].operation.type == "DESTROY" else ()

    def _finish(
        self, conversion: Conversion | None, outcome: mesos.Operation, failure: str | None
    ) -> None:
        if failure:
            outcome = self._outcome(failure)
        elif conversion:
            self._take_effect(conversion)
        order = self.queue.popleft()
        self.feedback.report(outcome)
        self.forget(self.feedback.over_the_limit())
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
            self._destroyed.pop(records.destroyed_key(volume), None)
        for volume in self._destroyed_by(conversion):
            self._destroyed[records.destroyed_key(volume)] = volume
            self._erase(volume)

    def _outcome(self, failure: str | None) -> mesos.Operation:
        context = self._context
        return outcome_of(self.queue[0], context.agent_id, context.new_uuid().bytes, failure)

    def _erase(self, volume: ResourceKind) -> None:
        self._context.emit(ChangeStorage(functools.partial(self._erased, volume), erase=(volume,)))

    def _erased(self, volume: ResourceKind, failure: str | None) -> None:
        if failure:
            _log.error("{}. The agent will try again when it restarts", failure)
        elif self._destroyed.pop(key := records.destroyed_key(volume), None):
            self._context.store({key: None})


def _volumes(resources: Resources) -> tuple[ResourceKind, ...]:
    return tuple(kind for kind in resources if kind.volume_id)
