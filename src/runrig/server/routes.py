"""Finding a request's handler as Mesos does."""

import urllib.parse
from collections.abc import Awaitable

from runrig.errors import Refusal
from runrig.server.messages import Handler, Reply, Request, Response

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
_DEEPEST_ROUTE = 4


class Router:
    """The longest prefix wins, and a path may begin with the server's process name."""

    def __init__(self, process_name: str) -> None:
        self._process_name = process_name
        self._routes: dict[bytes, tuple[Handler, dict[bytes, None]]] = {}
        for path in _UNSUPPORTED:
            self.add(path, _refuse_endpoint, (*READ, "PUT", "DELETE"))

    def add(self, path: str, handler: Handler, methods: tuple[str, ...] = READ) -> None:
        self._routes[path.encode()] = (handler, dict.fromkeys(map(str.encode, methods)))

    def __call__(self, request: Request) -> Reply | Awaitable[Reply]:
        handler, methods = self._routes.get(request.target) or self._search(request)
        if request.method not in methods:
            allowed = b", ".join(methods).decode()
            return Response.text(
                405, f"Use {allowed}, not {request.method.decode()}", {"Allow": allowed}
            )
        return handler(request)

    def _search(self, request: Request) -> tuple[Handler, dict[bytes, None]]:
        parts = path_parts(request)
        if parts[:1] == [self._process_name]:
            del parts[0]
        for length in range(min(len(parts), _DEEPEST_ROUTE), 0, -1):
            if route := self._routes.get("/".join(["", *parts[:length]]).encode()):
                return route
        if b"libprocess-from" in request.headers or (parts and parts[-1].startswith("mesos.")):
            raise Refusal(
                "libprocess messages (v0 drivers) are not supported; use the v1 HTTP API", 501
            )
        raise Refusal(f"There is no endpoint /{'/'.join(parts)[:200]}", 404)


def path_parts(request: Request) -> list[str]:
    path = urllib.parse.unquote(request.target.partition(b"?")[0])
    return [part for part in path.split("/") if part]


def _refuse_endpoint(request: Request) -> Reply:
    raise Refusal(f"/{'/'.join(path_parts(request))} is not supported", 501)
