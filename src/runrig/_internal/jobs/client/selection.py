"""Choosing jobs by filters, which a command line or a program gives, as an `api.Selection`."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from runrig._internal.base.spelling import suggestion
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.jobs.client.specs import OptionError
from runrig._internal.jobs.constants import FAILURES_FIRST, UNFINISHED
from runrig._internal.jobs.options import readers

Selection = dict[str, Any]  # The fields of an `api.Selection`.

_STATES = (*FAILURES_FIRST, "held")


def _word(value: object) -> str:
    if not (text := readers.text(value)):
        raise ValueError("it is empty")
    return text


def _states(value: object) -> list[str]:
    """Return the states in a list, or in a text with commas."""
    states = [each.strip().lower() for each in ",".join(readers.texts(value)).split(",")]
    for state in states:
        if state not in _STATES:
            hint = suggestion(state, _STATES, "", f"write {', '.join(_STATES)}")
            raise ValueError(f"there is no state {state!r}; {hint}")
    return states


def _moment(value: object) -> str:
    """Return a moment for the queue, which may be in another time zone."""
    from datetime import timedelta

    from runrig._internal.base.moments import portable_moment

    text = readers.duration(value) if isinstance(value, timedelta) else str(value)
    return portable_moment(text, time.time())


# Each filter's field in the selection, and its parser.
FILTERS: dict[str, tuple[str, Callable[[object], object]]] = {
    "user": ("owner", _word),
    "role": ("within", _word),
    "state": ("states", _states),
    "name": ("name", _word),
    "since": ("since", _moment),
}


def selection_of(filters: Mapping[str, object]) -> Selection:
    """Return the selection for these filters, of which a None is left out. Raises OptionError."""
    selection = {}
    for name, value in filters.items():
        if name not in FILTERS:
            hint = suggestion(name, FILTERS, "", f"there are {', '.join(FILTERS)}")
            raise OptionError(name, f"unknown filter; {hint}")
        field, parse = FILTERS[name]
        try:
            if value is not None:
                selection[field] = parse(value)
        except ValueError as error:
            raise OptionError(name, str(error)) from None
    return selection


def as_query(selection: Selection) -> dict[str, Any]:
    """Return a selection as the parameters of a listing."""
    query = dict(selection)
    states = query.pop("states", ())
    return query | {"state": ",".join(states) or None}


def change_selected(queue: QueueClient, call: str, selection: Selection) -> list[Document]:
    """Make a change, such as "hold", to the jobs that match, and return them all."""
    if not selection:  # The queue would take it for all of the caller's jobs.
        raise ValueError(f"give at least one of the filters {', '.join(FILTERS)}")
    answer = queue.change_selected(call, selection)
    jobs: list[Document] = answer["jobs"]
    if rest := set(answer["rest"]):
        query = as_query({name: selection[name] for name in selection.keys() - {"states", "since"}})
        listed = queue.jobs(first=min(map(int, rest)), **query)
        jobs += (job for job in listed if job["id"] in rest)
    return jobs


def cancel_selected(queue: QueueClient, selection: Selection) -> list[Document]:
    """Cancel the jobs that match, and return them once their processes are gone."""
    jobs = change_selected(queue, "cancel", selection)
    for place, job in enumerate(jobs):
        if job["state"] in UNFINISHED:
            *_, last = queue.wait(job["id"])
            jobs[place] = last["job"]
    return jobs
