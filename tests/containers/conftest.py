import contextlib
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from tests.containers.registry import Registry, busybox
from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def new_cluster():
    """As elsewhere, but in a directory that other users can pass through."""

    @contextlib.contextmanager
    def make():
        root = Path(tempfile.mkdtemp(prefix="runrig-test-"))
        root.chmod(stat.S_IRWXU | stat.S_IXGRP | stat.S_IXOTH)
        with contextlib.closing(Cluster(root)) as cluster:
            yield cluster
        shutil.rmtree(root, ignore_errors=True)

    return make


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry


@pytest.fixture(scope="session")
def base():
    return busybox()


@pytest.fixture(scope="session")
def image(registry, base):
    return registry.push("base", base)
