"""When a server stops to collect its old objects."""

import asyncio
import gc
import weakref

from runrig._internal.server import gc_policy
from runrig._internal.server.gc_policy import Baseline

HOUR, SMALL, LARGE = 3601, 100_000, 8_000_000


def test_a_small_heap_is_collected_whenever_it_has_grown_from_its_least():
    baseline = Baseline(2 * SMALL, 0, 0)
    assert not baseline.is_outgrown(SMALL, 0, 20)
    assert baseline.is_outgrown(2 * SMALL, 50, 40)


def test_a_cluster_that_fills_empties_and_fills_again_is_never_stalled():
    baseline = Baseline(SMALL, 0, 0)
    for hours, (blocks, load) in enumerate([(LARGE, 500), (LARGE // 4, 100), (LARGE, 500)], 1):
        assert not baseline.is_outgrown(blocks, load, hours * HOUR)


def test_a_leak_in_a_large_heap_is_collected_within_the_hour_though_the_load_varies():
    baseline = Baseline(LARGE, 500, 0)
    assert not baseline.is_outgrown(LARGE, 100, 20)
    assert not baseline.is_outgrown(2 * LARGE, 500, 40)
    assert baseline.is_outgrown(2 * LARGE, 500, HOUR)


def test_old_garbage_is_freed_only_once_the_load_does_not_explain_the_heap(monkeypatch):
    class Cycle:
        pass

    async def look():
        gc_policy._check(Baseline(1, 0, -HOUR))

    monkeypatch.setattr(gc_policy, "_QUICK_BLOCKS", 0)
    cycle = Cycle()
    cycle.itself, found = cycle, weakref.ref(cycle)
    gc.collect()
    gc.disable()
    try:
        del cycle
        with gc_policy.allowing_for(lambda: 1):
            asyncio.run(look())
        assert found()
        asyncio.run(look())
        assert not found()
    finally:
        gc.enable()
