"""A naive model of resources: a Counter of single units, and strategies that make both."""

from collections import Counter

from hypothesis import strategies as st

from runrig._internal.resources import from_wire
from runrig.wire import mesos

Reservation = mesos.Resource.ReservationInfo
PURPOSE = mesos.Labels((mesos.Label("purpose", "db"),))

STATIC_STACKS = [(), (Reservation("STATIC", "dev"),)]
SINGLE_STACKS = [
    *STATIC_STACKS,
    (Reservation("DYNAMIC", "dev"),),
    (Reservation("DYNAMIC", "dev", "alice", PURPOSE),),
]
ALL_STACKS = [*SINGLE_STACKS, (Reservation("STATIC", "dev"), Reservation("DYNAMIC", "dev/a"))]


def scalar(name, value, *stack, **fields):
    amount = mesos.Value.Scalar(value)
    return mesos.Resource(name, "SCALAR", scalar=amount, reservations=stack, **fields)


def ports(spans, *stack):
    ranges = mesos.Value.Ranges(tuple(mesos.Value.Range(*span) for span in spans))
    return mesos.Resource("ports", "RANGES", ranges=ranges, reservations=stack)


def zones(items, *stack):
    return mesos.Resource("zones", "SET", set=mesos.Value.Set(tuple(items)), reservations=stack)


def bag(*messages):
    return from_wire(messages)


def messages(stacks=ALL_STACKS):
    """Tuples of Resource messages, from so few values that they often overlap."""
    stack = st.sampled_from(stacks)
    thousandths = st.integers(0, 5) | st.integers(0, 10**13)
    one = st.one_of(
        st.builds(
            lambda name, n, s: scalar(name, n / 1000, *s),
            st.sampled_from(["cpus", "mem"]),
            thousandths,
            stack,
        ),
        st.builds(
            lambda begin, length, s: ports([(begin, begin + length)], *s),
            st.integers(0, 20),
            st.integers(0, 6),
            stack,
        ),
        st.builds(lambda items, s: zones(items, *s), st.sets(st.sampled_from("abcd")), stack),
    )
    return st.lists(one, max_size=8).map(tuple)


def units(resources):
    """`{(name, reservations, member): count}`. A scalar has no member, and counts thousandths."""
    counted = Counter()
    for r in resources:
        members = list(r.set.item) if r.set else []
        for span in r.ranges.range if r.ranges else ():
            members += range(span.begin, span.end + 1)
        for member in members:
            counted[r.name, r.reservations, member] = 1
        if r.scalar:
            counted[r.name, r.reservations, None] += round(r.scalar.value * 1000)
    return +counted
