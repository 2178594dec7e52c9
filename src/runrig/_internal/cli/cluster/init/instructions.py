"""What `runrig init` prints: lines for a shell, with comments between them."""

import ipaddress
import shlex
from pathlib import Path

from runrig._internal.auth.credentials import METRICS_PRINCIPAL
from runrig._internal.cli.cluster.init.directory import AGENTS_NAME, Directory, Renewal
from runrig._internal.net.address import Address

# On loopback nothing is authenticated until a flag says so.
_HTTP = ["--authenticate_http_readonly", "--authenticate_http_readwrite"]
_MASTER_ON_LOOPBACK = [*_HTTP, "--authenticate_http_frameworks", "--authenticate_agents"]
_AGENT_ON_LOOPBACK = [*_HTTP, "--authenticate_http_executors"]
_EVERYWHERE = ["--ip=0.0.0.0"]


def for_cluster(
    directory: Directory, masters: dict[Address, str], work: Path, operator: str
) -> str:
    """Return how to start the servers and use the cluster. `masters` has each one's IP address."""
    listed = ",".join(map(str, masters))
    alone = all(master.host in ("localhost", "127.0.0.1") for master in masters)
    lines = []
    for master, ip in masters.items():
        own = f"master-{master.port}" if alone and len(masters) > 1 else "master"
        lines += [
            f"# On {master.host}, with {directory.master}/ in place, start a master:",
            _master(directory, master, ip, work / own, alone),
        ]
    agent = [
        f"--master={listed}",
        *(_AGENT_ON_LOOPBACK if alone else _EVERYWHERE),
        f"--work_dir={work / 'agent'}",
        f"--credential={directory.agent_credential}",
        f"--acls={directory.agent_acls}",
        f"--tls_cert={directory.agent_tls}",
    ]
    credential = shlex.quote(str(directory.user_file(operator)))
    return "\n".join(
        [
            *lines,
            f"# On each other machine, with {directory.agent}/ in place, join as root:",
            shlex.join(["runrig", "agent", *agent]),
            f"# {operator} is the first operator, and uses the cluster with:",
            f"export RUNRIG_MASTER={listed} RUNRIG_CREDENTIAL={credential}",
            f"# Or once, for every shell: runrig login {credential} --master {listed}",
            _for_prometheus(directory),
            "# Let others in with:",
            f"#   runrig init {shlex.quote(str(directory.root))} --add-user NAME",
        ]
    )


def _master(directory: Directory, master: Address, ip: str, work: Path, alone: bool) -> str:
    advertised = [] if ipaddress.ip_address(ip).is_loopback else [f"--advertise_ip={ip}"]
    flags = [
        *(_MASTER_ON_LOOPBACK if alone else _EVERYWHERE + advertised),
        f"--hostname={master.host}",
        f"--port={master.port}",
        f"--work_dir={work}",
        f"--credentials={directory.credentials}",
        f"--acls={directory.master_acls}",
        f"--tls_cert={directory.master_tls}",
        *([f"--zk=file://{directory.zookeeper}"] if directory.zookeeper.exists() else ()),
    ]
    return shlex.join(["runrig", "master", *flags])


def for_user(directory: Directory, name: str, *, operator: bool) -> str:
    """Return how to hand a new user their credential."""
    lines = [
        f"# Give {directory.user_file(name)} to {name} alone, who uses the cluster with:",
        f"export RUNRIG_CREDENTIAL={shlex.quote(str(directory.user_file(name)))}",
        "# Or once, for every shell: runrig login THAT_FILE --master HOST:PORT",
        f"# A master notices the change to {directory.credentials}; copy it to any others.",
    ]
    if operator:
        lines.append(f"# To make {name} an operator, restart each with {directory.master_acls}.")
    return "\n".join(lines)


def after_renewal(directory: Directory, renewal: Renewal) -> str:
    """Return what to copy and restart after --renew."""
    lines = [
        f"# Copy {directory.master}/ to the masters and {directory.agent}/ to the agents,"
        " and restart them.",
        "# Users' credentials stay as they are.",
    ]
    if renewal.constraints:
        lines.append(
            f"# {directory.authority} vouches for other names than before. Put it in place of"
            " the old one in browsers and in Prometheus."
        )
    if renewal.metrics_secret:
        lines.append(_for_prometheus(directory))
    if renewal.zookeeper_password:
        lines.append(
            f"# {directory.zookeeper} now has a password, which backup and restore need too."
            " Restart the leader last."
        )
    return "\n".join(lines)


def _for_prometheus(directory: Directory) -> str:
    return (
        f"# Prometheus scrapes as {METRICS_PRINCIPAL}, with {directory.metrics_secret} and"
        f" {directory.authority}, and knows every agent as {AGENTS_NAME}."
    )
