"""Runs the cgroup tests on an emulated CPU, where all takes some twenty times as long."""

import sys
import time
from types import SimpleNamespace

import pytest

from tests.support import waiting

OPTIONS = "-q -o addopts= -W ignore --tb=short --color=no --assert=plain -p no:cacheprovider"

if __name__ == "__main__":
    waiting.DEADLINE = 400.0
    waiting.eventually.__defaults__ = (waiting.DEADLINE,)
    # Eager polling would take the one CPU from the servers.
    waiting.time = SimpleNamespace(
        monotonic=time.monotonic, sleep=lambda span: time.sleep(10 * span)
    )
    sys.exit(pytest.main([*OPTIONS.split(), "--confcutdir=tests/containers", *sys.argv[1:]]))
