"""The outcomes of operations, repeated until they are acknowledged."""

from collections.abc import Callable, Iterable

from runrig._internal.agent.core.timers import Timers
from runrig._internal.agent.core.updates import FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS
from runrig._internal.net.link.messages import ApplyOperation, OperationUpdate
from runrig.wire import mesos

MAX_UNACKNOWLEDGED_OPERATIONS = 10_000


def outcome_of(
    order: ApplyOperation, agent_id: str, status_uuid: bytes, failure: str | None
) -> mesos.Operation:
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


class Feedback:
    def __init__(
        self,
        timers: Timers,
        send: Callable[[OperationUpdate], None],
        unacknowledged: Iterable[mesos.Operation] = (),
    ) -> None:
        self.unacknowledged = {outcome.uuid.value: outcome for outcome in unacknowledged}
        self._timers = timers
        self._send = send
        self._retry_seconds = FIRST_RETRY_SECONDS

    def report(self, outcome: mesos.Operation) -> None:
        self._send(OperationUpdate(outcome.uuid.value, outcome.latest_status))
        if outcome.latest_status.uuid:
            self.unacknowledged[outcome.uuid.value] = outcome
            self._retry_seconds = FIRST_RETRY_SECONDS
            self._timers.after(self._retry_seconds, self._retry)

    def repeat(self) -> None:
        for outcome in list(self.unacknowledged.values()):
            self.report(outcome)

    def forget(self, uuids: Iterable[bytes]) -> list[bytes]:
        """Return those that were known."""
        known = [uuid for uuid in list(uuids) if self.unacknowledged.pop(uuid, None)]
        if not self.unacknowledged:
            self._timers.cancel(self._retry)
        return known

    def of_framework(self, framework_id: str) -> list[bytes]:
        owner = mesos.FrameworkID(framework_id)
        return [uuid for uuid, item in self.unacknowledged.items() if item.framework_id == owner]

    def over_the_limit(self) -> list[bytes]:
        """The oldest, which are given up on."""
        excess = len(self.unacknowledged) - MAX_UNACKNOWLEDGED_OPERATIONS
        return list(self.unacknowledged)[:excess] if excess > 0 else []

    def _retry(self) -> None:
        for uuid, outcome in self.unacknowledged.items():
            self._send(OperationUpdate(uuid, outcome.latest_status))
        self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
        self._timers.after(self._retry_seconds, self._retry)
