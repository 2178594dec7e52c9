"""The benchmarks still run, and their own checks pass. Their figures are not judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("workload", ["churn", "state", "register", "spawn"])
def test_a_small_run_has_no_fault(workload):
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks", workload, "--scale=0.02"],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
    )
    result = json.loads(run.stdout)
    assert (result["faults"], run.returncode) == ([], 0)
    assert result["totals"]["offers"]
