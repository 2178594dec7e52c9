"""What the certificates of `runrig init` vouch for, who accepts them, and for how long."""

import contextlib
import datetime
import http.server
import io
import json
import shutil
import ssl
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest
from cryptography import x509
from playwright.sync_api import Error, sync_playwright

from runrig._internal.auth import certificate_series
from runrig._internal.auth import login as login
from runrig._internal.base.errors import StartupError
from runrig._internal.cli.cluster import init as command
from runrig._internal.cli.cluster.init import certificates
from runrig._internal.server.tls import TlsConfig
from tests.cli.program import refusal, runrig
from tests.page.browsing import FLAGS
from tests.support.release import release  # noqa: F401 (a fixture)
from tests.support.site import credential_of, init, start_site
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE

DAY, YEAR = 86400, 365 * 86400
MASTERS = {"m1.example.org": "192.0.2.1", "dev": "192.0.2.2", "m3.example.org": "192.0.2.3"}
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def make(monkeypatch):
    """`runrig init`, in this process, where MASTERS resolve."""
    monkeypatch.setattr(command.socket, "gethostbyname", lambda host: MASTERS.get(host, HOST))

    def make(*arguments):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert command.main(list(map(str, arguments))) == 0
        return output.getvalue()

    return make


@pytest.fixture
def etc(make, tmp_path):
    make(tmp_path / "etc", "--master=m1.example.org,dev", "--zk=zk://z/runrig")
    make(tmp_path / "etc", "--add-user=alice")
    return tmp_path / "etc"


@pytest.fixture
def set_clock(monkeypatch):
    """For the choice among a file's certificates. OpenSSL keeps the real time."""
    return lambda now: monkeypatch.setattr(
        certificate_series, "time", types.SimpleNamespace(time=lambda: now)
    )


def server_of(certificate):
    return TlsConfig(tls_cert=certificate).server_context()


def trusting(authority):
    """With the strictness of Python 3.13's default."""
    context = ssl.create_default_context(cadata=authority)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def authority_in(credential):
    return json.loads(credential.read_text())["ca"]


def shake_hands(client, server, name=None):
    """The two ends, once both are content."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(back, there, server_hostname=name), server.wrap_bio(there, back, True)
    for end in ends * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert all(end.version() for end in ends)
    return ends


def without_a_clock(context):
    context.verify_flags |= 0x200000  # X509_V_FLAG_NO_CHECK_TIME
    return context


def signed_for(etc, name):
    """A certificate that the cluster's key should never have signed."""
    authority, key = ((etc / file).read_text() for file in ("ca.pem", "ca.key"))
    (path := etc.parent / "other.pem").write_text(certificates.issue(authority, key, [name]))
    return path


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("role", ["master", "agent"])
def test_a_server_shows_a_short_certificate_that_is_good_for_a_hundred_years(etc, set_clock, role):
    server = server_of(etc / role / "tls.pem")
    client = without_a_clock(trusting((etc / "ca.pem").read_text()))
    name = "dev" if role == "master" else "agent.runrig.invalid"
    start = int(time.time())
    days = [*range(0, 800, 19), *range(800, 99 * 365, 2000), 99 * 365, 12 * 365]  # And backwards.
    for now in (start + day * DAY for day in days):
        set_clock(now)
        der = shake_hands(client, server, name)[0].getpeercert(binary_form=True)
        shown = x509.load_der_x509_certificate(der)
        first, last = shown.not_valid_before_utc.timestamp(), shown.not_valid_after_utc.timestamp()
        margin = DAY / 2 if now == start else 15 * DAY
        assert first + margin < now < last - margin
        assert last - first < 398 * DAY
    verify = ["openssl", "verify", "-x509_strict", "-purpose=sslserver", f"-attime={now}"]
    verify += [f"-CAfile={etc / 'ca.pem'}", f"-verify_hostname={name}"]
    subprocess.run(verify, input=ssl.DER_cert_to_PEM_cert(der), text=True, check=True)


def test_those_who_pinned_a_server_know_it_years_later(etc, set_clock):
    """Its queue, its executors and the other masters, which may have to show a certificate too."""
    config = TlsConfig(
        tls_cert=etc / "master/tls.pem", tls_ca=etc / "ca.pem", tls_require_client_cert=True
    )
    server = without_a_clock(config.server_context())
    client = without_a_clock(login.tls_context(**config.own_clients_tls()))
    set_clock(now := time.time() + 15.5 * YEAR)
    for end in shake_hands(client, server):
        assert ssl.cert_time_to_seconds(end.getpeercert()["notAfter"]) > now
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(client, server_of(etc / "agent/tls.pem"))


def test_a_cluster_that_nobody_renewed_for_eleven_years_runs_jobs(cluster, make, monkeypatch):
    monkeypatch.setattr(certificates, "_CLOCK_SKEW", datetime.timedelta(days=11 * 365 + 100))
    start_site(cluster, make)
    environment = {
        "RUNRIG_MASTER": f"localhost:{cluster.master.port}",
        "RUNRIG_CREDENTIAL": str(credential_of(cluster, "olga")),
        "USER": "olga",
    }
    assert runrig("run", "--", "echo", "still", env=environment).stdout == "still\n"
    framework = [sys.executable, EXAMPLES / "executor_framework.py", "1001"]
    subprocess.run(framework, env=environment, timeout=DEADLINE, check=True)
    assert not any("tls.pem" in server.log.read_text() for server in cluster.servers)


@pytest.mark.parametrize(
    "name", ["example.org", "bank.example", "web.dev", "192.0.2.9", "127.0.0.2", "2001:db8::1"]
)
def test_the_authority_vouches_for_no_other_name(etc, name):
    with pytest.raises(ssl.SSLCertVerificationError, match="subtree violation"):
        shake_hands(trusting((etc / "ca.pem").read_text()), server_of(signed_for(etc, name)), name)


def test_the_constraints_are_critical_and_allow_each_of_the_masters_names(etc):
    authority = (etc / "ca.pem").read_text()
    extensions = x509.load_pem_x509_certificate(authority.encode()).extensions
    assert extensions.get_extension_for_class(x509.NameConstraints).critical
    for name in ("m1.example.org", "dev", "192.0.2.1", "192.0.2.2", "localhost", HOST):
        shake_hands(trusting(authority), server_of(etc / "master/tls.pem"), name)


def test_a_master_whose_name_is_on_loopback_is_certified_for_its_real_address(
    make, monkeypatch, tmp_path
):
    """As under Debian's /etc/hosts. ZooKeeper gives clients the address, and not the name."""
    monkeypatch.setattr(command, "of_first_interface", lambda: "192.0.2.7")
    assert "--advertise_ip=192.0.2.7" in make(tmp_path, "--master=head")
    client = trusting((tmp_path / "ca.pem").read_text())
    shake_hands(client, server_of(tmp_path / "master/tls.pem"), "192.0.2.7")


def test_credentials_accept_a_master_that_is_added_later(etc, make):
    def credentials():
        return {p: p.read_text() for p in (*etc.glob("users/*"), *etc.glob("*/credential*"))}

    before = credentials()
    assert "in browsers" not in make(etc, "--renew")
    shake_hands(trusting((etc / "ca.pem").read_text()), server_of(etc / "master/tls.pem"), "dev")
    assert "in browsers" in make(etc, "--renew", "--master=m1.example.org,m3.example.org")
    assert credentials() == before
    (etc / "ca.key").rename(etc.parent / "offline")
    make(etc, "--add-user=bob")
    holders = ("users/alice.credential", "users/bob.credential", "agent/credential")
    for authority in ((etc / "ca.pem").read_text(), *(authority_in(etc / f) for f in holders)):
        shake_hands(trusting(authority), server_of(etc / "master/tls.pem"), "m3.example.org")
    (etc.parent / "offline").rename(etc / "ca.key")
    with pytest.raises(ssl.SSLCertVerificationError, match="subtree violation"):
        shake_hands(
            trusting((etc / "ca.pem").read_text()), server_of(signed_for(etc, "dev")), "dev"
        )


def test_no_credential_gets_the_constrained_authority(etc):
    (etc / "credentials-ca.pem").unlink()
    assert "--renew makes it again" in refusal("init", str(etc), "--add-user=bob")


def test_a_directory_of_the_first_release_is_renewed_under_its_key(tmp_path, release):  # noqa: F811
    etc = tmp_path / "etc"
    init(etc, "--master=127.0.0.2", "--zk=zk://z/runrig", env=release)
    init(etc, "--add-user=alice")
    old_server, key = server_of(etc / "master/tls.pem"), (etc / "ca.key").read_text()
    old = [authority_in(etc / name) for name in ("users/alice.credential", "agent/credential")]
    secrets = (etc / "master/credentials").read_text()
    [warning] = TlsConfig(tls_cert=etc / "master/tls.pem").certificate_warnings(for_browsers=True)
    assert "Safari refuses" in warning

    output = init(etc, "--renew", "--master=127.0.0.2,127.0.0.3")
    assert all(word in output for word in ("in browsers", "metrics.secret", "has a password"))
    authority, server = (etc / "ca.pem").read_text(), server_of(etc / "master/tls.pem")
    for each in (authority, *old):
        shake_hands(trusting(each), server, "127.0.0.3")
    shake_hands(trusting(authority), old_server, "127.0.0.2")  # Not restarted yet.
    with pytest.raises(ssl.SSLCertVerificationError, match="subtree violation"):
        shake_hands(trusting(authority), server_of(signed_for(etc, "a.example")), "a.example")
    assert (etc / "ca.key").read_text() == key
    assert (etc / "master/credentials").read_text().startswith(secrets)
    agent = login.read_credential(str(etc / "agent/credential"))
    assert agent.secret in secrets
    assert agent.metrics_secret == (etc / "metrics.secret").read_text().strip()
    assert [path.name for path in etc.rglob("*") if path.stat().st_mode & 0o77] == ["ca.pem"]


def test_a_last_certificate_that_is_about_to_end_is_warned_of(make, monkeypatch, tmp_path):
    monkeypatch.setattr(certificates, "_YEARS", 2)
    monkeypatch.setattr(certificates, "_CLOCK_SKEW", datetime.timedelta(days=2 * 365 - 9))
    make(tmp_path, "--master=localhost")
    config = TlsConfig(tls_cert=tmp_path / "agent/tls.pem")
    [warning] = config.certificate_warnings(for_browsers=False)
    assert warning.startswith(f"Clients refuse {config.tls_cert} after 2")


def test_a_damaged_successor_is_refused_at_the_start(etc):
    file = etc / "master/tls.pem"
    file.write_text("-----\nx".join(file.read_text().rsplit("-----\nM", 1)))
    with pytest.raises(StartupError, match="is damaged"):
        server_of(file)


@contextlib.contextmanager
def serving(certificate):
    """Every request gets an error page, which is enough to show that TLS was accepted."""
    with http.server.ThreadingHTTPServer((HOST, 0), http.server.BaseHTTPRequestHandler) as server:
        server.socket = server_of(certificate).wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("certutil")),
    reason="needs chromium and libnss3-tools",
)
def test_chromium_accepts_the_masters_and_no_other_name(etc, tmp_path):
    (store := tmp_path / ".pki/nssdb").mkdir(parents=True)
    for step in (
        ["-N", "--empty-password"],
        ["-A", "-n", "ours", "-t", "C,,", "-i", etc / "ca.pem"],
    ):
        subprocess.run(["certutil", "-d", f"sql:{store}", *step], check=True)
    rules = "--host-resolver-rules="
    names = ("m1.example.org", "dev", "bank.example")
    mapping = "".join(f"MAP {name} {HOST}, " for name in names)
    flags = [flag.replace(rules, rules + mapping) for flag in FLAGS]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, env={"HOME": str(tmp_path)}
        ).new_page()
        with serving(etc / "master/tls.pem") as port:
            for name in (*names[:2], HOST):
                assert page.goto(f"https://{name}:{port}").status == 501
        with serving(signed_for(etc, names[2])) as port, pytest.raises(Error, match="ERR_CERT"):
            page.goto(f"https://{names[2]}:{port}")
