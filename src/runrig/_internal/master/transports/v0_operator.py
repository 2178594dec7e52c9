"""Mesos's v0 endpoints. One that changes something is translated into a v1 operator call."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from runrig._internal.base.errors import Refusal
from runrig._internal.master.api import reads, v0_models, v0_reads
from runrig._internal.master.core.views import AuthorizedCluster
from runrig._internal.master.runtime import Runtime
from runrig._internal.master.transports.v1_operator import OperatorApi
from runrig._internal.net.http_server.guard import Access, Guard
from runrig._internal.net.http_server.messages import Handler, HttpRequest, HttpResponse, Reply
from runrig._internal.net.http_server.routes import POST, Router, path_parts
from runrig._internal.server.api.documents import Rows, v0_reply
from runrig.wire import _json, mesos
from runrig.wire.codec import JSON
from runrig.wire.maintenance import Schedule
from runrig.wire.master import Call
from runrig.wire.quota import QuotaRequest

_Read = Callable[[AuthorizedCluster, dict[str, str]], Any]


class V0Endpoints:
    """The routes such as /state, /quota and /reserve."""

    def __init__(self, runtime: Runtime, operator: OperatorApi, flags: dict[str, str]) -> None:
        self._runtime = runtime
        self._operator = operator
        self._flags = flags

    def add_routes(self, router: Router) -> None:
        readers: dict[str, _Read] = {
            "/state": lambda view, _: v0_reads.state(view, self._flags),
            "/frameworks": lambda view, query: v0_reads.frameworks(view, query.get("framework_id")),
            "/slaves": lambda view, query: v0_reads.agents(view, query.get("slave_id")),
            "/roles": lambda view, _: {"roles": Rows(reads.roles(view), v0_models.role)},
            "/maintenance/status": lambda view, _: view.maintenance_status(),
        }
        for path, read in readers.items():
            router.add(path, self._reader(read), access=Access.READ)
        for path, call_of in _CHANGES.items():
            router.add(path, self._changer(call_of), POST, access=Access.WRITE)
        router.add("/state-summary", self._summary, access=Access.READ)
        router.add("/tasks", self._tasks, access=Access.READ)
        router.add("/redirect", self._redirect, access=Access.PUBLIC)
        router.add("/sign-in", functools.partial(_sign_in, router.guard), POST, access=Access.USER)
        both: dict[str, tuple[_Read, dict[str, Callable[[HttpRequest], Call]]]] = {
            "/weights": (lambda view, _: reads.weights(view), {"PUT": _update_weights}),
            "/quota": (
                lambda view, _: reads.quota_status(view),
                {"POST": _set_quota, "DELETE": _remove_quota},
            ),
            "/maintenance/schedule": (
                lambda view, _: view.maintenance_schedule(),
                {"POST": _update_schedule},
            ),
        }
        for path, (read, changes) in both.items():
            handlers = dict.fromkeys(("GET", "HEAD"), self._reader(read))
            handlers |= {method: self._changer(call_of) for method, call_of in changes.items()}
            router.add(path, _by_method(handlers), tuple(handlers), access=Access.WRITE)

    def _view(self, request: HttpRequest) -> AuthorizedCluster:
        return self._runtime.enter().view(request.caller)

    def _reader(self, read: _Read) -> Handler:
        """Return a handler that answers with what `read` makes of the caller's view."""
        return lambda request: v0_reply(request, read(self._view(request), request.query))

    def _changer(self, call_of: Callable[[HttpRequest], Call]) -> Handler:
        """Return a handler that makes the call into which `call_of` translates the request."""
        return lambda request: self._operator.change(request.caller, call_of(request))

    async def _summary(self, request: HttpRequest) -> Reply:
        return v0_reply(request, await v0_reads.summary(self._view(request)))

    async def _tasks(self, request: HttpRequest) -> Reply:
        return v0_reply(request, await v0_reads.tasks(self._view(request), request.query))

    def _redirect(self, _: HttpRequest) -> Reply:
        info = self._runtime.enter().cluster.info
        return HttpResponse(307, headers={"Location": f"//{info.hostname}:{info.port}"})


def _sign_in(guard: Guard, request: HttpRequest) -> Reply:
    """Give the page a session token: null where nothing is authenticated, or if it has one."""
    caller, token = request.caller, guard.session_token(request)
    answer = {"token": token, "principal": caller.principal, "operator": caller.is_operator}
    return HttpResponse(200, _json.encode(answer), JSON, {"Cache-Control": "no-store"})


def _by_method(handlers: dict[str, Handler]) -> Handler:
    def handle(request: HttpRequest) -> Reply | Awaitable[Reply]:
        return handlers[request.method.decode()](request)

    return handle


def _decoded(schema: Any, data: bytes, what: str = "The body") -> Any:
    try:
        return _json.decode(schema, data)
    except ValueError as error:
        raise Refusal(f"{what} is malformed: {error}") from None


def _field(request: HttpRequest, name: str) -> str:
    if (value := request.form.get(name)) is None:
        raise Refusal(f"The form needs the field {name!r}")
    return value


def _resources(request: HttpRequest, name: str) -> tuple[mesos.Resource, ...]:
    return tuple(_decoded(tuple[mesos.Resource, ...], _field(request, name).encode(), name))


def _agent_id(request: HttpRequest) -> mesos.AgentID:
    return mesos.AgentID(_field(request, "slaveId"))


def _reserve(request: HttpRequest) -> Call:
    source = _resources(request, "source") if "source" in request.form else ()
    body = Call.ReserveResources(_agent_id(request), source, _resources(request, "resources"))
    return Call("RESERVE_RESOURCES", reserve_resources=body)


def _unreserve(request: HttpRequest) -> Call:
    body = Call.UnreserveResources(_agent_id(request), _resources(request, "resources"))
    return Call("UNRESERVE_RESOURCES", unreserve_resources=body)


def _create_volumes(request: HttpRequest) -> Call:
    body = Call.CreateVolumes(_agent_id(request), _resources(request, "volumes"))
    return Call("CREATE_VOLUMES", create_volumes=body)


def _destroy_volumes(request: HttpRequest) -> Call:
    body = Call.DestroyVolumes(_agent_id(request), _resources(request, "volumes"))
    return Call("DESTROY_VOLUMES", destroy_volumes=body)


def _teardown(request: HttpRequest) -> Call:
    return Call(
        "TEARDOWN", teardown=Call.Teardown(mesos.FrameworkID(_field(request, "frameworkId")))
    )


def _machine_down(request: HttpRequest) -> Call:
    machines = _decoded(tuple[mesos.MachineID, ...], request.body)
    return Call("START_MAINTENANCE", start_maintenance=Call.StartMaintenance(machines))


def _machine_up(request: HttpRequest) -> Call:
    machines = _decoded(tuple[mesos.MachineID, ...], request.body)
    return Call("STOP_MAINTENANCE", stop_maintenance=Call.StopMaintenance(machines))


def _update_schedule(request: HttpRequest) -> Call:
    body = Call.UpdateMaintenanceSchedule(_decoded(Schedule, request.body))
    return Call("UPDATE_MAINTENANCE_SCHEDULE", update_maintenance_schedule=body)


def _update_weights(request: HttpRequest) -> Call:
    infos = _decoded(tuple[mesos.WeightInfo, ...], request.body)
    return Call("UPDATE_WEIGHTS", update_weights=Call.UpdateWeights(infos))


def _set_quota(request: HttpRequest) -> Call:
    return Call("SET_QUOTA", set_quota=Call.SetQuota(_decoded(QuotaRequest, request.body)))


def _remove_quota(request: HttpRequest) -> Call:
    parts = path_parts(request)
    role = "/".join(parts[parts.index("quota") + 1 :])
    return Call("REMOVE_QUOTA", remove_quota=Call.RemoveQuota(role))


_CHANGES = {
    "/reserve": _reserve,
    "/unreserve": _unreserve,
    "/create-volumes": _create_volumes,
    "/destroy-volumes": _destroy_volumes,
    "/teardown": _teardown,
    "/machine/down": _machine_down,
    "/machine/up": _machine_up,
}
