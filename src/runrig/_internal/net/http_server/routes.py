"""Finding a request's handler as Mesos does."""

import functools
import urllib.parse
from collections.abc import Awaitable
from typing import NamedTuple

from runrig._internal.auth.acls.document import GUARDED_ENDPOINTS
from runrig._internal.auth.credentials import METRICS_PRINCIPAL
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.guard import Access, Guard
from runrig._internal.net.http_server.messages import Handler, HttpRequest, HttpResponse, Reply

READ = ("GET", "HEAD", "POST")  # Some clients read with POST.
POST = ("POST",)

_UNSUPPORTED = (
    "/files/debug",
    "/containerizer/debug",
    "/profiler",
    "/memory-profiler",
    "/system/stats.json",
    "/registrar(1)/registry",
    "/__processes__",
    "/api/v1/resource_provider",
)
_ENDPOINT_IN_ACLS = {path: path for path in GUARDED_ENDPOINTS} | {"/metrics": "/metrics/snapshot"}
_METRICS = ("/metrics", "/metrics/snapshot")
_DEEPEST_ROUTE = 4


class Route(NamedTuple):
    """An endpoint's handler, and who may call it by which methods."""

    handler: Handler
    methods: dict[bytes, None]
    access: Access
    shows_metrics: bool


class Router:
    """The handler that authenticates a request and passes it to its route.

    The longest prefix wins, and a path may begin with the server's process name, such as /master.
    """

    def __init__(self, process_name: str, guard: Guard) -> None:
        self.guard = guard
        self._disabled = {
            _joined(_without_process_name(process_name, path.split("/")))
            for path in self.guard.disabled_paths
        }
        self._process_name = process_name
        self.routes: dict[bytes, Route] = {}
        for path in _UNSUPPORTED:
            self.add(path, _refuse_endpoint, (*READ, "PUT", "DELETE"), access=Access.READ)

    def add(
        self,
        path: str,
        handler: Handler,
        methods: tuple[str, ...] = READ,
        *,
        access: Access,
    ) -> None:
        """Add a route, behind --firewall_rules and any `get_endpoints` ACL for its path."""
        if path in self._disabled:
            handler = _refuse_disabled
        elif endpoint := _ENDPOINT_IN_ACLS.get(path):
            handler = functools.partial(_if_allowed, endpoint, handler)
        allowed = dict.fromkeys(map(str.encode, methods))
        self.routes[path.encode()] = Route(handler, allowed, access, path in _METRICS)

    def __call__(self, request: HttpRequest) -> Reply | Awaitable[Reply]:
        route = self.routes.get(request.target) or self._search(request)
        request.caller = self.guard.admit(request, route.access)
        if request.caller.principal == METRICS_PRINCIPAL and not route.shows_metrics:
            raise Refusal(
                f"{METRICS_PRINCIPAL} may read only {' and '.join(_METRICS)}", ErrorCode.FORBIDDEN
            )
        return route.handler(request) if request.method in route.methods else _wrong_method(route)

    def forwarded(
        self, request: HttpRequest, principal: str | None, is_operator: bool
    ) -> Reply | Awaitable[Reply]:
        """Answer a request that came through the master, which says who sent it."""
        route = self._search(request)
        request.caller = self.guard.forwarded(principal, is_operator, route.access)
        return route.handler(request) if request.method in route.methods else _wrong_method(route)

    def _search(self, request: HttpRequest) -> Route:
        parts = _without_process_name(self._process_name, path_parts(request))
        if self._disabled and _joined(parts) in self._disabled:
            _refuse_disabled(request)
        if not parts and (root := self.routes.get(b"/")):
            return root
        for length in range(min(len(parts), _DEEPEST_ROUTE), 0, -1):
            if route := self.routes.get(_joined(parts[:length]).encode()):
                return route
        if b"libprocess-from" in request.headers or (parts and parts[-1].startswith("mesos.")):
            raise Refusal(
                "libprocess messages (v0 drivers) are not supported; use the v1 HTTP API",
                ErrorCode.UNSUPPORTED,
            )
        raise Refusal(f"There is no endpoint /{'/'.join(parts)[:200]}", ErrorCode.NOT_FOUND)


def path_parts(request: HttpRequest) -> list[str]:
    """Return the decoded parts of the request's path, without empty ones."""
    path = urllib.parse.unquote(request.target.partition(b"?")[0])
    return [part for part in path.split("/") if part]


def _without_process_name(process_name: str, parts: list[str]) -> list[str]:
    parts = [part for part in parts if part]
    return parts[1:] if parts[:1] == [process_name] else parts


def _joined(parts: list[str]) -> str:
    return "/" + "/".join(parts)


def _if_allowed(endpoint: str, handler: Handler, request: HttpRequest) -> Reply | Awaitable[Reply]:
    request.caller.require("get_endpoints", endpoint)
    return handler(request)


def _refuse_disabled(request: HttpRequest) -> Reply:
    raise Refusal(
        f"{_joined(path_parts(request))[:200]} is disabled by --firewall_rules", ErrorCode.FORBIDDEN
    )


def _wrong_method(route: Route) -> Reply:
    allowed = b", ".join(route.methods).decode()
    return HttpResponse.text(405, f"Use {allowed}", {"Allow": allowed})


def _refuse_endpoint(request: HttpRequest) -> Reply:
    raise Refusal(f"{_joined(path_parts(request))} is not supported", ErrorCode.UNSUPPORTED)
