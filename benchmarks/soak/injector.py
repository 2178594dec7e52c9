"""The soak's faults. One master and one agent are never killed, so that a leak can show."""

import contextlib
import random
import time
from collections import Counter, defaultdict

import psutil

from benchmarks.soak.processes import is_queue, supervisor_of
from tests.support.server import Server
from tests.support.zookeeper import Ensemble, ZooKeeper, leads

PAST_THE_SESSION_SECONDS = 4.0


class FaultInjector:
    def __init__(self, cluster: Ensemble, zookeeper: ZooKeeper, chance: random.Random) -> None:
        self._cluster, self._zookeeper, self._chance = cluster, zookeeper, chance
        self._master, *self._masters = cluster.masters
        self._agent, *self._agents = cluster.agents
        self.counts: Counter[str] = Counter()
        self.supervisor_kills: defaultdict[str, list[float]] = defaultdict(list)  # By agent id.
        self._faults: list[str] = []

    def spared(self) -> dict[str, psutil.Process]:
        return {
            "master": psutil.Process(self._master.process.pid),
            "agent": psutil.Process(self._agent.process.pid),
            "supervisor": supervisor_of(self._agent),
        }

    def strike(self) -> None:
        """Wait a few seconds, kill something, and start it again."""
        time.sleep(self._chance.uniform(1, 4))
        self._revive_the_fallen()
        weights = {
            self._leader: 2,
            self._standby: 1,
            self._queue: 1,
            self._zookeeper_server: 1,
            self._agent_alone: 3,
            self._supervisor: 2,
            self._agent_and_supervisor: 1,
        }
        (strike,) = self._chance.choices([*weights], [*weights.values()])
        if name := strike():
            self.counts[name] += 1
            with (self._cluster.root / "strikes.log").open("a") as log:
                print(time.strftime("%H:%M:%S"), name, file=log)

    def audit(self) -> list[str]:
        self._revive_the_fallen()
        for server in self._cluster.servers:
            if count := server.log.read_text(errors="replace").count("Traceback"):
                self._faults.append(f"{server.log} has {count} tracebacks")
        return self._faults

    def _revive_the_fallen(self) -> None:
        for server in self._cluster.servers:
            if (code := server.process.poll()) is not None:
                self._faults.append(f"{server.name} exited by itself, with {code}")
                server.spawn()

    def _leader(self) -> str | None:
        leader = next(filter(leads, self._cluster.masters), None)
        if leader is self._master:
            leader.pause()
            time.sleep(PAST_THE_SESSION_SECONDS)
            leader.resume()
            return "leader paused"
        return leader and self._restart(leader, "leader")

    def _standby(self) -> str | None:
        standbys = [master for master in self._masters if not leads(master)]
        return self._restart(self._chance.choice(standbys), "standby") if standbys else None

    def _queue(self) -> str | None:
        for master in self._cluster.masters:
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in filter(is_queue, psutil.Process(master.process.pid).children()):
                    child.kill()
                    return "queue"
        return None

    def _zookeeper_server(self) -> str:
        self._zookeeper.kill()
        time.sleep(self._chance.choice([0, 0, PAST_THE_SESSION_SECONDS]))
        self._zookeeper.start()
        return "zookeeper"

    def _agent_alone(self) -> str:
        return self._restart(self._chance.choice(self._agents), "agent")

    def _supervisor(self) -> str | None:
        return "supervisor" if self._kill_supervisor(self._chance.choice(self._agents)) else None

    def _agent_and_supervisor(self) -> str:
        agent = self._chance.choice(self._agents)
        agent.kill()
        both = self._kill_supervisor(agent)
        return self._restart(agent, "agent and supervisor" if both else "agent")

    def _kill_supervisor(self, agent: Server) -> bool:
        if supervisor := supervisor_of(agent):
            self.supervisor_kills[agent.id].append(time.monotonic())
            with contextlib.suppress(psutil.NoSuchProcess):
                supervisor.kill()
        return supervisor is not None

    def _restart(self, server: Server, name: str) -> str:
        server.kill()
        time.sleep(self._chance.uniform(0, 2))
        server.spawn()
        return name
