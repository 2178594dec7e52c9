"""The part of the package `mesos.v1.scheduler` that `mesos.v1` also needs, for a `Request`."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire._schema import Enum, OneOf, WireMessage

PseudoattributeType = Annotated[
    Literal["UNKNOWN", "HOSTNAME", "REGION", "ZONE"],
    Enum("AttributeConstraint.Selector.PseudoattributeType"),
]


class AttributeConstraint(WireMessage, frozen=True):
    class Selector(WireMessage, frozen=True):
        pseudoattribute_type: Annotated[PseudoattributeType | None, 1, OneOf("selector")] = None
        attribute_name: Annotated[str | None, 2, OneOf("selector")] = None

    class Predicate(WireMessage, frozen=True):
        class Exists(WireMessage, frozen=True):
            pass

        class NotExists(WireMessage, frozen=True):
            pass

        class TextEquals(WireMessage, frozen=True):
            value: Annotated[str, 1]

        class TextNotEquals(WireMessage, frozen=True):
            value: Annotated[str, 1]

        class TextMatches(WireMessage, frozen=True):
            regex: Annotated[str, 1]

        class TextNotMatches(WireMessage, frozen=True):
            regex: Annotated[str, 1]

        class Values(WireMessage, frozen=True):
            values: Annotated[tuple[str, ...], 1] = ()

        exists: Annotated[AttributeConstraint.Predicate.Exists | None, 1, OneOf("predicate")] = None
        not_exists: Annotated[
            AttributeConstraint.Predicate.NotExists | None, 2, OneOf("predicate")
        ] = None
        text_equals: Annotated[
            AttributeConstraint.Predicate.TextEquals | None, 3, OneOf("predicate")
        ] = None
        text_not_equals: Annotated[
            AttributeConstraint.Predicate.TextNotEquals | None, 4, OneOf("predicate")
        ] = None
        text_matches: Annotated[
            AttributeConstraint.Predicate.TextMatches | None, 5, OneOf("predicate")
        ] = None
        text_not_matches: Annotated[
            AttributeConstraint.Predicate.TextNotMatches | None, 6, OneOf("predicate")
        ] = None
        has_value: Annotated[
            AttributeConstraint.Predicate.TextEquals | None, 1000, OneOf("predicate")
        ] = None
        has_any: Annotated[
            AttributeConstraint.Predicate.Values | None, 1001, OneOf("predicate")
        ] = None
        has_none: Annotated[
            AttributeConstraint.Predicate.Values | None, 1002, OneOf("predicate")
        ] = None

    selector: Annotated[AttributeConstraint.Selector, 1]
    predicate: Annotated[AttributeConstraint.Predicate, 2]
