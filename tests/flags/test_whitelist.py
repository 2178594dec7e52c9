"""Mistakes in the file of `--whitelist` that would leave agents idle without a word."""

import asyncio

import pytest

from runrig._internal.base.errors import StartupError
from runrig._internal.master import whitelist


def first_reading(path, content):
    async def read():
        readings = []
        whitelist.watch(path, readings.append).cancel()
        return readings[0]

    path.write_bytes(content)
    return asyncio.run(read())


@pytest.mark.parametrize(
    ("content", "hosts"), [(b"", set()), (b"# a\r\n", set()), (b"a, B # c\n", {"a", "b"})]
)
def test_a_list_without_hosts_is_warned_of(content, hosts, tmp_path, caplog):
    assert first_reading(tmp_path / "hosts", content) == hosts
    assert ("no agent is offered" in caplog.text) == (not hosts)


@pytest.mark.parametrize(
    "text", ["a\n\ufeffb\n", "a\nb\u200b\n", 'a\n"b"\n'], ids=["joined", "pasted", "quoted"]
)
def test_a_name_that_can_match_no_host_is_refused(text, tmp_path):
    with pytest.raises(StartupError, match=r"has '.*b.*'; write host names without"):
        first_reading(tmp_path / "hosts", text.encode())
