"""Mistakes that any of the operator's commands may meet."""

import pytest

from tests.cli.operating import Shell
from tests.support.transport import HOST

NOT_UTF8 = "caf\udce9"


@pytest.fixture
def shell(cluster):
    return Shell(cluster.start())


def test_an_empty_master_does_not_mean_the_usual_one(shell):
    assert "'' is not an address" in shell.fails("role", "set", "eng", "--weight=2", "--master=")
    assert shell.json("role", "list") == {"roles": []}


def test_an_agents_port_is_told_from_the_masters(shell, cluster):
    agent = f"--master={HOST}:{cluster.agent.port}"
    assert "is it meant for the master?" in shell.fails("role", "list", agent)


def test_names_that_are_not_utf8(shell):
    for words in [
        ("role", "set", NOT_UTF8, "--weight=2"),
        ("role", "set", "eng", f"--limit={NOT_UTF8}=1"),
        ("volume", "create", NOT_UTF8, "1M"),
        ("volume", "create", "db", "1M", f"--role={NOT_UTF8}"),
    ]:
        assert "write one line of UTF-8 text" in shell.fails(*words)


def test_a_name_that_the_locale_cannot_spell(shell):
    shell.ok("role", "set", "café", "--weight=2")
    assert "caf\\xe9" in shell.ok("role", "list", PYTHONIOENCODING="ascii")
