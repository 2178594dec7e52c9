import contextlib
import os
import subprocess

import pytest

from tests.support.web import serving


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def mount(as_root):
    """Runs mount(8) with the mount point last, and unmounts after the test."""
    with contextlib.ExitStack() as mounts:

        def run(*arguments):
            subprocess.run(["mount", *arguments], check=True)
            mounts.callback(subprocess.run, ["umount", "--lazy", arguments[-1]], check=True)

        yield run


@pytest.fixture
def web(tmp_path):
    with serving(tmp_path) as server:
        yield server
