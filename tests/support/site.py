"""A directory from `runrig init`, and servers that are started with the lines that it prints."""

import json
import shlex
import ssl

from tests.cli.program import runrig


def init(*arguments, env=None):
    result = runrig("init", *map(str, arguments), env=env or {})
    assert result.returncode == 0, result.stderr
    return result.stdout


def flags_in(output, server):
    """Those of each line that starts such a server."""
    lines = [
        shlex.split(line) for line in output.splitlines() if line.startswith(f"runrig {server}")
    ]
    pairs = [[word[2:].partition("=") for word in words[2:]] for words in lines]
    return [{name: value or True for name, _, value in line} for line in pairs]


def credential_of(cluster, name):
    return cluster.root / "etc" / "users" / f"{name}.credential"


def auth_of(cluster, name):
    return name, json.loads(credential_of(cluster, name).read_text())["secret"]


def start_site(cluster, init=init, **agent_flags):
    """Its directory is `etc`. Unless `switch_user` is given, users need no Unix accounts."""
    etc, port = cluster.root / "etc", cluster.free_port()
    output = init(etc, f"--master=localhost:{port}", f"--work-dir={cluster.root}")
    [master], [agent] = flags_in(output, "master"), flags_in(output, "agent")
    init(etc, "--add-user=olga", "--operator")
    cluster.free_port, free_port = (lambda: port), cluster.free_port
    tls = ssl.create_default_context(cafile=etc / "ca.pem")
    cluster.start_master(auth=auth_of(cluster, "olga"), tls=tls, **master)
    cluster.free_port = free_port
    unnamed = ssl.create_default_context(cafile=etc / "ca.pem")
    unnamed.check_hostname = False
    cluster.start_agent(tls=unnamed, **{"switch_user": False} | agent | agent_flags)
    return cluster


def add_agent(cluster, **flags):
    """Start one more agent of a site, like its first."""
    first = cluster.agent
    own = ("port", "work_dir", "hostname")
    alike = {name: value for name, value in first.flags.items() if name not in own}
    return cluster.start_agent(tls=first.tls, **alike | flags)
