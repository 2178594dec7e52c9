"""A master and its agents on loopback, spoken to over HTTP only."""

import contextlib
import socket
from pathlib import Path

import psutil

from tests.support.builders import ident
from tests.support.cgroups import remove_cgroups
from tests.support.framework import Framework
from tests.support.server import Server
from tests.support.transport import HOST
from tests.support.waiting import eventually

RESOURCES = "cpus:4;mem:1024;disk:1024;ports:[31000-31009]"
MARKS = ("CONFORMANCE_CLUSTER", "MESOS_SANDBOX")
FAST_PINGS = {"agent_ping_timeout": "1secs", "max_agent_ping_timeouts": 4}


class Cluster:
    """One master, its agents and its frameworks. Keyword arguments become `--flag=value`."""

    def __init__(self, root):
        self.root = Path(root)
        self.master, self.agents = None, []
        self.cleanup = contextlib.ExitStack()
        self._older_pids = set(psutil.pids())

    @property
    def agent(self):
        return self.agents[0]

    @property
    def servers(self):
        return [self.master, *self.agents] if self.master else []

    def free_port(self):
        """A port held for this cluster: bound with SO_REUSEADDR but not listened on."""
        holder = self.cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        return holder.getsockname()[1]

    def start(self, resources=RESOURCES, **master_flags):
        """Start the master and one agent."""
        self.start_master(**master_flags)
        self.start_agent(resources)
        return self

    def start_master(self, **flags):
        flags = {"hostname": "localhost", "allocation_interval": "50ms"} | flags
        self.master = Server(self, "master", "master", flags)
        self.master.start()
        return self.master

    def start_agent(self, resources=RESOURCES, **flags):
        """Start an agent and wait until the master lists it as active."""
        name = f"agent{len(self.agents) + 1}"
        master = f"{HOST}:{self.master.port}"
        flags = {"hostname": f"{name}.localhost", "master": master, "resources": resources} | flags
        agent = Server(self, name, "agent", flags)
        self.agents.append(agent)
        agent.start()
        self.wait_registered(agent)
        return agent

    def agent_entry(self, agent=None):
        """The agent's entry in GET_AGENTS; empty if it has none."""
        port = (agent or self.agent).port
        entries = self.master.ok("GET_AGENTS").get("agents", [])
        return next((e for e in entries if e["agent_info"]["port"] == port), {})

    def wait_registered(self, agent):
        eventually(lambda: self.agent_entry(agent).get("active"))
        agent.id = self.agent_entry(agent)["agent_info"]["id"]["value"]

    def tasks(self, group="tasks"):
        """One list of the master's GET_TASKS as `{task id: state}`."""
        found = self.master.ok("GET_TASKS").get(group, [])
        return {task["task_id"]["value"]: task["state"] for task in found}

    def frameworks(self, group="frameworks"):
        """One list of the master's GET_FRAMEWORKS as `{framework id: entry}`."""
        found = self.master.ok("GET_FRAMEWORKS").get(group, [])
        return {entry["framework_info"]["id"]["value"]: entry for entry in found}

    def roles(self):
        """The master's /roles as `{name: entry}`."""
        return {role["name"]: role for role in self.master.get("/roles")["roles"]}

    def total(self, agent=None):
        """An agent's total resources, as the master sees them."""
        return self.agent_entry(agent)["total_resources"]

    def operate(self, kind, /, **body):
        """An operator call about the first agent; return the HTTP status."""
        return self.master.call(kind, agent_id=ident(self.agent.id), **body).status

    def sandbox(self, executor_id):
        """A sandbox path on the first agent. A command task's executor id is its task id."""
        state = self.agent.get("/state")
        (path,) = [
            executor["directory"]
            for framework in state["frameworks"] + state["completed_frameworks"]
            for executor in framework["executors"] + framework["completed_executors"]
            if executor["id"] == executor_id
        ]
        return path

    def framework(self, *args, **options):
        """A subscribed Framework."""
        return Framework(self, *args, **options).subscribe()

    def close(self):
        for server in self.servers:
            server.kill()
        self.cleanup.close()
        eventually(lambda: not self._kill_leftovers())
        eventually(lambda: all(remove_cgroups(agent.work_dir) for agent in self.agents))

    def _kill_leftovers(self):
        """Kill what the servers spawned, and say whether there was any.

        Tasks outlive their agent, so they are known by their environment, which names this
        cluster's private directory in one of MARKS.
        """
        mark, found = f"{self.root}/", False
        for pid in set(psutil.pids()) - self._older_pids:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                environment = process.environ()
                if any(environment.get(name, "").startswith(mark) for name in MARKS):
                    process.kill()
                    found = True
        return found
