"""MESOS-3552 and MESOS-1187: sums of tenths drifted until an assertion ended the master."""

import contextlib
import json
import random
import socket
import subprocess
import threading

from tests.support.builders import labels, launch, reserved, scalar, tagged, task_info
from tests.support.framework import Framework
from tests.support.server import RUNRIG
from tests.support.transport import HOST, JSON, SCHEDULER
from tests.support.waiting import settles

CPUS = 20.1
ROUNDS, TASKS_PER_ROUND = 100, 100


class HastyFramework(Framework):
    """Acknowledges on one connection and ignores the answers: 20,000 connections take too long."""

    def __init__(self, cluster):
        super().__init__(cluster)
        address = (HOST, cluster.master.port)
        self._socket = cluster.cleanup.enter_context(socket.create_connection(address))
        threading.Thread(target=self._discard_answers, daemon=True).start()

    def _discard_answers(self):
        with contextlib.suppress(OSError):
            while self._socket.recv(2**16):
                pass

    def ack(self, status):
        call = tagged(
            "ACKNOWLEDGE", **{key: status[key] for key in ("agent_id", "task_id", "uuid")}
        )
        body = json.dumps(call | {"framework_id": self.info["id"]})
        self._socket.sendall(
            f"POST {SCHEDULER} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: {JSON}\r\n"
            f"Mesos-Stream-Id: {self.stream.headers['Mesos-Stream-Id']}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )


def start_emulated_agent(cluster, resources):
    flags = [f"--master={HOST}:{cluster.master.port}", f"--resources={resources}"]
    emulator = cluster.cleanup.enter_context(subprocess.Popen([*RUNRIG, "emulate", *flags]))
    cluster.cleanup.callback(emulator.kill)


def interleaved(source, sequences):
    """A random order that keeps the order within each sequence."""
    turns = [iterator for items in sequences for iterator in [iter(items)] * len(items)]
    source.shuffle(turns)
    return [next(iterator) for iterator in turns]


def test_ten_tenths_fit_in_one_cpu(cluster):
    framework = cluster.start("cpus:1;mem:1024;disk:1024").framework()
    tasks = [framework.start(cpus=0.1, mem=32) for _ in range(10)]
    assert cluster.tasks() == dict.fromkeys(tasks, "TASK_RUNNING")
    assert framework.offer(mem=704).amount("cpus") == 0


def test_totals_return_exactly_after_ten_thousand_tenths_are_reserved_used_and_freed(cluster):
    master, source = cluster.start_master(), random.Random(3552)
    start_emulated_agent(cluster, f"cpus:{CPUS}")
    framework = HastyFramework(cluster).subscribe()
    kinds = [reserved(scalar("cpus", 0.1), labels=labels(kind=kind)) for kind in "abc"]

    releases = []
    for _ in range(ROUNDS):
        offer, tenths = framework.offer(cpus=CPUS), source.choices(kinds, k=TASKS_PER_ROUND)
        uses = [
            [
                tagged("RESERVE", resources=[tenth]),
                launch(task_info(offer.agent_id, "sleep 0", resources=[tenth])),
            ]
            for tenth in tenths
        ]
        framework.accept(offer, *interleaved(source, uses + releases))
        releases = [[tagged("UNRESERVE", resources=[tenth])] for tenth in tenths]
    framework.accept(framework.offer(cpus=CPUS), *interleaved(source, releases))

    settles(lambda: master.get("/metrics/snapshot")["master/tasks_finished"], 10_000)
    assert framework.offer(cpus=CPUS).amount("cpus", "*") == CPUS
    (agent,) = master.ok("GET_AGENTS")["agents"]
    assert [resource["scalar"] for resource in agent["total_resources"]] == [{"value": CPUS}]
    role = cluster.roles()["dev"]
    accounts = [role[name].get("cpus", 0) for name in ("offered", "allocated", "reserved")]
    assert accounts == [CPUS, 0, 0]
