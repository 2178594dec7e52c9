"""One page's question: who asks, what they may see, and which part of a list they want."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from runrig._internal.auth.acls import Caller
from runrig._internal.auth.authorized_view import AuthorizedView
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core.state.records import Framework
from runrig._internal.master.core.views import ClusterView
from runrig._internal.server.api.documents import Document, in_batches
from runrig.wire import mesos

T = TypeVar("T")

ROWS = 50
_LONGEST_TEXT = 500
_TESTS_PER_TURN = 2000


@dataclass(frozen=True)
class Reading:
    cluster: ClusterView
    caller: Caller
    query: dict[str, str]

    @property
    def search(self) -> str:
        return self.query.get("q", "").strip().lower()

    @functools.cached_property
    def view(self) -> AuthorizedView:
        return AuthorizedView(self.caller)

    def shows_task(self, info: mesos.FrameworkInfo, task: mesos.Task) -> bool:
        return self.view.framework(info) and self.view.task(info, task)

    def framework(self) -> Framework:
        """The one that the query names. One that is hidden looks like one that does not exist."""
        wanted = self.query.get("framework", "")
        ended = (f for f in self.cluster.completed_frameworks if f.id == wanted)
        framework = self.cluster.frameworks.get(wanted) or next(ended, None)
        if framework is None or not self.view.framework(framework.info):
            raise Refusal(f"No framework has the id {wanted[:200]!r}", ErrorCode.NOT_FOUND)
        return framework

    def page(self, items: Sequence[T], render: Callable[[T], Document]) -> Document:
        """An offset past the end gives the last page, since lists shrink while they are read."""
        text = self.query.get("offset") or "0"
        if not (text.isdecimal() and len(text) < 12):
            raise Refusal(f"offset must be a whole number from 0 up, not {text[:40]!r}")
        offset = int(text) if int(text) < len(items) else max(0, len(items) - 1) // ROWS * ROWS
        rows = [render(item) for item in items[offset : offset + ROWS]]
        return {"total": len(items), "offset": offset, "rows": rows}


async def those(items: list[T], test: Callable[[T], object]) -> list[T]:
    kept: list[T] = []
    async for part in in_batches(items, _TESTS_PER_TURN):
        kept += filter(test, part)
    return kept


def brief(text: str | None) -> str:
    """Users choose how long their names and messages are, and a row must stay small."""
    text = text or ""
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"


def named(framework: Framework) -> Document:
    return {"id": framework.id, "name": brief(framework.info.name)}
