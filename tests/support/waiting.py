"""Waiting for what must happen, and for what must not."""

import time

DEADLINE = 40.0  # seconds allowed for something that must happen
QUIET = 1.0  # seconds to watch for something that must not (20 allocation rounds)
FOREVER = 3600  # a refusal or timeout, in seconds, that outlasts any test


def eventually(probe, timeout=DEADLINE):
    """Poll until `probe()` is truthy and return that value."""
    end = time.monotonic() + timeout
    while not (value := probe()):
        assert time.monotonic() < end, f"condition still false after {timeout}s"
        time.sleep(0.05)
    return value


def settles(probe, expected, timeout=DEADLINE):
    """Poll until `probe()` equals `expected`."""
    end = time.monotonic() + timeout
    while (value := probe()) != expected:
        assert time.monotonic() < end, f"still {value!r}, expected {expected!r}"
        time.sleep(0.05)
