"""Clusters that lend, and frameworks that state their demand."""

from tests.support.builders import launch, quota, scalars, task_info
from tests.support.cluster import RESOURCES
from tests.support.framework import TERMINAL, Framework
from tests.support.waiting import FOREVER, eventually

AWARE = ["PREEMPTION_AWARE"]


def start(cluster, grace=FOREVER, agents=1, mode="on", resources=RESOURCES, flags=(), **guarantees):
    """Agents of 4 cpus; each further keyword guarantees a role that many."""
    quick = {"preemption_interval": "200ms", "preemption_grace": f"{grace}secs"}
    cluster.start_master(preemption=mode, **quick | dict(flags))
    for _ in range(agents):
        cluster.start_agent(resources)
    if configs := [quota(role, {"cpus": cpus}) for role, cpus in guarantees.items()]:
        cluster.master.ok("UPDATE_QUOTA", quota_configs=configs)


def request(cpus=1, mem=64, extra=(), **fields):
    return {"resources": [*scalars(cpus=cpus, mem=mem), *extra], **fields}


def demanding(cluster, role, *requests, capabilities=("PREEMPTION_AWARE", "DEMAND_DRIVEN")):
    """A framework that has stated its demand before unsuppressing."""
    framework = Framework(cluster, [role], capabilities).subscribe(suppressed_roles=[role])
    framework.send("REQUEST", requests=list(requests))
    assert framework.call("UNSUPPRESS").status == 200
    return framework


def borrow(cluster, tasks=4, capabilities=AWARE, **fields):
    """A framework in role "guest" with that many running tasks of one cpu, oldest first."""
    guest = cluster.framework(["guest"], capabilities, failover_timeout=FOREVER)
    return guest, [guest.start(cpus=1, **fields) for _ in range(tasks)]


def claim(cluster, cpus=1, count=1):
    """A framework in role "owner" that wants that many tasks."""
    return demanding(cluster, "owner", request(cpus, count=count), capabilities=AWARE)


def victims(ask):
    named = [*(ask or {}).get("strict", []), *(ask or {}).get("negotiable", [])]
    return {victim["task_id"]["value"]: victim for victim in named}


def next_ask(framework, count):
    return victims(framework.wait("PREEMPTION", lambda ask: len(victims(ask)) == count))


def asked_for(cluster):
    """The ids of all the tasks that the master is asking for."""
    return {v["task_id"]["value"] for v in cluster.master.ok("GET_PREEMPTION").get("victims", [])}


def wait_withdrawn(framework):
    def latest():
        return [e for e in framework.stream.events if e["type"] == "PREEMPTION"][-1]

    eventually(lambda: not victims(latest().get("preemption")))


def ended(framework, tasks):
    return {t for t in tasks if any(s["state"] in TERMINAL for s in framework.statuses(t))}


class Tenant:
    """Keeps `wanted` tasks of one size running for as long as `step` is called."""

    def __init__(self, cluster, role, wanted, capabilities=("DEMAND_DRIVEN",), **size):
        self.framework = demanding(cluster, role, capabilities=capabilities)
        self.wanted, self.size, self.tasks = wanted, {"cpus": 1, "mem": 64} | size, []
        self._stated = 0

    @property
    def lost(self):
        return ended(self.framework, self.tasks)

    @property
    def running(self):
        states = [self.framework.statuses(task)[-1:] for task in self.tasks]
        return sum(status["state"] == "TASK_RUNNING" for last in states for status in last)

    def step(self):
        """Use or decline every offer, and ask for what is missing."""
        missing = self.wanted - len(self.tasks) + len(self.lost)
        if missing != self._stated:
            requests = [request(**self.size, count=missing)] if missing else []
            self.framework.send("REQUEST", requests=requests)
        for offer in self.framework.held():
            fitting = min(int(offer.amount(name) // each) for name, each in self.size.items())
            tasks = [task_info(offer.agent_id, **self.size) for _ in range(min(fitting, missing))]
            if tasks:
                self.framework.accept(offer, launch(*tasks))
            else:
                self.framework.decline(offer, refuse=0.2)
            self.tasks += [task["task_id"]["value"] for task in tasks]
            missing -= len(tasks)
        self._stated = missing

    def fill(self):
        eventually(lambda: self.step() or self.running == self.wanted)
        return self
