"""Clearing up after an agent that a test has killed."""

import json
from pathlib import Path

from runrig._internal.agent.isolators.cgroups.root import cgroup_at


def roots_of(work_dir):
    """The cgroups that hold an agent's containers."""
    record = Path(work_dir, "meta/cgroups.json")
    return list(map(cgroup_at, json.loads(record.read_text()))) if record.exists() else []


def remove_cgroups(work_dir):
    """Say whether they are gone."""
    for root in roots_of(work_dir):
        root.kill()
    return all([root.remove() for root in roots_of(work_dir)])  # noqa: C419 (try each)
