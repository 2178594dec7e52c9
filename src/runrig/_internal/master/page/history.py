"""The recent past, for charts. It is kept in memory, and starts afresh with each leader."""

from collections import defaultdict, deque
from collections.abc import Callable

from runrig._internal.base.errors import Refusal
from runrig._internal.master.api import figures
from runrig._internal.master.core.views import ClusterView
from runrig._internal.server.api.documents import Document

SAMPLE_SECONDS = 5
_POINTS = 180
_SAMPLES_PER_POINT = {"15m": 1, "6h": 24, "7d": 672}
_ROLES_SAMPLED, _ROLES_SHOWN = 16, 8

Sample = dict[tuple[str, str], float]  # By chart, and by the name of the line.


class _Span:
    """The points of one time span. Each is the mean of some samples."""

    def __init__(self, samples_per_point: int) -> None:
        self._size = samples_per_point
        self._gathered = 0
        self._sums: Sample = defaultdict(float)
        self.points: deque[tuple[float, Sample]] = deque(maxlen=_POINTS)

    def add(self, now: float, sample: Sample) -> None:
        for key, value in sample.items():
            self._sums[key] += value / self._size
        self._gathered += 1
        if self._gathered == self._size:
            self.points.append((now, dict(self._sums)))
            self._sums.clear()
            self._gathered = 0


class ChartHistory:
    """Samples of use, demand and shares, at the resolution of each span."""

    def __init__(self) -> None:
        self._spans = {name: _Span(size) for name, size in _SAMPLES_PER_POINT.items()}

    def record(self, cluster: ClusterView) -> None:
        sample = _sample(cluster)
        for span in self._spans.values():
            span.add(cluster.now, sample)

    def charts(
        self, cluster: ClusterView, span: str, shows_role: Callable[[str], bool]
    ) -> Document:
        """Return the lines of each chart over a span, ending with the present."""
        if span not in self._spans:
            raise Refusal(f"span must be one of {', '.join(self._spans)}")
        points = [*self._spans[span].points, (cluster.now, _sample(cluster))]
        weights: dict[str, float] = defaultdict(float)
        for _, sample in points:
            for (chart, name), value in sample.items():
                if chart == "shares":
                    weights[name] += value
        roles = sorted(filter(shows_role, weights), key=weights.__getitem__)[-_ROLES_SHOWN:]
        lines = {
            "use": figures.resource_names(cluster),
            "waiting": ["tasks"],
            "shares": sorted(roles),
        }

        def line(chart: str, name: str) -> Document:
            values = [round(sample.get((chart, name), 0), 4) for _, sample in points]
            return {"name": name, "values": values}

        return {
            "times": [round(when, 1) for when, _ in points],
            **{chart: [line(chart, name) for name in names] for chart, names in lines.items()},
        }


def _sample(cluster: ClusterView) -> Sample:
    ledger = cluster.ledger
    tree = ledger.roles
    sample: Sample = {
        ("use", name): tree.root.allocated.get(name, 0) / tree.capacity[name]
        for name in figures.resource_names(cluster)
    }
    sample["waiting", "tasks"] = sum(
        [
            request.count
            for framework_role in ledger.requesting
            for request in framework_role.demand.requests
        ]
    )
    holding = [role for role in tree.by_name.values() if role.allocated]
    for role in figures.largest(cluster, holding, _ROLES_SAMPLED):
        sample["shares", role.name] = cluster.ledger.dominant_share(role.allocated)
    return sample
