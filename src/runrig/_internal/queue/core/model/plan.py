"""The latest estimates of when jobs will start. `scheduling/planner.py` makes them."""

from typing import NamedTuple

from runrig._internal.queue.core.model.records import Reference


class Plan(NamedTuple):
    """When the next task of each job starts, and each task, as far as that could be told."""

    starts: dict[Reference, float]
    made_at: float
    made_from: object  # It differs once anything has changed.
    steps: int  # The work that it took.
