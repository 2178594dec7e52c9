"""TLS as Mesos's LIBPROCESS_SSL_* variables ask for it, and agents that must prove themselves."""

import socket
import ssl

import pytest

from runrig._internal.base.errors import StartupError
from runrig._internal.cli.cluster.init import certificates
from runrig._internal.flags import libprocess
from tests.cli.program import runrig
from tests.support.secure import ALICE, BOB, NONE, credentials, only, secret_file
from tests.support.server import Server
from tests.support.transport import HOST, send
from tests.support.waiting import eventually


@pytest.fixture
def pem(cluster):
    authority, key = certificates.new_authority()
    (cluster.root / "ca.pem").write_text(authority)
    (cluster.root / "other-ca.pem").write_text(certificates.new_authority()[0])
    (cluster.root / "tls.pem").write_text(certificates.issue(authority, key, [HOST]))
    return lambda name: str(cluster.root / f"{name}.pem")


def variables(pem, **more):
    given = {"ENABLED": "true", "CERT_FILE": pem("tls"), "KEY_FILE": pem("tls")} | more
    return {f"LIBPROCESS_SSL_{name}": value for name, value in given.items()}


def kept_out(cluster, cause, **flags):
    name = f"outsider{len(cluster.agents)}"
    flags = {"hostname": name, "master": f"{HOST}:{cluster.master.port}"} | flags
    cluster.agents.append(agent := Server(cluster, name, "agent", flags))
    agent.spawn()
    eventually(lambda: cause in agent.log.read_text())
    assert not cluster.agent_entry(agent)


def test_both_ends_of_every_link_check_certificates(cluster, pem):
    tls = ssl.create_default_context(cafile=pem("ca"))
    tls.load_cert_chain(pem("tls"))
    environment = variables(pem, CA_FILE=pem("ca"), REQUIRE_CERT="1")
    master = cluster.start_master(tls=tls, environment=environment)
    silent = [
        cluster.cleanup.enter_context(socket.create_connection((HOST, master.port)))
        for _ in range(2)
    ]
    silent[0].sendall(b"\x16\x03")
    cluster.start_agent(tls=tls, environment=environment)
    cluster.framework().run("true")
    assert runrig("role", "list", f"--master={HOST}:{master.port}", env=environment).returncode == 0

    plain = send(master.port, "GET", "/state", None, None)
    assert plain.getresponse().status == 400
    plain.close()
    master.tls = ssl.create_default_context(cafile=pem("ca"))
    with pytest.raises(OSError):
        master.request("GET", "/health")
    master.tls = tls
    wary = variables(pem, CA_FILE=pem("other-ca"), VERIFY_SERVER_CERT="true")
    kept_out(cluster, "CERTIFICATE_VERIFY_FAILED", environment=wary)


def test_one_port_serves_both_while_a_cluster_moves_to_tls(cluster, pem):
    master = cluster.start_master(environment=variables(pem, SUPPORT_DOWNGRADE="true"))
    tls = ssl.create_default_context(cafile=pem("ca"))
    agent = cluster.start_agent(tls=tls, environment=variables(pem))
    assert "certificate is not checked" in agent.log.read_text()
    plain, master.tls = master.get("/slaves"), tls
    assert master.get("/slaves") == plain


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"LIBPROCESS_SSL_ENABLE_TLS_V1_1": "1"}, "before TLS 1.2"),
        ({"SSL_ENABLED": "true"}, "set LIBPROCESS_SSL_CERT_FILE"),
        ({"LIBPROCESS_SSL_ENABLED": "yes"}, "true or false"),
    ],
)
def test_a_variable_that_would_weaken_tls_is_refused(given, cause):
    with pytest.raises(StartupError, match=cause):
        [*libprocess.tls_settings(given), *libprocess.tls_warnings(given)]


def test_an_agent_needs_its_credential_and_leave_to_reserve(cluster):
    acls = {"reserve_resources": [{"principals": only("bob"), "roles": NONE}]}
    cluster.start_master(credentials=credentials(cluster), authenticate_agents=True, acls=acls)
    bob = secret_file(cluster.root / "bob", " ".join(BOB))
    cluster.start_agent(credential=bob)
    kept_out(cluster, "401", credential=secret_file(cluster.root / "wrong", f"{ALICE[0]} guess"))
    kept_out(cluster, "reserve_resources for 'prod'", credential=bob, resources="cpus(prod):1")
