"""An agent's core under a hand-driven clock, with a store in a dict."""

import itertools
from random import Random

import msgspec
from msgspec.structs import replace

from runrig._internal.agent.core import effects, events, stored_state
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.context import AgentSettings
from runrig._internal.net.link import messages
from runrig._internal.resources import to_wire
from runrig._internal.resources.text import parse_resources
from runrig.wire import executor, mesos
from tests.support import builders
from tests.support.builders import ident

AGENT_ID, FRAMEWORK_ID = "agent", "framework"
REGISTERED = messages.Registered(AGENT_ID, mesos.MasterInfo("master", 0, 5050), 90)
_uuids = itertools.count(1)


def agent_info(resources="cpus:4;mem:1024;disk(dev):1024", **fields):
    return mesos.AgentInfo("host", 5051, to_wire(parse_resources(resources).resources()), **fields)


def framework_info(*capabilities):
    kinds = tuple(map(mesos.FrameworkInfo.Capability, capabilities))
    return mesos.FrameworkInfo("alice", "test", mesos.FrameworkID(FRAMEWORK_ID), capabilities=kinds)


def task_info(task_id, command="work", **fields):
    info = builders.task_info(AGENT_ID, command, task_id=task_id, **fields)
    info["resources"] = [r | {"allocation_info": {"role": "dev"}} for r in info["resources"]]
    return msgspec.convert(info, mesos.TaskInfo)


def executor_task(task_id, **fields):
    info = {
        "executor_id": ident("worker"),
        "framework_id": ident(FRAMEWORK_ID),
        "command": {"value": "serve"},
        "resources": [builders.scalar("cpus", 1, allocation_info={"role": "dev"})],
    }
    return task_info(task_id, None, executor=info, **fields)


def grace(seconds):
    return mesos.KillPolicy(mesos.DurationInfo(int(seconds * 1e9)))


def status(task_id, state, **fields):
    fields = {"uuid": next(_uuids).to_bytes(16)} | fields
    return mesos.TaskStatus(mesos.TaskID(task_id), state, **fields)


class Rig:
    """Effects gather in `effects` until a test takes them."""

    def __init__(
        self,
        *capabilities,
        store=None,
        reports=(),
        checkpoint=None,
        epoch=1e9,
        strict=True,
        seed=0,
        listed_masters=1,
    ):
        self.framework = replace(framework_info(*capabilities), checkpoint=checkpoint)
        self.epoch, self.seed, self.bookkeeping = epoch, seed, []
        self.now, self.effects, self.store = 0.0, [], dict(store or {})
        memory, writes = stored_state.reconfigure(
            stored_state.load(self.store, strict), agent_info(), "additive"
        )
        self.write(writes)
        settings = AgentSettings(
            info=agent_info(),
            ip="127.0.0.1",
            endpoint="127.0.0.1:5051",
            work_dir="/work",
            environment={},
            executor_registration_timeout=60,
            executor_shutdown_grace_period=5,
            max_completed_executors=3,
            listed_masters=listed_masters,
        )
        self.core = Agent(settings, memory, Random(seed).getrandbits)
        self.feed(events.ContainersRecovered(tuple(reports)))
        self.first_register = self.connect()
        self.commit()

    def feed(self, *happenings):
        for event in happenings:
            for effect in self.core.handle(event, self.now, self.epoch + self.now):
                is_quiet = isinstance(effect, effects.ForgetProcess | effects.UpdateContainer)
                (self.bookkeeping if is_quiet else self.effects).append(effect)

    def wait(self, seconds):
        end = self.now + seconds
        while self.core.next_deadline() <= end:
            self.now = self.core.next_deadline()
            self.feed(events.Tick())
        self.now = end

    def take(self, kind):
        taken = [effect for effect in self.effects if isinstance(effect, kind)]
        self.effects = [effect for effect in self.effects if not isinstance(effect, kind)]
        return taken

    def connect(self):
        self.feed(events.LinkClosed(), events.LinkOpened())
        (register,) = self.take(messages.Register)
        self.feed(REGISTERED)
        return register

    def write(self, writes):
        merged = self.store | dict(writes)
        self.store = {key: value for key, value in merged.items() if value is not None}

    def commit(self, failure=None):
        """Answer those that are under way, and return how many."""
        commits = self.take(effects.Commit)
        for commit in commits:
            self.write({} if failure else commit.writes)
            self.feed(events.EffectDone(commit.effect_id, failure))
        return len(commits)

    def launch(self, *tasks, new_executors=()):
        """Return the container that this starts, if any."""
        self.feed(messages.LaunchTasks(self.framework, tasks, new_executors))
        return next((start.container_id for start in self.take(effects.StartProcess)), None)

    def run(self, task_id, **fields):
        container = self.launch(task_info(task_id, **fields))
        self.feed(events.ProcessStarted(container, 100))
        assert self.states() == ["TASK_STARTING", "TASK_RUNNING"]
        return container

    def statuses(self):
        """Acknowledge until nothing more comes, and return each status once."""
        seen = {}
        while updates := self.take(messages.StatusUpdate):
            for item in (update.status for update in updates):
                seen[item.uuid] = item
                self.feed(messages.Acknowledge(FRAMEWORK_ID, item.task_id.value, item.uuid or b""))
        return list(seen.values())

    def states(self):
        return [item.state for item in self.statuses()]

    def outcomes(self):
        return [(item.state, item.reason) for item in self.statuses()]

    def signals(self):
        return ["KILL" if signal.force else "TERM" for signal in self.take(effects.SignalProcess)]

    def call(self, kind, **body):
        identity = mesos.ExecutorID("worker"), mesos.FrameworkID(FRAMEWORK_ID)
        bodies = {kind.lower(): getattr(executor.Call, kind.title())(**body)}
        call = executor.Call(*identity, kind, **bodies)
        self.feed(events.ExecutorCalled(self.core.admit(call), call))

    def executor_events(self):
        return [effect.event for effect in self.take(effects.SendToExecutor)]

    def run_executor(self, task_id="first"):
        container = self.launch(executor_task(task_id), new_executors=("worker",))
        self.feed(events.ProcessStarted(container, 100))
        self.call("SUBSCRIBE")
        self.call("UPDATE", status=status(task_id, "TASK_RUNNING"))
        assert self.states() == ["TASK_RUNNING"]
        self.executor_events()
        return container

    def is_empty(self):
        """Whether nothing is left of any task, not even a timer."""
        core = self.core
        return not (core.frameworks or core.running) and core.next_deadline() == float("inf")
