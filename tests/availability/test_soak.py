"""The soak still runs, and would notice a task that ran twice or ended wrongly."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak.tasks import Record, is_right
from runrig.wire import mesos
from tests.support.zookeeper import running_zookeeper


def test_one_strike_leaves_no_fault(tmp_path):
    with running_zookeeper(tmp_path):  # Skips if there is none.
        run = subprocess.run(
            [sys.executable, "-m", "benchmarks.soak", "--minutes=0.01", "--seed=1"],
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
        )
    result = json.loads(run.stdout)
    assert (result["faults"], run.returncode) == ([], 0)


@pytest.mark.parametrize(
    ("code", "state", "message", "starts"),
    [
        (0, "TASK_FINISHED", "", 2),
        (0, "TASK_FINISHED", "", 0),
        (7, "TASK_FINISHED", "", 1),
        (7, "TASK_FAILED", "exited with status 1", 1),
        (0, "TASK_FAILED", "its supervisor was killed", 1),
        (0, "TASK_DROPPED", "", 1),
        (0, "TASK_GONE", "", 1),
    ],
)
def test_a_wrong_end_is_noticed(code, state, message, starts):
    end = mesos.TaskStatus(mesos.TaskID("task"), state, message=message)
    assert not is_right(Record(None, code, 0, 0, end), starts, lost_its_supervisor=False)
