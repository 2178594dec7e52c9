"""The ways of naming the masters."""

import subprocess
import sys

import pytest

from runrig._internal.net.address import Address, ZooKeeperUrl, parse_masters
from runrig.client import Operator, Unreachable
from tests.support.transport import HOST
from tests.support.zookeeper import shares_zookeeper

A, B = Address("a", 5050), Address("b.example", 7)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[(text, (A,)) for text in ("a", "A:5050", "master@a:5050", "HTTP://a/", " a, a,")],
        *[(text, (A, B)) for text in ("a,b.example:7", "a\r\n\r\nb.example:7\r\n")],
        ("[::1]:7", (Address("::1", 7),)),
        ("zk://a,b.example:7/x//y/", ZooKeeperUrl((Address("a", 2181), B), "/x/y")),
        ("ZK://me:p@:/w@b.example:7\n", ZooKeeperUrl((B,), "", "me:p@:/w")),
    ],
)
def test_good_ones(text, expected):
    assert parse_masters(text) == expected


@pytest.mark.parametrize("text", ["", ",", "a:0", "a:70000", "a b:1", "a;b", "a,zk://b/x", "a:1:2"])
def test_a_bad_address_says_what_to_write(text):
    with pytest.raises(ValueError, match="write HOST:PORT"):
        parse_masters(text)


@pytest.mark.parametrize(
    "text", ["zk://", "zk://hunter2@a/x", "zk://me:hunter2@a:port/x", "zk://me:hunter2@a/../x"]
)
def test_a_bad_zookeeper_says_what_to_write_and_shows_no_password(text):
    with pytest.raises(ValueError, match="write zk://") as refusal:
        parse_masters(text)
    assert "hunter2" not in str(refusal.value)


def test_a_list_of_which_none_answers_names_each(cluster):
    masters = [f"{HOST}:{cluster.free_port()}" for _ in range(2)]
    with Operator(",".join(masters)) as operator, pytest.raises(Unreachable) as caught:
        operator.agents()
    assert all(f"{master}: Connection refused" in str(caught.value) for master in masters)


@shares_zookeeper
def test_a_zookeeper_without_masters_says_so(zookeeper):
    url = zookeeper.new_url()
    with Operator(url) as operator, pytest.raises(Unreachable, match=f"no master .* at {url}"):
        operator.agents()


def test_one_master_needs_no_heavy_import():
    script = (
        "import sys; from runrig._internal.net.discovery.masters import Masters;"
        "Masters('a').leader();"
        "print({'kazoo', 'http', 'msgspec', 'ssl'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
