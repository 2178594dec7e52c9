"""Offer constraints, as in Mesos: which agents a framework or a request wants to hear of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from runrig._internal.base.errors import Refusal
from runrig._internal.resources import gpus
from runrig.wire import mesos, scheduler
from runrig.wire._attributes import has_value

MAX_VALUES = 4096  # More than a job's `--on` can list.
MAX_PATTERN_PROGRAM = 100  # As in Mesos.
_MAX_PATTERN_MEMORY = 64 * 2**10

_Constraint = scheduler.AttributeConstraint
# What a selector finds: text, True for an attribute of another type, or None.
_Found = str | bool | None
_Test = Callable[[mesos.AgentInfo], bool]


@dataclass(frozen=True)
class Constraints:
    """Compiled constraints. An agent must pass every test of at least one group."""

    groups: tuple[tuple[_Constraint, ...], ...]
    _tests: tuple[tuple[_Test, ...], ...] = field(compare=False)

    @classmethod
    def of(cls, groups: Iterable[tuple[_Constraint, ...]]) -> "Constraints":
        """Compile the groups. Raise `Refusal` if one is empty or has a bad constraint."""
        groups = tuple(groups)
        if not groups or not all(groups):
            raise Refusal(
                "Offer constraints need groups, and each group needs attribute_constraints"
            )
        return cls(groups, tuple(tuple(map(_compile, group)) for group in groups))

    def allow(self, agent: mesos.AgentInfo) -> bool:
        return any(all(test(agent) for test in group) for group in self._tests)


def _compile(constraint: _Constraint) -> _Test:
    select, predicate = _selector(constraint.selector), constraint.predicate
    given = [name for name in predicate.__struct_fields__ if getattr(predicate, name)]
    if len(given) != 1:
        raise Refusal("A constraint's predicate needs exactly one field")
    if predicate.has_value:
        return _has_any(constraint.selector, (predicate.has_value.value,))
    if predicate.has_any:
        return _has_any(constraint.selector, predicate.has_any.values)
    if predicate.has_none:
        return _has_none(constraint.selector, predicate.has_none.values)
    passes = _predicate(predicate, given[0])
    return lambda agent: passes(select(agent))


def _has_any(selector: _Constraint.Selector, values: tuple[str, ...]) -> _Test:
    """Return a test of whether an agent has one of the values, in an attribute of any type."""
    if not 0 < len(values) <= MAX_VALUES:
        raise Refusal(f"A constraint's list needs 1 to {MAX_VALUES:,} values")
    if (name := selector.attribute_name) is None:
        select, wanted = _selector(selector), frozenset(values)
        return lambda agent: select(agent) in wanted
    if name == gpus.MODEL_ATTRIBUTE:
        return gpus.GpuKind(tuple(",".join(values).lower().split(","))).allows
    return lambda agent: any(
        has_value(each, value) for each in agent.attributes if each.name == name for value in values
    )


def _has_none(selector: _Constraint.Selector, values: tuple[str, ...]) -> _Test:
    """Return the opposite of `_has_any`. A GPU model also excludes agents that have others too."""
    has_any = _has_any(selector, values)
    if selector.attribute_name == gpus.MODEL_ATTRIBUTE:
        models = frozenset(map(str.lower, values))
        return lambda agent: models.isdisjoint(gpus.models_of(agent))
    return lambda agent: not has_any(agent)


def _selector(selector: _Constraint.Selector) -> Callable[[mesos.AgentInfo], _Found]:
    """Return a function that finds the selected attribute, hostname, region or zone of an agent."""
    match selector.attribute_name, selector.pseudoattribute_type:
        case str(name), None:
            return lambda agent: _attribute(agent, name)
        case None, "HOSTNAME":
            return lambda agent: agent.hostname
        case None, "REGION":
            return region_of
        case None, "ZONE":
            return lambda a: (
                a.domain.fault_domain.zone.name if a.domain and a.domain.fault_domain else None
            )
    raise Refusal(
        "A constraint's selector needs either attribute_name or a known pseudoattribute_type"
    )


def region_of(server: mesos.AgentInfo | mesos.MasterInfo) -> str | None:
    """Return the region of the server's fault domain, if it has one."""
    domain = server.domain
    return domain.fault_domain.region.name if domain and domain.fault_domain else None


def _attribute(agent: mesos.AgentInfo, name: str) -> _Found:
    for attribute in agent.attributes:
        if attribute.name == name:
            return attribute.text.value if attribute.text else True
    return None


def _predicate(predicate: _Constraint.Predicate, given: str) -> Callable[[_Found], bool]:
    """Return a test of what a selector has found. `given` names the predicate's one field.

    As in Mesos, an attribute that is not text passes every test of text, and its opposite.
    """
    if predicate.exists or predicate.not_exists:
        return lambda found: (found is None) == bool(predicate.not_exists)
    holds: Callable[[str], object]
    if text := predicate.text_equals or predicate.text_not_equals:
        holds = text.value.__eq__
    else:
        holds = _pattern(getattr(predicate, given).regex)
    negated = "_not_" in given
    return lambda found: found is True or bool(isinstance(found, str) and holds(found)) != negated


def _pattern(regex: str) -> Callable[[str], object]:
    """Return a function that matches whole texts. Raise `Refusal` if the regex is too complex."""
    import re2  # Slow to import. Unlike `re`, it takes linear time whatever the pattern.

    options = re2.Options()
    options.max_mem, options.log_errors = _MAX_PATTERN_MEMORY, False
    try:
        pattern = re2.compile(regex, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        raise Refusal(f"A constraint's regex {regex[:200]!r} is invalid: {cause}") from None
    if pattern.programsize > MAX_PATTERN_PROGRAM:
        raise Refusal(
            f"A constraint's regex {regex[:200]!r} is too complex: its program has "
            f"{pattern.programsize} steps, and the limit is {MAX_PATTERN_PROGRAM}"
        )
    fullmatch: Callable[[str], object] = pattern.fullmatch
    return fullmatch
