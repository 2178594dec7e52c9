import pytest

from tests.client.reading import address
from tests.support.proxy import Proxy


@pytest.fixture
def master(cluster):
    """The address of a master that has one default agent."""
    return address(cluster.start().master)


@pytest.fixture
def proxy(cluster, master):
    with Proxy(cluster.master.port) as proxy:
        yield proxy
