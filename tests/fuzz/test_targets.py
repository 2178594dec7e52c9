"""The fuzzer's seeds, whole and cut short. An input that it finds belongs among them."""

import pytest

from tests.fuzz.targets import SEEDS


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_a_parser_answers_or_refuses_but_does_not_fail(target):
    failures = []
    for seed in SEEDS[target]:
        for end in range(len(seed) + 1):
            try:
                target(seed[:end])
            except Exception as error:
                failures.append((seed[:end], error))
    assert failures == []
