"""The page's routes. Those under /ui/api are private, and change with the page."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

import msgspec

from runrig._internal.master.core.views import AuthorizedCluster, ClusterView
from runrig._internal.master.page import (
    agents,
    frameworks,
    overview,
    preemption,
    roles,
    static,
    tasks,
)
from runrig._internal.master.page.cache import CostBasedCache
from runrig._internal.master.page.history import SAMPLE_SECONDS, ChartHistory
from runrig._internal.master.page.query import PageQuery
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpRequest, HttpResponse
from runrig._internal.net.http_server.routes import Router
from runrig._internal.server.api.documents import Document
from runrig.wire.codec import JSON

_Render = Callable[[PageQuery], Awaitable[Document]]
_GET = ("GET", "HEAD")


class Page:
    """The page's routes and the history behind its charts, for one term. Close it."""

    def __init__(
        self,
        cluster: Callable[[], ClusterView],
        view_for: Callable[[HttpRequest], AuthorizedCluster],
    ) -> None:
        self._cluster = cluster
        self._view_for = view_for
        self._answers: CostBasedCache[HttpResponse] = CostBasedCache()
        self._history = ChartHistory()
        self._sample()

    def close(self) -> None:
        self._sampler.cancel()

    def add_routes(self, router: Router) -> None:
        for path in static.FILES:
            router.add(path, functools.partial(static.serve, path), _GET, access=Access.PUBLIC)
        routes: dict[str, _Render] = {
            "pulse": overview.pulse,
            "overview": overview.view,
            "history": self._charts,
            "roles": roles.listing,
            "preemption": preemption.view,
            "agents": agents.AgentListing().listing,
            "agent": agents.one,
            "agent-tasks": tasks.of_agent,
            "frameworks": frameworks.listing,
            "framework": frameworks.one,
            "framework-why": frameworks.why,
            "framework-tasks": tasks.of_framework,
            "task": tasks.one,
        }
        for name, render in routes.items():
            answer = functools.partial(self._answer, render)
            router.add(f"/ui/api/{name}", answer, _GET, access=Access.USER)

    async def _answer(self, render: _Render, request: HttpRequest) -> HttpResponse:
        async def make() -> HttpResponse:
            document = await render(PageQuery(self._view_for(request), request.query))
            return HttpResponse(
                200, msgspec.json.encode(document), JSON, {"Cache-Control": "no-store"}
            )

        if render is overview.pulse:  # It sets the page's clock.
            return await make()
        return await self._answers.get((request.caller.principal, request.target), make)

    async def _charts(self, query: PageQuery) -> Document:
        span = query.parameters.get("span", "15m")
        return self._history.charts(query.cluster, span, query.view.role)

    def _sample(self) -> None:
        self._sampler = asyncio.get_running_loop().call_later(SAMPLE_SECONDS, self._sample)
        self._history.record(self._cluster())
