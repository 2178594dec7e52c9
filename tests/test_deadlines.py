"""Deadlines, against a dict that is sorted whenever it is asked."""

import math
import random
import tracemalloc

import pytest

from runrig._internal.base.deadlines import Deadlines


@pytest.mark.parametrize("seed", range(5))
def test_keys_fall_due_by_time_and_then_in_the_order_set(seed):
    source, deadlines, model, now = random.Random(seed), Deadlines(), {}, 0
    for _ in range(3000):
        key, choice = source.randrange(20), source.random()
        if choice < 0.98:
            model.pop(key, None)
            if choice < 0.2:
                deadlines.cancel(key)
            else:
                model[key] = now + source.randrange(10)
                deadlines.set(key, model[key])
        else:
            now += source.randrange(5)
            due = sorted((key for key in model if model[key] <= now), key=model.get)
            assert list(deadlines.pop_due(now)) == due
            model = {key: when for key, when in model.items() if when > now}
            assert deadlines.earliest() == min(model.values(), default=math.inf)
        assert (len(deadlines), key in deadlines) == (len(model), key in model)


def test_a_key_that_is_cancelled_or_set_while_others_fall_due_is_heeded():
    deadlines, seen = Deadlines(), []
    deadlines.set("first", 1)
    deadlines.set("cancelled", 2)
    for key in deadlines.pop_due(5):
        seen.append(key)
        if key == "first":
            deadlines.cancel("cancelled")
            deadlines.set("added", 3)
    assert seen == ["first", "added"]


def test_everything_is_due_at_the_end_of_time():
    deadlines = Deadlines()
    deadlines.set("key", 1)
    assert list(deadlines.pop_due(math.inf)) == ["key"]


def test_replaced_deadlines_do_not_pile_up():
    deadlines = Deadlines()
    tracemalloc.start()
    for when in range(20_000):
        deadlines.set("key", when)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 200_000
