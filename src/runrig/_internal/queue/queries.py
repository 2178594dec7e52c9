"""Reading a request's query and body."""

import math
import re
from typing import TypeVar

import msgspec

from runrig._internal.base.errors import Refusal
from runrig._internal.base.units import parse_duration
from runrig._internal.jobs.api import State
from runrig._internal.jobs.constants import MAX_PAGE, MAX_WAIT_SECONDS
from runrig._internal.jobs.options import checks
from runrig._internal.queue.channel import UserRequest
from runrig._internal.queue.core.model.job import STATES
from runrig._internal.queue.core.spec.building import BadOption

_Body = TypeVar("_Body")
_Choice = TypeVar("_Choice", bound=str)
_DEFAULT_PAGE = 100
_INT64 = 2**63 - 1  # The most that the history can be asked about.
_PLACE = re.compile(r"(.*) - at `\$\.jobs\[(\d+)\]\.?(\w*).*`", re.DOTALL)


def body(request: UserRequest, body_type: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(request.body, type=body_type)
    except (ValueError, RecursionError) as error:
        problem = str(error)[:500]
    if not (place := _PLACE.fullmatch(problem)):
        raise Refusal(f"the body is not a {body_type.__name__}: {problem}")
    refusal = BadOption(place[3], f"{place[3] or 'the job'}: {place[1]}")
    refusal.position = int(place[2])
    raise refusal


def number(
    request: UserRequest, name: str, default: int, least: int = 0, most: int = _INT64
) -> int:
    try:
        return checks.whole_number(request.query.get(name, default), least, most)
    except ValueError as error:
        raise Refusal(f"{name}: {error}") from None


def limit(request: UserRequest) -> int:
    return number(request, "limit", _DEFAULT_PAGE, 0, MAX_PAGE)


def page(request: UserRequest) -> slice:
    offset = number(request, "offset", 0, 0, 2**31)
    return slice(offset, offset + limit(request))


def first(request: UserRequest) -> int | None:
    return number(request, "first", 0) if "first" in request.query else None


def wait(request: UserRequest) -> float:
    try:
        seconds = float(request.query.get("wait", 0))
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise Refusal("wait: write a number of seconds")
    return min(seconds, MAX_WAIT_SECONDS)


def since(request: UserRequest) -> float:
    try:
        return parse_duration(request.query.get("since", "30d").strip().lower())
    except ValueError as error:
        raise Refusal(f"since: {error}") from None


def choice(request: UserRequest, name: str, choices: tuple[_Choice, ...]) -> _Choice:
    """The first is the default."""
    return _one_of(name, request.query.get(name, choices[0]), choices)


def states(request: UserRequest) -> tuple[State, ...]:
    names = filter(None, request.query.get("state", "").split(","))
    return tuple(_one_of("state", name, STATES) for name in names)


def _one_of(name: str, text: str, choices: tuple[_Choice, ...]) -> _Choice:
    for each in choices:
        if each == text.strip().lower():
            return each
    raise Refusal(f"{name} {text[:60]!r}: write one of {', '.join(choices)}")
