"""A framework's side of the scheduler API.

There is no background thread for events: reading `Scheduler.events` subscribes, and subscribes
again when the stream is lost. Each SUBSCRIBE replaces a framework's suppressed roles and
constraints, and clears its demand, so the client keeps all three and states them anew. Demand is
stated again only while no launch may have lowered it (`StatedDemand`).
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

from msgspec.structs import replace

from runrig._internal.auth import login as login
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import Refused, Unreachable
from runrig.client._builders import nanoseconds
from runrig.client._subscription import OnDisconnect, Subscription
from runrig.client._transport import ApiTransport
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event, OfferConstraints, Victim

_IDEMPOTENT = frozenset(
    {
        "ACKNOWLEDGE",
        "ACKNOWLEDGE_OPERATION_STATUS",
        "KILL",
        "RECONCILE",
        "RECONCILE_OPERATIONS",
        "SUPPRESS",
        "UNSUPPRESS",
    }
)


class Scheduler:
    """A framework's connection to the master, which reading `events()` makes and keeps up.

    A call made while there is no subscription raises Unreachable, unless its method says otherwise.
    """

    def __init__(
        self,
        framework: mesos.FrameworkInfo,
        master: str | None = None,
        *,
        suppressed_roles: Iterable[str] = (),
        offer_constraints: OfferConstraints | None = None,
        acknowledge: bool = True,
        credential: login.Credential | None = None,
        protobuf: bool = False,
        timeout: float = 30.0,
        reconnect_timeout: float | None = None,
        heartbeat_timeout: float | None = None,
    ) -> None:
        self._framework = framework
        self._suppressed = frozenset(suppressed_roles)
        self._constraints = offer_constraints
        self._settings_lock = threading.RLock()  # The three above change in the master's order.
        self._subscribed_with: Call.Subscribe | None = None
        self._demand = StatedDemand(self._send)
        self._notice: ReceivedNotice | None = None
        self._acknowledges = acknowledge
        self._being_handled = threading.local()
        self._transport = ApiTransport(
            Masters(master, credential=credential, is_framework=True),
            "/api/v1/scheduler",
            protobuf=protobuf,
            timeout=timeout,
        )
        self._subscription = Subscription(
            self._transport,
            Event,
            self._subscribe_call,
            reconnect_timeout=reconnect_timeout,
            heartbeat_timeout=heartbeat_timeout,
        )

    @property
    def framework(self) -> mesos.FrameworkInfo:
        """The framework's info, with its id once the master has given one."""
        return self._framework

    @property
    def ask(self) -> Event.Preemption | None:
        """What the master is asking back now, with its times counted down to this moment.

        None if that is nothing, if the latest PREEMPTION event that `events()` has read is older
        than its `valid_seconds`, or if the subscription that brought it is lost.
        """
        notice = self._notice if self._subscription.is_up else None
        return notice.at(time.monotonic()) if notice else None

    def events(self, *, on_disconnect: OnDisconnect | None = None) -> Iterator[Event]:
        """Yield events until `close` or `teardown`. Each new connection begins with SUBSCRIBED.

        `on_disconnect` is called between two events when a subscription is lost: all offers are
        then void. An update is acknowledged when the next event is asked for. An ERROR event is
        raised as Refused.
        """
        self._acknowledge_handled()
        while event := self._subscription.next_event(on_disconnect):
            if event.error:
                self.close()
                raise Refused(event.error.message)
            if event.subscribed:
                self._on_subscribed(event.subscribed)
            elif event.preemption:
                self._notice = ReceivedNotice(event.preemption, time.monotonic())
            elif self._acknowledges and (update := event.update or event.update_operation_status):
                self._being_handled.status = update.status
            yield event
            self._acknowledge_handled()

    def close(self) -> None:
        """Disconnect. The framework and its tasks last for its `failover_timeout`."""
        self._transport.abort()

    def teardown(self) -> None:
        """Remove the framework, kill its tasks, and close."""
        with self._subscription.ending:
            self._send(Call(type="TEARDOWN"))
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._acknowledge_handled()
        finally:
            self.close()

    # Offers

    def request(self, requests: Iterable[mesos.Request]) -> None:
        """State the whole unmet demand, in place of the last. Works while disconnected.

        Each new subscription gets it again, unless a launch or a change of roles has come since.
        """
        self._demand.state(tuple(requests))

    def accept(
        self,
        offers: mesos.Offer | Iterable[mesos.Offer],
        operations: Iterable[mesos.Offer.Operation],
        *,
        refuse_seconds: float | None = None,
    ) -> None:
        """Apply operations to offers.

        What is left over is not offered again for `refuse_seconds`, by default 5.
        """
        accept = Call.Accept(_ids(offers), tuple(operations), _filters(refuse_seconds))
        launches = any(each.launch or each.launch_group for each in accept.operations)
        with self._demand.launching() if launches else contextlib.nullcontext():
            self._send(Call(type="ACCEPT", accept=accept))

    def launch(
        self,
        offers: mesos.Offer | Iterable[mesos.Offer],
        tasks: Iterable[mesos.TaskInfo],
        *,
        refuse_seconds: float | None = None,
    ) -> None:
        """Accept offers by launching these tasks."""
        launch = mesos.Offer.Operation.Launch(tuple(tasks))
        operations = [mesos.Offer.Operation("LAUNCH", launch=launch)] if launch.task_infos else []
        self.accept(offers, operations, refuse_seconds=refuse_seconds)

    def decline(
        self, offers: mesos.Offer | Iterable[mesos.Offer], *, refuse_seconds: float | None = None
    ) -> None:
        """Give offers back. Never raises Unreachable, since a disconnection does that as well."""
        decline = Call.Decline(_ids(offers), _filters(refuse_seconds))
        with contextlib.suppress(Unreachable):
            self._send(Call(type="DECLINE", decline=decline))

    def accept_inverse_offers(
        self, offers: Iterable[mesos.InverseOffer], *, refuse_seconds: float | None = None
    ) -> None:
        body = Call.AcceptInverseOffers(_ids(offers), _filters(refuse_seconds))
        self._send(Call(type="ACCEPT_INVERSE_OFFERS", accept_inverse_offers=body))

    def decline_inverse_offers(
        self, offers: Iterable[mesos.InverseOffer], *, refuse_seconds: float | None = None
    ) -> None:
        body = Call.DeclineInverseOffers(_ids(offers), _filters(refuse_seconds))
        self._send(Call(type="DECLINE_INVERSE_OFFERS", decline_inverse_offers=body))

    def suppress(self, *roles: str) -> None:
        """Stop offers to these roles, or to all. While disconnected, from the next SUBSCRIBE."""
        self._set_suppressed(True, roles, Call(type="SUPPRESS", suppress=Call.Suppress(roles)))

    def unsuppress(self, *roles: str) -> None:
        """Undo `suppress`, and keep the filters. Works while disconnected."""
        call = Call(type="UNSUPPRESS", unsuppress=Call.Unsuppress(roles))
        self._set_suppressed(False, roles, call)

    def revive(self, *roles: str) -> None:
        """Undo `suppress`, and clear the filters. Works while disconnected."""
        self._set_suppressed(False, roles, Call(type="REVIVE", revive=Call.Revive(roles)))

    def clear_filters(self, *roles: str, agent_ids: Iterable[mesos.AgentID] = ()) -> None:
        body = Call.ClearFilter(roles, tuple(agent_ids))
        self._send(Call(type="CLEAR_FILTER", clear_filter=body))

    def update_framework(
        self,
        framework: mesos.FrameworkInfo | None = None,
        *,
        offer_constraints: OfferConstraints | None = None,
    ) -> None:
        """Change what is given and keep the rest. `OfferConstraints()` removes all constraints."""
        with self._settings_lock:
            framework = replace(framework or self._framework, id=self._framework.id)
            suppressed = self._suppressed & _roles(framework)
            constraints = offer_constraints or _for_roles(self._constraints, _roles(framework))
            body = Call.UpdateFramework(framework, tuple(sorted(suppressed)), constraints)
            self._send(Call(type="UPDATE_FRAMEWORK", update_framework=body))
            if _roles(framework) != _roles(self._framework):
                self._demand.forget()
            self._framework, self._suppressed = framework, suppressed
            self._constraints = constraints

    # Tasks, executors and operations

    def kill(
        self,
        task_id: mesos.TaskID,
        *,
        agent_id: mesos.AgentID | None = None,
        grace_seconds: float | None = None,
    ) -> None:
        policy = None
        if grace_seconds is not None:
            policy = mesos.KillPolicy(mesos.DurationInfo(nanoseconds(grace_seconds)))
        self._send(Call(type="KILL", kill=Call.Kill(task_id, agent_id, policy)))

    def acknowledge(self, status: mesos.TaskStatus | mesos.OperationStatus) -> None:
        """Acknowledge an update, for a scheduler with `acknowledge=False`.

        Never raises Unreachable, since the update then comes again.
        """
        if call := _acknowledgement(status):
            with contextlib.suppress(Unreachable):
                self._send(call)

    def acknowledge_all(self, statuses: Iterable[mesos.TaskStatus]) -> None:
        """Acknowledge several updates in one call. Mesos would read only the first.

        A status that says `paused` is answered with `resume`, which lets its task go on.
        """
        receipts = [
            Call.Acknowledge(each.agent_id, each.task_id, each.uuid, resume=each.paused or None)
            for each in statuses
            if each.uuid and each.agent_id
        ]
        if receipts:
            body = replace(receipts[0], others=tuple(receipts[1:]))
            with contextlib.suppress(Unreachable):
                self._send(Call(type="ACKNOWLEDGE", acknowledge=body))

    def reconcile(self, tasks: Iterable[mesos.TaskInfo | mesos.TaskStatus] = ()) -> None:
        """Ask for an update about each of these tasks, or about all that the master knows."""
        body = Call.Reconcile(tuple(Call.Reconcile.Task(t.task_id, t.agent_id) for t in tasks))
        self._send(Call(type="RECONCILE", reconcile=body))

    def reconcile_operations(
        self, operations: Iterable[Call.ReconcileOperations.Operation] = ()
    ) -> None:
        body = Call.ReconcileOperations(tuple(operations))
        self._send(Call(type="RECONCILE_OPERATIONS", reconcile_operations=body))

    def message(self, agent_id: mesos.AgentID, executor_id: mesos.ExecutorID, data: bytes) -> None:
        self._send(Call(type="MESSAGE", message=Call.Message(agent_id, executor_id, data)))

    def shutdown(self, agent_id: mesos.AgentID, executor_id: mesos.ExecutorID) -> None:
        self._send(Call(type="SHUTDOWN", shutdown=Call.Shutdown(executor_id, agent_id)))

    def _send(self, call: Call) -> None:
        call = replace(call, framework_id=self._framework.id)
        self._subscription.send(call, idempotent=call.type in _IDEMPOTENT)

    def _set_suppressed(self, suppressed: bool, roles: tuple[str, ...], call: Call) -> None:
        with self._settings_lock:
            own = _roles(self._framework)
            if foreign := set(roles) - own:  # The master would drop the call, and still say 202.
                raise ValueError(f"the framework does not have the role {min(foreign)!r}")
            with contextlib.suppress(Unreachable):
                self._send(call)
            named = frozenset(roles) or own
            self._suppressed = self._suppressed | named if suppressed else self._suppressed - named

    def _subscribe_call(self) -> Call:
        with self._settings_lock:
            self._subscribed_with = self._settings()
            return Call(self._framework.id, "SUBSCRIBE", self._subscribed_with)

    def _settings(self) -> Call.Subscribe:
        return Call.Subscribe(self._framework, tuple(sorted(self._suppressed)), self._constraints)

    def _on_subscribed(self, subscribed: Event.Subscribed) -> None:
        self._notice = None
        with self._settings_lock:
            changed_meanwhile = self._settings() != self._subscribed_with
            self._framework = replace(self._framework, id=subscribed.framework_id)
            self._subscription.confirm(subscribed.heartbeat_interval_seconds)
            if changed_meanwhile:
                with contextlib.suppress(Unreachable):
                    self.update_framework()
        try:
            self._demand.restate()
        except Refused:  # It was stated while there was no master to say so.
            self.close()
            raise

    def _acknowledge_handled(self) -> None:
        """Acknowledge the update that this thread was last given: only it knows that it is done."""
        if status := vars(self._being_handled).pop("status", None):
            self.acknowledge(status)


def _acknowledgement(status: mesos.TaskStatus | mesos.OperationStatus) -> Call | None:
    """Return the call that acknowledges a status, or None if the master made the status up."""
    if isinstance(status, mesos.TaskStatus):
        if status.uuid and status.agent_id:
            task = Call.Acknowledge(status.agent_id, status.task_id, status.uuid)
            return Call(type="ACKNOWLEDGE", acknowledge=task)
    elif status.uuid and status.operation_id:
        operation = Call.AcknowledgeOperationStatus(
            status.uuid.value, status.operation_id, status.agent_id, status.resource_provider_id
        )
        return Call(type="ACKNOWLEDGE_OPERATION_STATUS", acknowledge_operation_status=operation)
    return None


def _roles(framework: mesos.FrameworkInfo) -> frozenset[str]:
    if any(capability.type == "MULTI_ROLE" for capability in framework.capabilities):
        return frozenset(framework.roles)
    return frozenset({framework.role or "*"})


def _for_roles(
    constraints: OfferConstraints | None, roles: frozenset[str]
) -> OfferConstraints | None:
    if not (constraints and (by_role := constraints.role_constraints)):
        return None
    return OfferConstraints({role: by_role[role] for role in by_role.keys() & roles})


def _ids(
    offers: mesos.Offer | Iterable[mesos.Offer | mesos.InverseOffer],
) -> tuple[mesos.OfferID, ...]:
    return (offers.id,) if isinstance(offers, mesos.Offer) else tuple(o.id for o in offers)


def _filters(refuse_seconds: float | None) -> mesos.Filters | None:
    return None if refuse_seconds is None else mesos.Filters(refuse_seconds)


class ReceivedNotice(NamedTuple):
    """A PREEMPTION event, and when it came."""

    event: Event.Preemption
    received_at: float

    def at(self, now: float) -> Event.Preemption | None:
        """Return the event with its times counted down, or None if it is empty or void by now."""
        event, age = self.event, now - self.received_at
        valid_seconds = (event.valid_seconds or 0) - age
        if valid_seconds <= 0 or not (event.strict or event.negotiable):
            return None
        return replace(
            event,
            strict=_aged(event.strict, age),
            negotiable=_aged(event.negotiable, age),
            valid_seconds=valid_seconds,
        )


def _aged(victims: tuple[Victim, ...], age: float) -> tuple[Victim, ...]:
    return tuple(replace(v, seconds_left=max(0.0, (v.seconds_left or 0) - age)) for v in victims)


class StatedDemand:
    """A framework's last REQUEST, kept for as long as it can safely be stated again.

    Stating too much has other people's tasks killed, so whatever is in doubt is forgotten.
    """

    def __init__(self, send: Callable[[Call], None]) -> None:
        self._send = send
        self._requests: tuple[mesos.Request, ...] | None = None
        # A REQUEST that overtook a launch would have that launch taken off its counts again.
        self._lock = threading.RLock()

    def state(self, requests: tuple[mesos.Request, ...]) -> None:
        with self._lock:
            with contextlib.suppress(Unreachable):
                self._send(Call(type="REQUEST", request=Call.Request(requests)))
            self._requests = requests

    def restate(self) -> None:
        with self._lock:
            if self._requests is not None:
                self.state(self._requests)

    def forget(self) -> None:
        with self._lock:
            self._requests = None

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Forget the demand for a launch, since only the master knows which counts that lowers."""
        with self._lock:
            requests, self._requests = self._requests, None
            try:
                yield
            except Unreachable as error:
                if not error.outcome_unknown:
                    self._requests = requests
                raise
