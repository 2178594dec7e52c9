"""The master's core alone, on a virtual clock, at a size that no sockets here would allow.

It is filled, and then tasks end and are replaced. Only the time inside the core is counted.
"""

import argparse
import gc
import json
import logging
import random
import resource
import subprocess
import sys
import time

from runrig._internal.auth.acls import ANYONE
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.effects import Outbox
from runrig._internal.master.core.master import Master
from runrig._internal.net.link import messages
from runrig._internal.resources import from_wire, to_wire
from runrig._internal.resources.text import parse_resources
from runrig.wire import mesos
from runrig.wire.scheduler import Call

AGENTS, FRAMEWORKS, TASKS_PER_AGENT = 50_000, 5_000, 20
REPLACED, REPLACED_AT_ONCE = 20_000, 50
AGENT = to_wire(parse_resources(f"cpus:{TASKS_PER_AGENT};mem:131072").resources("*"))
TASK = to_wire(parse_resources("cpus:1;mem:128").resources("*"))
COMMAND = mesos.CommandInfo(value="work")
NO_FILTER = mesos.Filters(0)


def must_succeed(refusal) -> None:
    if refusal:
        raise refusal


class Session:
    """A framework's session, which hands each event to `react`."""

    def __init__(self, react) -> None:
        self.react, self.framework_id = react, None

    def send(self, events) -> None:
        for event in events:
            if event.subscribed:
                self.framework_id = event.subscribed.framework_id
            self.react(self, event)

    def close(self, refusal) -> None:
        sys.exit(f"the master closed a session: {refusal}")


class Drive:
    """Agents obey at once. Every framework takes all that it is offered."""

    def __init__(self) -> None:
        config = MasterConfig(registry="in_memory", agent_ping_timeout=1e6)
        self.master = Master(config.core_settings(), mesos.MasterInfo("M", 0, 5050), {}, 1e6)
        self.cpu_s, self.events, self.serial = 0.0, 0, 0
        self.running = []

    def timed(self, method, *arguments) -> None:
        start = time.process_time()
        method(self.master, *arguments)
        self.cpu_s += time.process_time() - start
        self.events += method is not Master.tick

    def call(self, session, call) -> None:
        self.timed(Master.scheduler_call, session, ANYONE, call, must_succeed)

    def phase(self, work) -> float:
        """Microseconds of CPU for each event."""
        self.cpu_s, self.events = 0.0, 0
        work()
        self.settle()
        return round(1e6 * self.cpu_s / self.events, 1)

    def settle(self) -> None:
        while True:
            self.timed(Master.tick)
            outbox = self.master.take_effects()
            if outbox == Outbox() and self.master.next_deadline() > self.master.now:
                return
            for commit in outbox.commits:
                self.timed(Master.commit_done, commit, None)
            for link, orders in outbox.orders.items():
                for order in orders:
                    for task in order.tasks if isinstance(order, messages.LaunchTasks) else ():
                        self.running.append(placed := (link, order.framework.id.value, task))
                        self.report(*placed, "TASK_RUNNING")
            outbox.deliver()

    def react(self, session, event) -> None:
        if event.update:
            status = event.update.status
            receipt = Call.Acknowledge(status.agent_id, status.task_id, status.uuid)
            call = Call(session.framework_id, "ACKNOWLEDGE", acknowledge=receipt)
            self.call(session, call)
        for offer in event.offers.offers if event.offers else ():
            count = from_wire(offer.resources).scalars.get("cpus", 0) // 1000
            launch = mesos.Offer.Operation.Launch(tuple(self.task(offer) for _ in range(count)))
            operation = mesos.Offer.Operation("LAUNCH", launch=launch)
            call = Call(
                session.framework_id,
                "ACCEPT",
                accept=Call.Accept((offer.id,), (operation,), NO_FILTER),
            )
            self.call(session, call)

    def task(self, offer) -> mesos.TaskInfo:
        self.serial += 1
        name = f"task-{self.serial}"
        return mesos.TaskInfo(name, mesos.TaskID(name), offer.agent_id, TASK, command=COMMAND)

    def report(self, link, framework_id, task, state) -> None:
        self.serial += 1
        uuid = self.serial.to_bytes(16)
        status = mesos.TaskStatus(task.task_id, state, agent_id=task.agent_id, uuid=uuid)
        self.timed(
            Master.agent_messages, link, [messages.StatusUpdate(framework_id, status, state)]
        )

    def register(self, count: int) -> None:
        for _ in range(count):
            link = self.master.link_opened(ANYONE)
            info = mesos.AgentInfo(f"host{link}", 5051, AGENT)
            self.timed(
                Master.agent_messages,
                link,
                [messages.Register(info, "127.0.0.1", AGENT, runs_jobs=True)],
            )

    def subscribe(self, count: int) -> None:
        """Each in a role of its own, and offered only what has a CPU."""
        least = mesos.OfferFilters.ResourceQuantities({"cpus": mesos.Value.Scalar(1)})
        filters = mesos.OfferFilters(mesos.OfferFilters.MinAllocatableResources((least,)))
        for name in map("role{}".format, range(count)):
            info = mesos.FrameworkInfo("user", name, role=name, offer_filters={name: filters})
            call = Call(type="SUBSCRIBE", subscribe=Call.Subscribe(info))
            self.timed(Master.subscribe, Session(self.react), ANYONE, call)

    def replace(self) -> None:
        chance, running = random.Random(0), self.running
        for _ in range(REPLACED // REPLACED_AT_ONCE):
            for _ in range(REPLACED_AT_ONCE):
                index = chance.randrange(len(running))
                running[index], running[-1] = running[-1], running[index]
                self.report(*running.pop(), "TASK_FINISHED")
            self.master.set_time(self.master.now + 0.01)
            self.settle()


def measure(scale: float) -> dict:
    gc.disable()  # The server collects only young objects, whatever its size.
    logging.disable()
    drive, agent_count = Drive(), round(AGENTS * scale)
    figures = {
        "register_us_per_event": drive.phase(lambda: drive.register(agent_count)),
        "fill_us_per_event": drive.phase(lambda: drive.subscribe(round(FRAMEWORKS * scale))),
        "replace_us_per_event": drive.phase(drive.replace),
    }
    cluster = drive.master.cluster
    tasks = sum(len(agent.tasks) for agent in cluster.agents.values())
    if not tasks == cluster.stats.task_states["TASK_RUNNING"] == agent_count * TASKS_PER_AGENT:
        sys.exit(f"the core holds {tasks} tasks")
    sizes = {"agents": len(cluster.agents), "frameworks": len(cluster.frameworks), "tasks": tasks}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return sizes | figures | {"peak_rss_mib": peak}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    parser.add_argument("--scale", type=float, help="one size; by default a tenth and the whole")
    if scale := parser.parse_args().scale:
        print(json.dumps(measure(scale)))
        return
    for scale in ("0.1", "1"):
        subprocess.run([sys.executable, "-m", "benchmarks.cores", "--scale", scale], check=True)


if __name__ == "__main__":
    main()
