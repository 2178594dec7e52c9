"""Reading a request's query and body. Each function refuses a bad value, by its name."""

import contextlib
import math
from typing import Literal, TypeVar

import msgspec

from runrig._internal.base.errors import Refusal
from runrig._internal.base.moments import parse_moment
from runrig._internal.jobs.api import Selection, StateFilter, Submission
from runrig._internal.jobs.constants import MAX_PAGE, MAX_WAIT_SECONDS
from runrig._internal.jobs.options import checks
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.jobs.usage_query import UsageQuery
from runrig._internal.queue.channel import UserRequest
from runrig._internal.queue.core.model.job import STATES
from runrig._internal.queue.core.spec.building import BadOption

_Body = TypeVar("_Body")
_Choice = TypeVar("_Choice", bound=str)
_STATE_FILTERS: tuple[StateFilter, ...] = (*STATES, "held")
_DEFAULT_PAGE = 100
_INT64 = 2**63 - 1  # The most that the history can be asked about.


def body(request: UserRequest, body_type: type[_Body]) -> _Body:
    """Decode the body. A fault in one job is refused with that job's position and option."""
    try:
        return msgspec.json.decode(request.body, type=body_type)
    except (ValueError, RecursionError) as error:
        problem = str(error)[:500]
    if body_type is Submission:
        with contextlib.suppress(ValueError, RecursionError):  # Then no one job is at fault.
            _check_each_job(request.body)
    raise Refusal(f"the body is not a {body_type.__name__}: {problem}")


class _RawJobs(msgspec.Struct):
    """A submission whose jobs are not decoded yet."""

    jobs: list[msgspec.Raw]


def _check_each_job(submission: bytes) -> None:
    """Decode a submission's jobs one by one, and raise BadOption for the first that is at fault."""
    for position, job in enumerate(msgspec.json.decode(submission, type=_RawJobs).jobs):
        try:
            msgspec.json.decode(job, type=Spec)
        except msgspec.ValidationError as error:
            refusal = _mistyped_option(job) or BadOption("", f"the job: {str(error)[:500]}")
            refusal.position = position
            raise refusal from None


def _mistyped_option(job: msgspec.Raw) -> BadOption | None:
    types = {field.encode_name: field.type for field in msgspec.structs.fields(Spec)}
    is_object = isinstance(msgspec.json.decode(job), dict)
    options = msgspec.json.decode(job, type=dict[str, msgspec.Raw]) if is_object else {}
    for option in filter(types.__contains__, options):
        try:
            msgspec.json.decode(options[option], type=types[option])
        except msgspec.ValidationError as error:
            return BadOption(option, f"{option}: {str(error)[:500]}")
    return None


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


def usage(request: UserRequest, now: float) -> UsageQuery:
    def moment(name: str, text: str) -> float:
        try:
            return parse_moment(text, now, is_end=name == "until")
        except ValueError as error:
            raise Refusal(f"{name}: {error}") from None

    groupings: tuple[Literal["role", "user"], ...] = ("role", "user")
    query = request.query
    until = moment("until", query["until"]) if "until" in query else math.inf
    since = moment("since", query["since"]) if "since" in query else min(now, until) - 30 * 86400
    if until < since:
        raise Refusal("until is before since")
    return UsageQuery(choice(request, "by", groupings), since, until, query.get("role") or None)


def choice(request: UserRequest, name: str, choices: tuple[_Choice, ...]) -> _Choice:
    """Return the parameter's value among the choices, of which the first is the default."""
    return _one_of(name, request.query.get(name, choices[0]), choices)


def states(request: UserRequest) -> tuple[StateFilter, ...]:
    names = filter(None, request.query.get("state", "").split(","))
    return tuple(_one_of("state", name, _STATE_FILTERS) for name in names)


def selection(request: UserRequest) -> Selection:
    """Return the filters of a listing. An empty one is left out."""
    names = ("owner", "role", "within", "name", "since")
    given = {name: request.query.get(name) or None for name in names}
    return Selection(states=states(request), **given)


def _one_of(name: str, text: str, choices: tuple[_Choice, ...]) -> _Choice:
    for each in choices:
        if each == text.strip().lower():
            return each
    raise Refusal(f"{name} {text[:60]!r}: write one of {', '.join(choices)}")
