"""Flag values that speak of resources, attributes and roles."""

from runrig._internal.flags.parsers import TEXT, Parser, number, split_list
from runrig._internal.resources import quantities
from runrig._internal.resources.names import role_problem
from runrig._internal.resources.text import (
    attributes_text,
    parse_attributes,
    parse_quantities,
    parse_resources,
)

_WEIGHT = number(1e-9, 1e9)


def _role(text: str) -> str:
    if problem := role_problem(TEXT.parse(text)):
        raise ValueError(problem)
    return text


def _weights(text: str) -> dict[str, float]:
    weights = {}
    for item in split_list(text):
        role, equals, weight = (part.strip() for part in item.rpartition("="))
        if not equals or role in weights:
            raise ValueError("write each role once, with its weight, as in dev=1,prod=2.5")
        weights[_role(role)] = _WEIGHT.parse(weight)
    return weights


RESOURCES = Parser("NAME:AMOUNT;...", parse_resources, lambda declared: declared.text)
ATTRIBUTES = Parser("NAME:VALUE;...", parse_attributes, attributes_text)
QUANTITY_OPTIONS = Parser(
    "NAME:AMOUNT;...|...",
    lambda text: tuple(parse_quantities(option) for option in text.split("|") if option.strip()),
    lambda options: "|".join(map(quantities.to_text, options)),
)
ROLE = Parser("ROLE", _role)
ROLES = Parser(
    "ROLE,...",
    lambda text: frozenset(map(_role, split_list(text))),
    lambda roles: ",".join(sorted(roles)),
)
WEIGHTS = Parser(
    "ROLE=WEIGHT,...",
    _weights,
    lambda weights: ",".join(f"{role}={_WEIGHT.show(n)}" for role, n in weights.items()),
)
