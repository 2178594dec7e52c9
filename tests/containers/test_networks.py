"""CNI networks with the real plugins. The whole cluster runs in a network namespace of its own."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from runrig._internal.supervisor.linux import kernel
from tests.containers.registry import Registry
from tests.containers.rig import in_docker, in_image, needs, on_host, servers_apart, shared_rig
from tests.support.builders import ports
from tests.support.waiting import eventually

pytestmark = [
    needs("runc", "skopeo", "docker-registry", "busybox", "ip", "iptables"),
    pytest.mark.xdist_group("networks"),
]
GATEWAY = "10.99.0.1"
SERVE = "echo served > index.html; httpd -f -p 80"


@pytest.fixture(scope="module")
def private_network():
    """Threads and processes that this thread starts are in it too."""
    with open("/proc/thread-self/ns/net", "rb") as original:
        kernel.unshare(kernel.NEW_NETWORK)
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            kernel.enter_namespace(f"/proc/self/fd/{original.fileno()}")


@pytest.fixture(scope="module")
def image(private_network, tmp_path_factory, base):
    with contextlib.closing(Registry(tmp_path_factory.mktemp("registry"))) as registry:
        yield registry.push("base", base)


@pytest.fixture(scope="module")
def leases(tmp_path_factory):
    return tmp_path_factory.mktemp("leases")


@pytest.fixture(scope="module")
def rig(request, private_network, new_cluster, tmp_path_factory, leases):
    directory = tmp_path_factory.mktemp("cni")
    ipam = {"type": "host-local", "subnet": "10.99.0.0/24", "dataDir": str(leases)}
    plugin = {"type": "bridge", "bridge": "br0", "isDefaultGateway": True, "ipam": ipam}
    text = json.dumps({"cniVersion": "0.4.0", "name": "blue", **plugin}, indent=1)
    (directory / "blue.conf").write_text(text, "utf-8-sig", newline="\r\n")
    (directory / "broken.conf").write_text(json.dumps({"name": "broken", "type": "absent"}))
    (directory / "README").write_text("Not a network.")
    dns = {"mesos": [{"network_mode": "CNI", "dns": {"nameservers": [GATEWAY], "search": ["lab"]}}]}
    flags = {"network_cni_config_dir": directory, "default_container_dns": dns}
    with servers_apart("mount -t tmpfs run /run"), shared_rig(request, new_cluster, **flags) as rig:
        yield rig


def blue(**fields):
    return [{"name": "blue", **fields}]


def page(host, port):
    with contextlib.suppress(OSError), socket.create_connection((host, port), 5) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return connection.makefile().read().split()[-1]


def address_in(status):
    return status["container_status"]["network_infos"][0]["ip_addresses"][0]["ip_address"]


def test_a_task_has_an_address_a_mapped_port_and_a_check_and_gives_all_back(rig, image, leases):
    network = blue(port_mappings=[{"host_port": 31001, "container_port": 80}])
    check = {"type": "HTTP", "http": {"port": 80}, "delay_seconds": 0, "interval_seconds": 0.2}
    container = in_image(image, network_infos=network)
    task = rig.launch(SERVE, container, extra=[ports(31001, 31001)], health_check=check)
    address = address_in(rig.framework.status(task, "TASK_RUNNING", lambda s: s.get("healthy")))
    assert (page(address, 80), page(GATEWAY, 31001)) == ("served", "served")
    assert rig.statistics(task)["net_tx_bytes"] > 0
    assert address in os.listdir(leases / "blue")

    rig.restart_agent()
    assert address_in(rig.stop(task)) == address
    assert address not in os.listdir(leases / "blue")
    assert b"31001" not in subprocess.check_output(["iptables", "-t", "nat", "-S"])
    assert str(rig.agent.work_dir) not in Path(f"/proc/{rig.agent.process.pid}/mounts").read_text()


def test_a_task_without_an_image_gets_its_names_and_the_address_it_asks_for(rig):
    network = blue(ip_addresses=[{"ip_address": "10.99.0.77"}])
    script = "hostname; tail -1 /etc/hosts; cat /etc/resolv.conf; echo $MESOS_CONTAINER_IP"
    assert rig.output(script, on_host(hostname="node", network_infos=network)).split("\n") == [
        *("node", "10.99.0.77 node", f"nameserver {GATEWAY}", "search lab", "10.99.0.77")
    ]


def test_the_tasks_of_a_group_share_their_executors_network(rig, image):
    fetch = "until busybox wget -qO- http://127.0.0.1/; do sleep 0.1; done"
    group, (server, client) = rig.launch_group(
        (SERVE, {"container": in_image(image)}),
        (fetch, {}),
        container=on_host(network_infos=blue()),
    )
    assert rig.member_output(group, client) == "served"
    assert address_in(rig.stop(server)).startswith("10.99.0.")


def test_dockers_four_networks(rig, image):
    def addresses(network, **fields):
        output = rig.output("ip -o -4 address", in_docker(image, network=network, **fields))
        return {line.split()[1]: line.split()[3][:7] for line in output.split("\n")}

    assert addresses("NONE") == {"lo": "127.0.0"}
    assert addresses("USER", network_infos=blue()) == {"lo": "127.0.0", "eth0": "10.99.0"}
    assert "br0" in addresses("HOST")
    mapping = [{"host_port": 31002, "container_port": 80, "protocol": "TCP"}]
    container = in_docker(image, "workdir=/tmp", network="BRIDGE", port_mappings=mapping)
    task = rig.start(SERVE, container, extra=[ports(31002, 31002)])
    assert eventually(lambda: page("10.87.0.1", 31002)) == "served"
    rig.stop(task)


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ({"name": "green"}, "has no network 'green'"),
        ({"name": "broken"}, "The CNI plugin 'absent' is not in"),
        (blue(ip_addresses=[{"ip_address": "10.98.0.1"}])[0], "plugin 'bridge' of the network"),
        (blue(port_mappings=[{"host_port": 22, "container_port": 22}])[0], "22 is not among"),
    ],
)
def test_a_network_that_cannot_be_joined_fails_the_task(rig, network, expected):
    assert expected in rig.run("true", on_host(network_infos=[network])).failure
    eventually(lambda: not list((rig.agent.work_dir / "workspaces").iterdir()))
