"""The master's core under a hand-driven clock, with model agents and frameworks around it."""

import itertools
import json
from collections import deque
from pathlib import Path

from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.effects import Outbox, flatten
from runrig._internal.master.core.master import Master
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.net.link import messages
from runrig._internal.resources import from_wire, to_wire
from runrig._internal.resources.conversions import RESIZES, conversion_of
from runrig._internal.resources.text import parse_attributes, parse_resources
from runrig.wire import codec, master, mesos, scheduler
from runrig.wire.states import TERMINAL_TASK_STATES
from tests.support.builders import ident, launch, quota, scalars, tagged

IP = "192.0.2.1"  # Of every model agent.
EVERYTHING = ("MULTI_ROLE", "RESERVATION_REFINEMENT", "SHARED_RESOURCES", "PARTITION_AWARE")


def decode(message, document):
    return codec.decode(message, json.dumps(document).encode())


def plain(message):
    return json.loads(codec.encode(message))


def raising(call, *arguments):
    """Make a call to the core, and raise a refusal that comes at once.

    Returns a list that comes to hold any other answer: None, or a Refusal.
    """
    answers = []
    call(*arguments, answers.append)
    if answers and answers[0]:
        raise answers[0]
    return answers


class Session:
    """A scheduler session that passes events to `peer.receive`, while the world has it open."""

    def __init__(self, world, peer, caller):
        self.world, self.peer, self.caller = world, peer, caller
        self.refusal = None  # With which the master closed it.
        world.sessions.add(self)

    def subscribe(self, body):
        call = scheduler.Call(body.framework_info.id, "SUBSCRIBE", subscribe=body)
        self.world.master.subscribe(self, self.caller, call)

    def call(self, call):
        return raising(self.world.master.scheduler_call, self, self.caller, call)

    @property
    def is_subscribed(self):
        return bool(self.world.owners.frameworks.by_session.get(self))

    def hang_up(self):
        self.world.sessions.remove(self)
        self.world.master.session_closed(self)

    def send(self, events):
        for event in flatten(events) if self in self.world.sessions else ():
            self.peer.receive(event)

    def close(self, refusal):
        self.refusal = refusal
        if self in self.world.sessions and self.peer.stream is self:
            self.peer.disconnect()


class World:
    """Keyword arguments are the master's flags."""

    def __init__(self, **flags):
        self.config = MasterConfig(work_dir=Path("unused"), **flags)
        self.disk, self.disk_failure, self.fatal = {}, None, None
        self.agents, self.frameworks = [], []
        self.serials = itertools.count(1)
        self.on_offers = lambda offers: None
        self.on_tick = lambda: None
        self.cluster = None
        self.restart()

    @property
    def ledger(self):
        return self.cluster.ledger

    @property
    def view(self):
        return self.master.view(ANYONE)

    def agents_in(self, state):
        """Returns when each agent in the state of that name entered it, by id."""
        return {r.id: r.since for r in self.cluster.agents_in(AgentState[state]).values()}

    def restart(self):
        now = self.master.now if self.cluster else 1_000_000.0
        info = mesos.MasterInfo(f"M{next(self.serials)}", 0, 5050)
        self.master = Master(self.config.core_settings(), info, self.disk, now)
        self.cluster = self.master.cluster  # The view that readers get.
        self.owners = self.master._cluster  # What lies behind the entrance.
        self.allocator, self.preemptor = self.owners.allocator, self.owners.preemptor
        self.links, self.sessions = {}, set()
        for agent in self.agents:
            agent.link = None
            agent.inbox.clear()
        for framework in self.frameworks:
            framework.stream = None
            framework.offers.clear()

    def agent(self, resources="cpus:4;mem:1024", attributes="", **register):
        self.agents.append(agent := ModelAgent(self, resources, attributes))
        agent.register |= register
        agent.connect()
        self.settle()
        return agent

    def framework(self, *roles, capabilities=(), suppressed=False, **info):
        self.frameworks.append(framework := ModelFramework(self, roles, capabilities, info))
        framework.subscribe(suppressed_roles=roles if suppressed else [])
        self.settle()
        return framework

    def queue(self, *roles, **options):
        """A framework that the master takes for the job queue."""
        return self.framework(*roles, principal=QUEUE_PRINCIPAL, **options)

    def operate(self, kind, **body):
        """Returns a list that comes to hold the answer: None, or a Refusal."""
        call = decode(master.Call, tagged(kind, **body))
        answers = raising(self.master.operator_call, ANYONE, call)
        self.settle()
        return answers

    def quota(self, role, guarantees=None, limits=None, **settings):
        config = quota(role, guarantees, limits) | settings
        assert self.operate("UPDATE_QUOTA", quota_configs=[config], force=True) == [None]

    def preempted(self):
        return [task for agent in self.agents for task, _ in agent.preempted]

    def advance(self, seconds):
        end = self.master.now + seconds
        self.settle()
        while (due := self.master.next_deadline()) <= end:
            self.master.set_time(max(self.master.now, due))
            self.settle()
        self.master.set_time(end)

    def settle(self):
        """Run until nothing more can happen at this moment."""
        for _ in range(10_000):
            before = set(self.cluster.offers)
            self.master.tick()
            self.on_tick()
            self.on_offers([o for o in self.cluster.offers.values() if o.id not in before])
            busy = self._deliver()
            for agent in self.agents:
                while agent.inbox and not agent.paused:
                    agent.obey(agent.inbox.popleft())
                    busy = True
            if not busy and self.master.next_deadline() > self.master.now:
                return
        raise AssertionError("the master never comes to rest")

    def _deliver(self):
        outbox = self.master.take_effects()
        self.fatal = self.fatal or outbox.fatal
        for link, orders in outbox.orders.items():
            if link in self.links:
                self.links[link].inbox.extend(orders)
        for link in outbox.closed_links:
            if link in self.links:
                self.links[link].inbox.append(None)
        outbox.deliver()
        for commit in outbox.commits:
            failure = self.disk_failure if commit.writes else None
            if not failure:
                self.disk = {k: v for k, v in (self.disk | commit.writes).items() if v is not None}
            self.master.commit_done(commit, failure)
        return outbox != Outbox()


class ModelAgent:
    """It runs a task until told to `finish` it. While `paused` its orders wait in `inbox`."""

    def __init__(self, world, resources, attributes):
        self.world, self.link, self.paused = world, None, False
        self.total = parse_resources(resources).resources("*")
        name = f"host{next(world.serials)}"
        self.info = mesos.AgentInfo(name, 5051, to_wire(self.total), parse_attributes(attributes))
        self.inbox, self.obeyed = deque(), []
        self.frameworks, self.tasks, self.executors, self.operations = {}, {}, {}, {}
        self.updates, self.standings, self.preempted = {}, {}, []
        self.refuses_resizes = self.ignores_kills = False
        self.register = {"runs_jobs": True}  # Further fields of its Register.

    @property
    def id(self):
        return self.info.id.value

    def connect(self):
        self.disconnect()
        self.link = self.world.master.link_opened(ANYONE)
        self.world.links[self.link] = self
        held = (self.frameworks, self.executors, self.tasks, self.operations, self.standings)
        truth = [tuple(part.values()) for part in held]
        register = messages.Register(self.info, IP, to_wire(self.total), *truth)
        self.send(replace(register, sent_at=self._sent_at(), **self.register))

    def _sent_at(self):
        return self.world.master.now if self.register["runs_jobs"] else None

    def disconnect(self):
        if self.link:
            del self.world.links[self.link]
            self.world.master.link_closed(self.link)
        self.link = None
        self.inbox.clear()

    def crash(self):
        self.disconnect()
        self.tasks, self.executors, self.updates = {}, {}, {}

    def send(self, message):
        if self.link:
            self.world.master.agent_messages(self.link, [message])

    def running(self):
        return [key for key, task in self.tasks.items() if task.state not in TERMINAL_TASK_STATES]

    def finish(self, key, state="TASK_FINISHED", **fields):
        task, uuid = self.tasks[key], next(self.world.serials).to_bytes(16)
        status = mesos.TaskStatus(task.task_id, state, agent_id=self.info.id, uuid=uuid, **fields)
        self.tasks[key] = replace(task, state=state, statuses=(*task.statuses, status))
        self.updates.setdefault(key, deque()).append(status)
        self._repeat(key)

    def exit_executor(self, key):
        for task_key in self.running():
            if (task_key[0], self.tasks[task_key].executor_id) == (
                key[0],
                mesos.ExecutorID(key[1]),
            ):
                self.finish(task_key, "TASK_FAILED")
        del self.executors[key]
        self.send(messages.ExecutorExited(*key, 0))

    def _repeat(self, key):
        if self.updates.get(key):
            self.send(messages.StatusUpdate(key[0], self.updates[key][0], self.tasks[key].state))

    def obey(self, order):
        self.obeyed.append(order)
        match order:
            case None:
                self.disconnect()
            case messages.Registered() | messages.UpdateFramework():
                if isinstance(order, messages.Registered):
                    self.info = replace(self.info, id=mesos.AgentID(order.agent_id))
                for key in list(self.updates):
                    self._repeat(key)
                for uuid, operation in list(self.operations.items()):
                    self.send(messages.OperationUpdate(uuid, operation.latest_status))
            case messages.Ping():
                self.send(messages.Pong(self._sent_at()))
            case messages.LaunchTasks():
                self._launch(order)
            case messages.LaunchGroup(framework, executor, tasks, is_new):
                new = (executor.executor_id.value,) if is_new else ()
                self._launch(messages.LaunchTasks(framework, tasks, new))
            case messages.Amend(framework_id, amendment):
                self.send(messages.TaskAmended(framework_id, amendment))
            case messages.Kill(framework_id=framework_id, task_id=task_id):
                if (framework_id, task_id) in self.running() and not self.ignores_kills:
                    self.finish((framework_id, task_id), "TASK_KILLED")
            case messages.Preempt(framework_id=framework_id, task_id=task_id):
                if (framework_id, task_id) in self.running():
                    self.preempted.append((task_id, self.world.master.now))
                    reason = "REASON_CONTAINER_PREEMPTED"
                    self.finish(
                        (framework_id, task_id), "TASK_KILLED", reason=reason, message=order.message
                    )
            case messages.ShutdownExecutor(framework_id=framework_id, executor_id=executor_id):
                if (framework_id, executor_id) in self.executors:
                    self.exit_executor((framework_id, executor_id))
            case messages.Drain():
                for key in self.running():
                    self.finish(key, "TASK_KILLED", reason="REASON_AGENT_DRAINING")
            case messages.Acknowledge():
                self._acknowledge((order.framework_id, order.task_id), order.uuid)
            case messages.ShutdownFramework(framework_id=framework_id):
                for held in (self.tasks, self.executors, self.updates):
                    for key in [key for key in held if key[0] == framework_id]:
                        del held[key]
                self.send(messages.FrameworkEnded(framework_id))
            case messages.ApplyOperation():
                self._apply(order)
            case messages.AcknowledgeOperation():
                self.operations.pop(order.uuid, None)
            case messages.Shutdown():
                self.crash()
                self.info = replace(self.info, id=None)

    def _launch(self, order):
        framework_id = order.framework.id
        self.frameworks[framework_id.value] = order.framework
        for info in order.tasks:
            executor_id = info.executor and info.executor.executor_id
            if executor_id and executor_id.value in order.new_executors:
                self.executors[framework_id.value, executor_id.value] = info.executor
            key = (framework_id.value, info.task_id.value)
            self.tasks[key] = mesos.Task(
                info.name,
                info.task_id,
                framework_id,
                self.info.id,
                "TASK_STAGING",
                executor_id,
                info.resources,
                user=info.command and info.command.user,
            )
            by_operator = bool(info.job and info.job.priority_by_operator)
            self.standings[key] = messages.TaskPriority(
                *key, info.priority or 0, info.gang_id, by_operator
            )
            crossed = executor_id and (key[0], executor_id.value) not in self.executors
            self.finish(key, "TASK_DROPPED" if crossed else "TASK_RUNNING")

    def _acknowledge(self, key, uuid):
        if (waiting := self.updates.get(key)) and waiting[0].uuid == uuid:
            if waiting.popleft().state in TERMINAL_TASK_STATES:
                del self.tasks[key], self.updates[key]
            self._repeat(key)

    def _apply(self, order):
        info = order.operation
        refused = self.refuses_resizes and info.type in RESIZES
        if not refused:
            self.total = conversion_of(info, self.total).applied_to(self.total)
        uuid = mesos.UUID(next(self.world.serials).to_bytes(16)) if info.id else None
        state = "OPERATION_FAILED" if refused else "OPERATION_FINISHED"
        status = mesos.OperationStatus(state, info.id, uuid=uuid, agent_id=self.info.id)
        if info.id:
            owner = mesos.FrameworkID(order.framework_id)
            self.operations[order.uuid] = mesos.Operation(
                info, status, mesos.UUID(order.uuid), owner
            )
        self.send(messages.OperationUpdate(order.uuid, status))


class ModelFramework:
    """It acknowledges everything, and holds `offers` until told to answer them."""

    def __init__(self, world, roles, capabilities, info):
        self.world, self.stream = world, None
        kinds = [{"type": kind} for kind in (*EVERYTHING, *capabilities)]
        defaults = {"user": "u", "name": "n", "failover_timeout": 1e6, "checkpoint": True}
        self.info = defaults | {"roles": list(roles), "capabilities": kinds} | info
        self.offers, self.events, self.statuses = {}, [], {}

    @property
    def id(self):
        return self.info["id"]["value"]

    @property
    def caller(self):
        """Only the queue authenticates. Any other framework is taken at its word."""
        is_queue = self.info.get("principal") == QUEUE_PRINCIPAL
        return ANYONE.acls.caller(QUEUE_PRINCIPAL) if is_queue else ANYONE

    def subscribe(self, **body):
        self.stream = Session(self.world, self, self.caller)
        self.offers.clear()
        call = decode(scheduler.Call.Subscribe, {"framework_info": self.info} | body)
        self.stream.subscribe(call)

    def disconnect(self):
        if self.stream:
            self.stream.hang_up()
        self.stream = None
        self.offers.clear()

    def receive(self, event):
        self.events.append(event)
        if event.subscribed:
            self.info["id"] = ident(event.subscribed.framework_id.value)
        elif event.offers:
            self.offers |= {offer.id.value: offer for offer in event.offers.offers}
        elif event.rescind:
            self.offers.pop(event.rescind.offer_id.value, None)
        elif event.update:
            status = self.statuses[event.update.status.task_id.value] = event.update.status
            if status.uuid:
                fields = plain(status)
                self._acknowledge("ACKNOWLEDGE", fields, "task_id", fields["uuid"])
        elif (update := event.update_operation_status) and update.status.uuid:
            fields = plain(update.status)
            self._acknowledge(
                "ACKNOWLEDGE_OPERATION_STATUS", fields, "operation_id", fields["uuid"]["value"]
            )

    def _acknowledge(self, kind, status, subject, uuid):
        if self.stream and self.stream.is_subscribed:
            self.send(kind, agent_id=status["agent_id"], uuid=uuid, **{subject: status[subject]})

    def send(self, kind, **body):
        """Make a call, and leave the world to be settled later."""
        call = decode(scheduler.Call, tagged(kind, **body) | {"framework_id": self.info["id"]})
        return raising(self.world.master.scheduler_call, self.stream, self.caller, call)

    def call(self, kind, **body):
        self.send(kind, **body)
        self.world.settle()

    def answer(self, offers, *operations, refuse=0):
        ids = [ident(offer.id.value) for offer in offers]
        for offer in offers:
            self.offers.pop(offer.id.value, None)
        filters = {"refuse_seconds": refuse}
        self.call("ACCEPT", offer_ids=ids, operations=list(operations), filters=filters)

    def request(self, *requests):
        self.call("REQUEST", requests=list(requests))

    def asks(self):
        return [event.preemption for event in self.events if event.preemption]

    def victims(self):
        """Those of the latest ask, by task id."""
        latest = self.asks()[-1]
        return {victim.task_id.value: victim for victim in (*latest.strict, *latest.negotiable)}

    def held(self, agent=None):
        return [o for o in self.offers.values() if agent is None or o.agent_id.value == agent.id]

    def amount(self, name, agent=None):
        return sum(from_wire(o.resources).scalars.get(name, 0) for o in self.held(agent)) / 1000

    def task(self, offer, resources, **fields):
        name = f"task{next(self.world.serials)}"
        command = {} if "executor" in fields else {"command": {"value": "work"}}
        placed = {"name": name, "task_id": ident(name), "agent_id": ident(offer.agent_id.value)}
        return placed | {"resources": resources} | command | fields

    def launch(self, count=1, agent=None, cpus=1, mem=64, refuse=0, **fields):
        """Launch on the offers of one agent, and return the tasks' ids."""
        first = self.held(agent)[0]
        offers = [offer for offer in self.held() if offer.agent_id == first.agent_id]
        tasks = [self.task(first, scalars(cpus=cpus, mem=mem), **fields) for _ in range(count)]
        self.answer(offers, launch(*tasks), refuse=refuse)
        names = [task["name"] for task in tasks]
        assert all(self.statuses[name].state == "TASK_RUNNING" for name in names), self.statuses
        return names


def want(cpus=1, mem=64, **fields):
    """A Request."""
    return {"resources": scalars(cpus=cpus, mem=mem)} | fields
