"""Credential files in each form, and how a client finds its own."""

import json
import os

import pytest

from runrig._internal.auth import login as login
from runrig._internal.auth.credentials import CredentialsFile, published
from runrig._internal.base.errors import StartupError

ALICE = {"principal": "alice", "secret": "wonder:land"}


@pytest.mark.parametrize(
    "content",
    [
        b"alice wonder:land",
        b"\xef\xbb\xbf# the team\r\n\r\n alice\twonder:land \r\n",
        json.dumps(ALICE).encode(),
        b"\xef\xbb\xbf" + json.dumps({"credentials": [ALICE]}, indent=2).encode() + b"\r\n",
    ],
)
def test_every_form_gives_the_same_to_a_server_and_to_a_client(content, tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(content)
    monkeypatch.setenv("RUNRIG_CREDENTIAL", str(path))
    assert [c.token for c in CredentialsFile(path).credentials] == ["YWxpY2U6d29uZGVyOmxhbmQ="]
    assert login.find("127.0.0.1", 1).headers == {"Authorization": "Basic YWxpY2U6d29uZGVyOmxhbmQ="}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no credential"),
        (b"a b\nalice hunter2 more", "line 2 does not have two words"),
        (b"alice:hunter2", "line 1 does not have two words"),
        (b'{"principal": "alice", "secret": hunter2}', "line 1 is not JSON"),
        (b'{"credentials": [{"principal": "alice", "password": "hunter2"}]}', "entry 1 needs"),
        (
            b'{"principal": "a", "secret": "hunter2", "principal": "b", "secret": "c"}',
            '"principal" is given twice',
        ),
        (b'{"principal": "a:b", "secret": "hunter2"}', "without a colon"),
        (b'{"principal": "alice", "secret": ""}', "a secret must be"),
        (b'{"principal": "alice ", "secret": "hunter2"}', "with a space"),
        (b"runrig-queue hunter2", "the job queue's"),
        ("alice hunter2".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_and_the_secret_is_not(content, cause, tmp_path):
    (path := tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as refusal:
        CredentialsFile(path)
    assert "hunter2" not in str(refusal.value)


def test_a_changed_file_is_read_again_unless_it_is_now_wrong(tmp_path):
    (path := tmp_path / "file").write_text("a 1")
    file = CredentialsFile(path)
    assert not file.refresh()
    path.write_text("a 1\nb 2")
    assert file.refresh()
    path.write_text("half")
    assert not file.refresh()
    assert [credential.principal for credential in file.credentials] == ["a", "b"]


def test_a_local_token_is_found_only_for_its_address_and_while_its_server_lives(cluster):
    port, token = cluster.free_port(), login.Credential("me", "secret")
    path = login.token_path("127.0.0.1", port)
    with published(token, "127.0.0.1", port):
        assert [login.find(host, port).principal for host in ("127.0.0.1", "localhost")] == [
            "me"
        ] * 2
        assert login.find("127.0.0.2", port).principal is None
        assert [os.stat(p).st_mode & 0o77 for p in (path, os.path.dirname(path))] == [0, 0]
        with pytest.raises(StartupError, match="in use"), published(token, "127.0.0.1", port):
            pass
    with open(path, "x") as left_by_a_crash:
        left_by_a_crash.write(token.as_json())
    cluster.cleanup.callback(os.unlink, path)
    assert login.find("127.0.0.1", port).principal is None
