"""The calls of the scheduler API: each is authorized, and passed to the owner of its subject."""

from msgspec.structs import replace

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.base.logs import Logger
from runrig._internal.master.core import authorization
from runrig._internal.master.core.effects import Answer, SchedulerSession, WrongSession
from runrig._internal.master.core.frameworks.reconciliation import Reconciler
from runrig._internal.master.core.frameworks.subscriptions import Subscriptions
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import Framework, is_queue
from runrig._internal.master.core.validation import check_duration
from runrig._internal.master.core.work.accept import Acceptor
from runrig._internal.master.core.work.inverse_offers import InverseOffers
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.net.link import messages
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import FrameworkRole
from runrig.wire import mesos
from runrig.wire.scheduler import Call

_log = Logger(__name__)


class SchedulerCalls:
    """Handles what schedulers send."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        agents: AgentRegistry,
        frameworks: FrameworkRegistry,
        subscriptions: Subscriptions,
        offers: Offers,
        acceptor: Acceptor,
        inverse_offers: InverseOffers,
        tasks: Tasks,
        operations: Operations,
        reconciler: Reconciler,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._agents = agents
        self._frameworks = frameworks
        self._subscriptions = subscriptions
        self._offers = offers
        self._acceptor = acceptor
        self._inverse_offers = inverse_offers
        self._tasks = tasks
        self._operations = operations
        self._reconciler = reconciler

    def subscribe(self, session: SchedulerSession, caller: Caller, call: Call) -> None:
        """Begin a subscription, or end the session with an ERROR."""
        try:
            subscribe = checked_subscribe(caller, call)
            acls = self._context.settings.acls
            authorization.check_framework(acls, caller, subscribe.framework_info)
            self._subscriptions.subscribe(session, subscribe, caller)
        except Refusal as refusal:
            self._context.reject(session, refusal)

    def handle(
        self, session: SchedulerSession | None, caller: Caller, call: Call, answer: Answer
    ) -> None:
        """Carry out any call but SUBSCRIBE, and answer it."""
        try:
            framework = self._sender(session, caller, call)
            if call.type == "TEARDOWN":
                self._subscriptions.remove(framework, answer)
                return
            if call.type == "UPDATE_FRAMEWORK":
                self._update(framework, caller, call, answer)
                return
            self._perform(framework, call)
        except Refusal as refusal:
            answer(refusal)
        else:
            answer(None)

    def _sender(self, session: SchedulerSession | None, caller: Caller, call: Call) -> Framework:
        """Return the framework of the call, if this session and caller may speak for it."""
        if call.type is None:
            raise Refusal("The call needs a known type")
        framework_id = required(call.framework_id, "framework_id").value
        if (framework := self._frameworks.registered.get(framework_id)) is None:
            raise Refusal(f"framework_id: no framework has the id {framework_id[:300]!r}")
        if framework.session is None:
            raise Refusal("The framework is not subscribed", ErrorCode.FORBIDDEN)
        if session is not framework.session:
            raise WrongSession("The call must be made in the framework's latest subscription")
        authorization.check_sender(caller, framework)
        return framework

    def _update(self, framework: Framework, caller: Caller, call: Call, answer: Answer) -> None:
        update = required(call.update_framework, "update_framework")
        info = authorization.with_identity(caller, update.framework_info)
        authorization.check_framework(self._context.settings.acls, caller, info)
        self._subscriptions.update(framework, replace(update, framework_info=info), answer)

    def _perform(self, framework: Framework, call: Call) -> None:
        """Carry out a call that takes effect at once."""
        framework.stats.calls[call.type] += 1
        match call.type:
            case "ACKNOWLEDGE":
                self._acknowledge(framework, required(call.acknowledge, "acknowledge"))
            case "ACCEPT":
                self._acceptor.accept(framework, required(call.accept, "accept"))
            case "DECLINE":
                self._offers.decline(framework, required(call.decline, "decline"))
            case "REVIVE":
                self._revive(framework, call.revive or Call.Revive())
            case "SUPPRESS":
                roles = (call.suppress or Call.Suppress()).roles
                for framework_role in self._named_roles_or_none(framework, roles):
                    self._allocator.suppress(framework_role)
            case "UNSUPPRESS":
                roles = (call.unsuppress or Call.Unsuppress()).roles
                for framework_role in self._named_roles(framework, roles):
                    self._allocator.unsuppress(framework_role)
            case "CLEAR_FILTER":
                self._clear_filter(framework, call.clear_filter or Call.ClearFilter())
            case "KILL":
                self._kill(framework, required(call.kill, "kill"))
            case "AMEND":
                self._amend(framework, call.amend or Call.Amend())
            case "RECONCILE":
                asked = required(call.reconcile, "reconcile").tasks
                self._reconciler.reconcile_tasks(framework, asked)
            case "RECONCILE_OPERATIONS":
                named = required(call.reconcile_operations, "reconcile_operations").operations
                self._reconciler.reconcile_operations(framework, named)
            case "ACKNOWLEDGE_OPERATION_STATUS":
                status = required(call.acknowledge_operation_status, "acknowledge_operation_status")
                _check_uuid(status.uuid, "acknowledge_operation_status.uuid")
                required(status.agent_id, "acknowledge_operation_status.agent_id")
                self._operations.acknowledge(framework, status)
            case "ACCEPT_INVERSE_OFFERS":
                accepted = required(call.accept_inverse_offers, "accept_inverse_offers")
                self._inverse_offers.answer(framework, accepted)
            case "DECLINE_INVERSE_OFFERS":
                declined = required(call.decline_inverse_offers, "decline_inverse_offers")
                self._inverse_offers.answer(framework, declined)
            case "MESSAGE":
                message = required(call.message, "message")
                executor_id = message.executor_id.value
                order = messages.ExecutorMessage(framework.id, executor_id, message.data)
                self._order(message.agent_id, order)
            case "SHUTDOWN":
                shutdown = required(call.shutdown, "shutdown")
                executor_id = shutdown.executor_id.value
                self._order(shutdown.agent_id, messages.ShutdownExecutor(framework.id, executor_id))
            case "REQUEST":
                self._subscriptions.set_demand(framework, (call.request or Call.Request()).requests)
            case _:
                raise Refusal("The call needs a known type", ErrorCode.UNSUPPORTED)

    def _acknowledge(self, framework: Framework, first: Call.Acknowledge) -> None:
        _check_uuid(first.uuid, "acknowledge.uuid")
        for other in first.others:
            _check_uuid(other.uuid, "acknowledge.others.uuid")
            if other.others:
                raise Refusal("acknowledge.others cannot have others of their own")
        for acknowledgement in (first, *first.others):
            self._tasks.acknowledge(framework, acknowledgement)

    def _order(self, agent_id: mesos.AgentID, order: messages.ToAgent) -> None:
        if agent := self._agents.registered.get(agent_id.value):
            self._context.order(agent, order)

    def _named_roles(self, framework: Framework, roles: tuple[str, ...]) -> list[FrameworkRole]:
        """Return those of the framework's roles that a call names, or all if it names none."""
        subscribed = self._allocator.subscribed(framework.id)
        for role in roles:
            if role not in subscribed:
                raise Refusal(f"roles: the framework is not subscribed to {role[:300]!r}")
        return [subscribed[role] for role in dict.fromkeys(roles or subscribed)]

    def _named_roles_or_none(
        self, framework: Framework, roles: tuple[str, ...]
    ) -> list[FrameworkRole]:
        """Like `_named_roles`, but none for a wrong name: Mesos drops the call, yet accepts it."""
        try:
            return self._named_roles(framework, roles)
        except Refusal as refusal:
            text = "Dropping a call of framework {framework_id}: {}"
            _log.warning(text, refusal, framework_id=framework.id)
            return []

    def _revive(self, framework: Framework, call: Call.Revive) -> None:
        framework_roles = self._named_roles_or_none(framework, call.roles)
        for framework_role in framework_roles:
            self._allocator.forget_declines(framework_role)
            self._allocator.clear_filters(framework_role)
            self._allocator.unsuppress(framework_role)
        if framework_roles:
            self._inverse_offers.clear_filters(framework)

    def _clear_filter(self, framework: Framework, call: Call.ClearFilter) -> None:
        registered = self._agents.registered
        agents = [registered[name.value] for name in call.agent_ids if name.value in registered]
        ledgers = [agent.ledger for agent in agents] if call.agent_ids else None
        for framework_role in self._named_roles(framework, call.roles):
            self._allocator.clear_filters(framework_role, ledgers)
        self._inverse_offers.clear_filters(framework, agents if call.agent_ids else None)

    def _amend(self, framework: Framework, call: Call.Amend) -> None:
        """Amend tasks for the queue, which alone holds its users to their roles' time limits."""
        if not is_queue(framework.info):
            raise Refusal("Only the job queue may send AMEND", ErrorCode.FORBIDDEN)
        for amendment in call.tasks:
            if task := framework.tasks.get(amendment.task_id.value):
                self._tasks.amend(task, amendment)

    def _kill(self, framework: Framework, call: Call.Kill) -> None:
        if call.kill_policy:
            check_duration(call.kill_policy.grace_period, "kill.kill_policy.grace_period")
        if (task := framework.tasks.get(call.task_id.value)) is None:
            unknown = Call.Reconcile.Task(call.task_id, call.agent_id)
            self._reconciler.reconcile_tasks(framework, [unknown])
        elif call.agent_id and call.agent_id.value != task.agent.id:
            _log.warning("Dropping a KILL of {!r}, which is on another agent", call.task_id.value)
        else:
            self._tasks.kill(task, call.kill_policy)


def checked_subscribe(caller: Caller, call: Call) -> Call.Subscribe:
    """Return the body of a well-formed SUBSCRIBE, with the caller's identity in its info."""
    subscribe = required(call.subscribe, "subscribe")
    ids = (call.framework_id, subscribe.framework_info.id)
    if len({given.value if given else "" for given in ids}) > 1:
        raise Refusal("framework_id and subscribe.framework_info.id must be the same")
    info = authorization.with_identity(caller, subscribe.framework_info)
    return replace(subscribe, framework_info=info)


def _check_uuid(uuid: bytes, field: str) -> None:
    if len(uuid) != 16:
        raise Refusal(f"{field} must have 16 bytes, not {len(uuid)}")
