"""A machine: its disk, volumes and supervisor, and the agent's core in a simulated shell."""

import functools
from collections import deque

from runrig._internal.agent.core import effects, events, stored_state
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.context import AgentSettings
from runrig._internal.base.errors import StartupError
from runrig._internal.net.link import messages
from runrig._internal.resources import Resources, to_wire
from runrig._internal.simulation.faults.clock import Action, Alarm, Life
from runrig._internal.simulation.faults.disk import Disk, Writer
from runrig._internal.simulation.faults.masters import Masters
from runrig._internal.simulation.faults.network import Network
from runrig._internal.simulation.faults.promises import ONCE_ONLY, Promises
from runrig._internal.simulation.faults.sessions import AgentSession
from runrig._internal.simulation.faults.supervisor import ModelSupervisor
from runrig.wire import mesos

_RESTART_SECONDS = 1.0


class Machine:
    """A simulated machine, whose disk and supervisor outlast each process of its agent."""

    def __init__(
        self, network: Network, masters: Masters, promises: Promises, host: str, total: Resources
    ) -> None:
        self.network, self.masters, self.promises = network, masters, promises
        self.host, self.total = host, total
        self.disk = Disk()
        self.volumes: set[str | None] = set()  # Those whose data is there.
        self.supervisor = ModelSupervisor(network.clock, host, promises)
        self.task_ids: list[str] = []  # All that it was ever sent.
        self.agent = _AgentProcess(self)

    def crash(self, down_seconds: float, *, silently: bool = False) -> None:
        """End the agent's process, and start another after `down_seconds`."""
        if self.agent.life.is_alive:
            self.network.end_life(self.agent.life, silently=silently)
            self.supervisor.lose_agent()
            self.network.clock.after(down_seconds, self._start_agent)

    def reboot(self, down_seconds: float) -> None:
        self.crash(down_seconds, silently=True)
        self.supervisor.lose_everything()

    def _start_agent(self) -> None:
        self.network.clock.tell(self.host, "starts its agent")
        try:
            self.agent = _AgentProcess(self)
        except StartupError:
            self.network.clock.after(_RESTART_SECONDS, self._start_agent)


class _AgentProcess:
    """One life of an agent: the real core, with a shell that works on the simulated machine."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._clock = machine, machine.network.clock
        self.life = Life(self._clock, machine.host)
        self._writer = Writer(machine.disk, self.life)
        self.core = self._recover()
        self._alarm = Alarm(self.life, lambda: self.feed(events.Tick()))
        self._session = AgentSession(machine.network, machine.masters, self.life, self)
        self._events: deque[events.Event] = deque()
        self._busy_until = dict.fromkeys(("storage", "supervisor", "reports"), 0.0)
        machine.supervisor.on_report = lambda report: self._enqueue(
            "reports", lambda: self.feed(report)
        )
        self.feed(machine.supervisor.recovered())
        for pause in machine.supervisor.pauses():
            self.feed(pause)

    def _recover(self) -> Agent:
        machine = self._machine
        info = mesos.AgentInfo(machine.host, 5051, to_wire(machine.total))
        stored, writes = stored_state.reconfigure(
            stored_state.load(machine.disk.records), info, "equal"
        )
        if failure := machine.disk.write(self.life, writes):
            raise StartupError(failure)
        settings = AgentSettings(
            info=info,
            ip="192.0.2.1",
            endpoint=f"{machine.host}:5051",
            work_dir="/work",
            environment={},
            executor_registration_timeout=60,
            executor_shutdown_grace_period=2,
            max_completed_executors=0,
        )
        return Agent(settings, stored, self._clock.random.getrandbits)

    def feed(self, event: events.Event) -> None:
        self._events.append(event)
        if len(self._events) == 1:
            while self._events and self.life.is_alive:
                for effect in self.core.handle(self._events[0], self._clock.now, self._clock.now):
                    self._perform(effect)
                self._events.popleft()
            self._alarm.ring_by(self.core.next_deadline())

    def link_opened(self) -> None:
        self.feed(events.LinkOpened())

    def link_closed(self) -> None:
        self.feed(events.LinkClosed())

    def link_received(self, message: messages.ToAgent) -> None:
        machine = self._machine
        stories = machine.promises.tasks
        match message:
            case messages.LaunchTasks(tasks=tasks) | messages.LaunchGroup(tasks=tasks):
                for task in tasks:
                    self._note_launch(task, isinstance(message, messages.LaunchGroup))
            case messages.Kill(task_id=name) | messages.Preempt(task_id=name):
                stories[name].was_told_to_end = True
            case messages.Notice(task_id=name) if stories[name].is_of_job:
                stories[name].was_told_to_end = True
            case messages.Drain():
                for name in machine.task_ids:
                    stories[name].was_told_to_end = True
            case messages.Shutdown():
                for name in machine.task_ids:
                    stories[name].is_given_up = True
        self.feed(message)

    def _note_launch(self, task: mesos.TaskInfo, is_in_group: bool) -> None:
        """Record, for the checker, what is promised of a task."""
        machine = self._machine
        machine.task_ids.append(task.task_id.value)
        story = machine.promises.tasks[task.task_id.value]
        story.host, story.agent_id = machine.host, task.agent_id.value
        story.is_of_job, story.was_told_to_end = bool(task.job), is_in_group
        story.is_once_only = bool(task.command and task.command.value == ONCE_ONLY)
        if task.job and (limit := task.max_completion_time):
            lead = (
                task.job.notice_lead.nanoseconds if task.job.notice_lead else limit.nanoseconds / 3
            )
            story.unwarned_seconds = (limit.nanoseconds - (lead if task.notice_signal else 0)) / 1e9

    def _perform(self, effect: effects.Effect) -> None:
        supervisor = self._machine.supervisor
        match effect:
            case effects.Commit(writes, effect_id):
                self._writer.submit(
                    writes, lambda failure: self.feed(events.EffectDone(effect_id, failure))
                )
            case effects.StartProcess():
                self._enqueue("supervisor", lambda: supervisor.start(effect))
            case effects.SignalProcess(container_id, force):
                self._enqueue("supervisor", lambda: supervisor.signal(container_id, force))
            case effects.NotifyProcesses(container_id, number):
                self._enqueue("supervisor", lambda: supervisor.notify(container_id, number))
            case effects.RenewLease(until):
                self._enqueue("supervisor", lambda: supervisor.renew_lease(until))
            case effects.ResumeProcess(container_id):
                self._enqueue("supervisor", lambda: supervisor.resume(container_id))
            case effects.AskMasters(_, timeout):
                leadership = self._machine.masters.answer(self.life)
                delay = timeout if leadership == "unknown" else self._clock.random.uniform(0, 0.05)
                answer = events.MastersAnswered(leadership)
                self.life.after(delay, lambda: self.feed(answer))
            case effects.ForgetProcess(container_id):
                self._enqueue("supervisor", lambda: supervisor.forget(container_id))
            case effects.ChangeStorage():
                self._enqueue("storage", functools.partial(self._change_storage, effect))
            case effects.LinkVolumes(effect_id=effect_id):
                self.feed(events.EffectDone(effect_id))
            case effects.HangUp():
                self._session.hang_up()
            case effects.Stopped():
                self._machine.crash(1)  # Its service manager starts it again.
            case _ if isinstance(effect, messages.ToMaster):
                self._session.send(effect)

    def _enqueue(self, queue: str, action: Action) -> None:
        """Run an action after a short random delay, and after all earlier ones of its queue."""
        due = max(self._busy_until[queue], self._clock.now + self._clock.random.uniform(0, 0.03))
        self._busy_until[queue] = due
        self.life.at(due, action)

    def _change_storage(self, effect: effects.ChangeStorage) -> None:
        machine, failure = self._machine, None
        machine.volumes -= {volume.volume_id for volume in effect.erase}
        if self._clock.now < machine.disk.full_until and (effect.create or effect.resize):
            failure = "the disk is full"
        else:
            machine.volumes |= {volume.volume_id for volume in effect.create}
        self._enqueue("storage", lambda: self.feed(events.EffectDone(effect.effect_id, failure)))
