"""PEAK-MEM counts what a task's processes hold, and not the page cache."""

import subprocess
import sys

import pytest

from tests.cli.jobs.user import User, sh
from tests.containers.rig import needs

pytestmark = [needs(), pytest.mark.xdist_group("peak-memory")]
WRITE = "dd if=/dev/zero of=file bs=1M count=150"
HOLD = f"{sys.executable} -Sc 'import time; b = b\"x\" * 60 * 2**20; time.sleep({{}})'".format
MAP = (
    f'{sys.executable} -Sc \'import mmap, os; m = mmap.mmap(os.open("file", os.O_RDWR), 0); '
    "m[::4096]'"
)


@pytest.fixture(scope="module")
def user(new_cluster):
    with new_cluster() as cluster:
        kind = subprocess.check_output(["stat", "-f", "-c", "%T", cluster.root], text=True)
        if kind.strip() == "tmpfs":
            pytest.skip("needs a temporary directory that is on a disk")
        yield User(cluster.start())


@pytest.mark.parametrize(
    ("script", "least", "most"),
    [
        (f"{WRITE}; sleep 0.3", 0, 30),
        (f"{WRITE}; rm file", 0, 30),
        (f"{WRITE}; {MAP}", 0, 40),
        (HOLD(0), 55, 80),
        (f"{HOLD(0)}; {WRITE}", 55, 90),
        (f"{WRITE}; rm file; {HOLD(0)}", 55, 90),
        (f"{WRITE}; {HOLD(1)} & {HOLD(1)} & {HOLD(1)}; wait", 175, 220),
        ("f=$(mktemp -p /dev/shm); head -c 60M /dev/zero > $f; sleep 0.5; rm $f", 55, 80),
    ],
    ids=["cache", "deleted", "mapped", "spike", "first", "last", "together", "shared"],
)
def test_the_peak_is_of_what_was_held(user, script, least, most):
    job = user.submit("--mem=512M", *sh(f'cd "$TMPDIR"; {script}'))
    user.until(job, "succeeded")
    assert least < user.tasks(job)[0]["peak_memory_mb"] < most
