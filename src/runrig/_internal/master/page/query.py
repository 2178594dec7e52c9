"""A request from the page, and the helpers that keep its answer small and quick."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core.state.records import Framework
from runrig._internal.master.core.views import AuthorizedCluster, ClusterView
from runrig._internal.server.api.documents import Document, in_batches

T = TypeVar("T")

ROWS = 50
_LONGEST_TEXT = 500
_TESTS_PER_BATCH = 2000


@dataclass(frozen=True)
class PageQuery:
    """What a route is given: the caller's view of the cluster, and the URL's parameters."""

    view: AuthorizedCluster
    parameters: dict[str, str]

    @property
    def cluster(self) -> ClusterView:
        return self.view.cluster

    @property
    def search(self) -> str:
        """The text in the page's search box, in lower case."""
        return self.parameters.get("q", "").strip().lower()

    def framework(self) -> Framework:
        """Return the framework that is named. A hidden one looks like one that does not exist."""
        wanted = self.parameters.get("framework", "")
        ended = (f for f in self.cluster.completed_frameworks if f.id == wanted)
        framework = self.cluster.frameworks.get(wanted) or next(ended, None)
        if framework is None or not self.view.framework(framework.info):
            raise Refusal(f"No framework has the id {wanted[:200]!r}", ErrorCode.NOT_FOUND)
        return framework

    def paginate(self, items: Sequence[T], render: Callable[[T], Document]) -> Document:
        """Return the rows from `offset` on.

        An offset past the end gives the last page, since lists shrink while they are read.
        """
        text = self.parameters.get("offset") or "0"
        if not (text.isdecimal() and len(text) < 12):
            raise Refusal(f"offset must be a whole number from 0 up, not {text[:40]!r}")
        offset = int(text) if int(text) < len(items) else max(0, len(items) - 1) // ROWS * ROWS
        rows = [render(item) for item in items[offset : offset + ROWS]]
        return {"total": len(items), "offset": offset, "rows": rows}


async def filter_in_batches(items: list[T], test: Callable[[T], object]) -> list[T]:
    """Return the items that pass the test, letting the event loop run in between."""
    kept: list[T] = []
    async for part in in_batches(items, _TESTS_PER_BATCH):
        kept += filter(test, part)
    return kept


def truncated(text: str | None) -> str:
    """Return the text cut to a length that keeps a row small, whatever a user wrote."""
    text = text or ""
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"


def id_and_name(framework: Framework) -> Document:
    return {"id": framework.id, "name": truncated(framework.info.name)}
