"""Whom the guard lets in: credentials, sessions, hosts, origins and the firewall."""

import json

import pytest

from runrig._internal.auth import tokens
from runrig._internal.auth.credentials import CredentialsFile
from runrig._internal.auth.login import Credential
from runrig._internal.net.http_server.guard import Access, CallingTask, Guard
from runrig._internal.net.http_server.messages import HttpResponse
from runrig._internal.net.http_server.routes import Router
from runrig._internal.net.http_server.server import MAX_UNAUTHENTICATED_BODY_BYTES
from tests.support.secure import ALICE, BOB
from tests.support.transport import basic
from tests.support.waiting import settles


def who(request):
    return HttpResponse(200, json.dumps(request.caller.principal).encode())


def guarded(site, **settings):
    guard = site.server.guard = Guard(**settings)
    router = site.server.handler = Router("master", guard)
    for path in ("/who", "/state", "/state/more"):
        router.add(path, who, access=Access.WRITE)
    router.add("/page", who, access=Access.PUBLIC)


@pytest.fixture
def users(site, tmp_path):
    (path := tmp_path / "credentials").write_text(" ".join(ALICE))
    guarded(
        site,
        demanded=[Access.WRITE],
        credentials=CredentialsFile(path),
        open_to_unauthenticated=False,
    )
    return path


def test_the_scheme_may_have_any_case_and_spacing(users, client):
    header = basic(ALICE).replace("Basic ", "bAsIc   ")
    assert client.request("GET", "/who", authorization=header).json() == "alice"


@pytest.mark.parametrize(("owner", "status"), [("alice", 200), ("bob", 403), (None, 401)])
def test_a_task_whose_owner_has_no_credential_is_told_from_an_unknown_one(
    users, site, client, owner, status
):
    task = CallingTask("1.0.1", owner, is_confirmed=True) if owner else None
    site.server.guard.find_task = lambda token: task
    assert client.request("GET", "/who", authorization="Bearer 1.0.1~x").status == status


@pytest.mark.parametrize("header", ["", "Basic", "Basic ====", "Bearer a.b.c", "Digest x", "é"])
def test_a_malformed_authorization_is_refused(users, client, header):
    assert client.request("GET", "/who", authorization=header).status == 401


def test_a_page_is_not_answered_with_the_browsers_own_prompt(users, client):
    assert client.request("GET", "/who").headers["WWW-Authenticate"].startswith("Basic")
    answer = client.request("GET", "/who", x_requested_with="x")
    assert answer.headers["WWW-Authenticate"].startswith("Bearer")


def test_users_come_and_go_without_a_restart(users, client):
    users.write_text(" ".join(BOB))
    assert client.request("GET", "/who", authorization=basic(BOB)).json() == "bob"
    settles(lambda: client.request("GET", "/who", authorization=basic(ALICE)).status, 401)


def test_a_session_ends_with_its_time_or_its_secret(users, client, monkeypatch):
    def status(credential):
        header = f"Bearer {tokens.session(Credential(*credential))}"
        return client.request("GET", "/who", authorization=header).status

    assert (status(ALICE), status(("alice", "her old secret"))) == (200, 401)
    monkeypatch.setattr(tokens, "SESSION_SECONDS", -1)
    assert status(ALICE) == 401


def test_a_large_body_is_refused_unread_without_credentials(users, site):
    size, stranger = MAX_UNAUTHENTICATED_BODY_BYTES + 1, site.connect()
    assert stranger.request("POST", "/who", content_length=size).status == 401
    chunked = site.connect()
    chunked.send(chunked.encode("POST", "/who", transfer_encoding="chunked"))
    chunked.send(b"%x\r\n%b" % (size, bytes(size)))
    assert chunked.answer().status == 401
    assert (
        site.connect().request("POST", "/who", bytes(size), authorization=basic(ALICE)).status
        == 200
    )


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("127.0.0.1:9", 200),
        ("[::1]:9", 200),
        ("LocalHost.:9", 200),
        ("head.example", 200),
        ("evil.example", 403),
        ("127.0.0.1.evil.example", 403),
        ("localhost.evil.example:80", 403),
    ],
)
def test_without_credentials_the_host_must_be_a_name_of_ours(site, client, host, status):
    guarded(site, hosts=frozenset({"localhost", "head.example"}))
    assert client.request("GET", "/who", host=host).status == status


def test_with_credentials_any_host_will_do(users, client):
    for path in ("/who", "/page"):
        assert client.request("GET", path, host="alias", authorization=basic(ALICE)).status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://127.0.0.1:5050"}, 200),
        ({"origin": "https://proxy", "x_forwarded_host": "proxy:443"}, 200),
        ({"origin": "https://proxy", "sec_fetch_site": "same-origin"}, 200),
        ({"sec_fetch_site": "none"}, 200),
        ({"origin": "http://127.0.0.1:8888"}, 403),
        ({"origin": "http://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": ""}, 403),
        ({"sec_fetch_site": "cross-site"}, 403),
        ({"sec_fetch_site": "same-site"}, 403),
    ],
)
def test_a_foreign_origin_is_refused_even_with_credentials(users, client, headers, status):
    ours = {"host": "127.0.0.1:5050", "authorization": basic(ALICE)}
    assert client.request("POST", "/who", **ours, **headers).status == status


def test_another_site_may_link_to_the_page(users, client):
    assert client.request("GET", "/page", sec_fetch_site="cross-site").status == 200


@pytest.mark.parametrize("rule", ["/state", "/master/state", "state/"])
def test_a_disabled_endpoint_is_refused_however_it_is_spelled(site, client, rule):
    guarded(site, disabled_paths=frozenset({rule}))
    for target in ("/state", "/master/state", "//state/?a", "/%73tate", "/state/x"):
        assert client.request("GET", target).status == 403
    assert client.request("GET", "/state/more").status == 200
