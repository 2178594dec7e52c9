"""Resource arithmetic agrees with counting units one by one."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runrig._internal.resources import NOTHING, Ranges, ResourceError, Resources, from_wire, to_wire
from tests.resources.model import bag, messages, scalar, units

sets_of_ports = st.sets(st.integers(0, 30))


def ranges(members):
    return Ranges.of((member, member) for member in members)


@given(sets_of_ports, sets_of_ports)
def test_ranges_behave_as_sets_of_numbers(a, b):
    assert {n for begin, end in ranges(a).spans for n in range(begin, end + 1)} == a
    assert len(ranges(a).spans) == len([n for n in a if n - 1 not in a])
    assert ranges(a) + ranges(b) == ranges(a | b)
    assert ranges(a) - ranges(b) == ranges(a - b)
    assert (ranges(a) >= ranges(b)) == (a >= b)
    assert ranges(a) >= ranges(a & b)
    assert (ranges(a).count(), bool(ranges(a))) == (len(a), bool(a))


@given(messages(), messages())
def test_addition(a, b):
    total = from_wire(a) + from_wire(b)
    assert units(to_wire(total)) == units(a + b)
    assert total == Resources.sum([from_wire(b), from_wire(a)]) == from_wire(b + a)
    assert hash(total) == hash(from_wire(b + a))


@given(messages(), messages(), st.booleans())
def test_subtraction_takes_all_or_refuses(a, b, include_b):
    a += b * include_b
    is_there = units(a) >= units(b)
    assert from_wire(a).contains(from_wire(b)) == is_there
    if is_there:
        left = from_wire(a) - from_wire(b)
        assert units(to_wire(left)) == units(a) - units(b)
        assert left + from_wire(b) == from_wire(a)
        assert bool(left) == (units(a) != units(b))
    else:
        with pytest.raises(ResourceError, match="is missing from"):
            from_wire(a) - from_wire(b)


@given(messages(), messages())
def test_without_takes_what_is_there(a, b):
    left = from_wire(a).without(from_wire(b))
    assert units(to_wire(left)) == units(a) - units(b)
    assert all(amount for _, amount in left.items())


@given(messages())
def test_totals_by_name(a):
    scalars, members = Counter(), Counter()
    for (name, _, member), count in units(a).items():
        if member is None:
            scalars[name] += count
        else:
            members[name] += 1000
    resources = from_wire(a)
    assert resources.scalars == scalars
    assert resources.quantities == scalars + members
    assert resources.plain == (not any(stack for _, stack, _ in units(a)))


def test_tenths_add_up_exactly():
    left = bag(scalar("cpus", 1.0))
    for _ in range(10):
        left -= bag(scalar("cpus", 0.1))
    assert left == NOTHING
    assert bag(scalar("cpus", 0.1), scalar("cpus", 0.2)) == bag(scalar("cpus", 0.1 + 0.2))


@pytest.mark.parametrize(("written", "kept"), [(0.0004, None), (0.0005, 1), (1.2346, 1235)])
def test_amounts_are_rounded_to_thousandths(written, kept):
    assert bag(scalar("cpus", written)).scalars.get("cpus") == kept
