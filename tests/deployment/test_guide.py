"""The commands of docs/deployment.md, with a real ZooKeeper and a stand-in for systemd."""

import contextlib
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.containers.rig import needs
from tests.deployment.hosts import PROJECT, Hosts
from tests.support.waiting import eventually
from tests.support.zookeeper import JAR

MASTERS = ("m1", "m2", "m3")
ZOOKEEPER = f"""
printf 'dataDir=/var/lib/zk\\nclientPort=2181\\nadmin.enableServer=false\\n' > /etc/zk.cfg
printf 'preAllocSize=1024\\nminSessionTimeout=4000\\nmaxSessionTimeout=10000\\n' >> /etc/zk.cfg
java -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData -cp {JAR} \\
    org.apache.zookeeper.server.ZooKeeperServerMain /etc/zk.cfg > /dev/null 2>&1 &
"""
AS_ROOT = "export RUNRIG_MASTER=m1,m2,m3 RUNRIG_CREDENTIAL=/etc/runrig/users/root.credential\n"
UNTIL_TOLD = "touch ~alice/started; until [ -e ~alice/go ]; do sleep 0.2; done; id -un"
RENDEZVOUS = """
import os, socket, time
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["PET_NODE_RANK"] == "0":
    link, _ = socket.create_server(place).accept()
else:
    while (link := socket.socket()).connect_ex(place):
        time.sleep(0.1)
print(link.getsockname()[0], "met", link.getpeername()[0])
"""


def blocks(heading):
    guide = (PROJECT / "docs/deployment.md").read_text()
    section = guide.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def offline(script):
    return re.sub(r"(?m)^(apt |python3 -m venv|/opt/runrig/bin/pip).*\n", "", script)


def as_alice(script):
    settings = "export RUNRIG_MASTER=m1,m2,m3 RUNRIG_CREDENTIAL=~/.runrig.credential"
    return f"runuser -u alice -- bash -ec {shlex.quote(f'cd; {settings}; {script}')}"


def await_success(hosts, host, script):
    eventually(lambda: hosts.attempt(host, script).returncode == 0)


def leader(hosts):
    """The master that has no redirect for /state."""
    ask = "curl -so /dev/null -w '%{http_code}' --cacert /etc/runrig/ca.pem https://HOST:5050/state"
    return next(
        (m for m in MASTERS if hosts.attempt("m1", ask.replace("HOST", m)).stdout == "401"), None
    )


def run_a_gang_and_win_back_a_loan(hosts):
    agents = json.loads(hosts.run("m1", AS_ROOT + "runrig status --json"))["agents"]
    assert [agent["hostname"] for agent in agents] == ["a1", "m1"]
    gang = shlex.join(["runrig", "run", "--nodes", "2", "--", sys.executable, "-c", RENDEZVOUS])
    met = re.findall(r"10\.0\.0\.\d met 10\.0\.0\.\d", hosts.run("m1", as_alice(gang)))
    assert sorted(met) == ["10.0.0.1 met 10.0.0.4", "10.0.0.4 met 10.0.0.1"]

    cpus = agents[0]["total"]["cpus"]
    hosts.run("m1", f"{AS_ROOT}runrig role set ml --guarantee cpus={2 * cpus:g} --grace 1s")
    whole_agents = f"--cpus {cpus:g} --array 1-2"
    hosts.run("m1", as_alice(f"runrig submit --name guest {whole_agents} -- sleep 600"))
    await_success(hosts, "m1", as_alice("runrig status guest | grep '(2 running)'"))
    hosts.run("m1", as_alice(f"runrig run --role ml {whole_agents} -- true"))
    assert '"preempted"' in hosts.run("m1", as_alice("runrig status guest --json"))
    hosts.run("m1", as_alice("runrig cancel guest"))


@pytest.fixture
def hosts():
    with contextlib.closing(Hosts([*MASTERS, "a1"], aliases="z1 z2 z3")) as hosts:
        for host in (*MASTERS, "a1"):
            hosts.run(host, offline(*blocks("Install")) + "useradd -m -d /var/lib/alice alice")
        hosts.run("m1", ZOOKEEPER)
        yield hosts


@needs("unshare", "ip", "rsync", "curl", "openssl", "java")
@pytest.mark.skipif(not JAR.exists(), reason="needs Debian's zookeeper")
def test_a_job_runs_on_from_one_machine_to_three_masters_and_a_restore(hosts):
    hosts.run("m1", *blocks("One machine"))
    admit, use = blocks("Users")
    hosts.run("m1", admit)
    assert "(alice)" in hosts.run("m1", as_alice(use))
    hosts.run("m1", *blocks("More agents"))
    await_success(hosts, "m1", AS_ROOT + "runrig status | grep -w a1")
    run_a_gang_and_win_back_a_loan(hosts)
    hosts.run("m1", as_alice(f"runrig submit --name long --on host=a1 -- sh -c '{UNTIL_TOLD}'"))
    await_success(hosts, "a1", "rm ~alice/started")

    hosts.run("m1", "".join(blocks("Three masters")))
    first = eventually(lambda: leader(hosts))
    hosts.run(first, "systemctl kill runrig-master")
    eventually(lambda: leader(hosts))
    hosts.run(first, "systemctl start runrig-master")
    hosts.run("a1", offline(*blocks("Upgrades")))

    back_up, restore = blocks("Backups")
    hosts.run("m1", back_up + as_alice("runrig submit --name later -- true") + "\n" + restore)
    eventually(lambda: leader(hosts))
    hosts.run("a1", "touch ~alice/go")
    assert hosts.run("m1", as_alice("runrig wait long >&2; runrig logs long")) == "alice\n"
    assert "later" not in hosts.run("m1", as_alice("runrig status --all"))
    hosts.run("a1", "test ! -e ~alice/started")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_units(tmp_path):
    for unit in (PROJECT / "deploy/systemd").iterdir():
        text = unit.read_text().replace("/opt/runrig/bin/runrig", "/bin/true")
        (tmp_path / unit.name).write_text(text)
    command = ["systemd-analyze", "verify", "--recursive-errors=no", *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
