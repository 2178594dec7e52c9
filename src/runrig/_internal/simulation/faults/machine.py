"""A machine: its disk, volumes and supervisor, and the agent's core in a simulated shell."""

import functools
from collections import deque

from runrig._internal.agent.core import effects, events, stored_state
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.context import AgentSettings
from runrig._internal.base.errors import StartupError
from runrig._internal.net.link import messages
from runrig._internal.resources import Resources, from_wire, to_wire
from runrig._internal.simulation.faults.clock import Action, Incarnation, VirtualAlarm
from runrig._internal.simulation.faults.disk import DiskWriter, SimulatedDisk
from runrig._internal.simulation.faults.masters import MasterGroup
from runrig._internal.simulation.faults.network import Network
from runrig._internal.simulation.faults.oracle import ONCE_ONLY, Oracle
from runrig._internal.simulation.faults.sessions import AgentSession
from runrig._internal.simulation.faults.supervisor import ModelSupervisor
from runrig.wire import mesos

_RESTART_SECONDS = 1.0


class Machine:
    """A simulated machine, whose disk and supervisor outlast each process of its agent."""

    def __init__(
        self, network: Network, masters: MasterGroup, oracle: Oracle, host: str, total: Resources
    ) -> None:
        self.network, self.masters, self.oracle = network, masters, oracle
        self.host, self.total = host, total
        self.disk = SimulatedDisk()
        self.volumes: set[str | None] = set()  # Those whose data is there.
        self.supervisor = ModelSupervisor(network.clock, host, oracle)
        self.task_ids: list[str] = []  # All that it was ever sent.
        self.job_tasks: dict[str, mesos.TaskInfo] = {}  # Those of them that are of jobs.
        self.agent = _AgentProcess(self)

    def crash(self, down_seconds: float, *, silently: bool = False) -> None:
        """End the agent's process, and start another after `down_seconds`."""
        if self.agent.incarnation.is_alive:
            self.network.terminate(self.agent.incarnation, silently=silently)
            self.supervisor.lose_agent()
            self.network.clock.after(down_seconds, self._start_agent)

    def reboot(self, down_seconds: float) -> None:
        self.crash(down_seconds, silently=True)
        self.supervisor.lose_everything()

    def _start_agent(self) -> None:
        self.network.clock.log(self.host, "starts its agent")
        try:
            self.agent = _AgentProcess(self)
        except StartupError:
            self.network.clock.after(_RESTART_SECONDS, self._start_agent)


class _AgentProcess:
    """One incarnation of an agent: the real core, in a shell on the simulated machine."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._clock = machine, machine.network.clock
        self.incarnation = Incarnation(self._clock, machine.host)
        self._writer = DiskWriter(machine.disk, self.incarnation)
        self.core = self._recover()
        self._alarm = VirtualAlarm(self.incarnation, lambda: self.feed(events.Tick()))
        self._session = AgentSession(machine.network, machine.masters, self.incarnation, self)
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
        if failure := machine.disk.write(self.incarnation, writes):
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
            while self._events and self.incarnation.is_alive:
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
        all_facts = machine.oracle.tasks
        match message:
            case messages.LaunchTasks(tasks=tasks) | messages.LaunchGroup(tasks=tasks):
                group = message.executor if isinstance(message, messages.LaunchGroup) else None
                for task in tasks:
                    self._note_launch(task, group)
            case messages.Kill(task_id=name) | messages.Preempt(task_id=name):
                all_facts[name].was_told_to_end = True
            case messages.Notice(task_id=name) if all_facts[name].is_of_job:
                all_facts[name].was_told_to_end = True
            case messages.Amend(amendment=amendment):
                self._note_limit(amendment.task_id.value, amendment.max_completion_time)
            case messages.Drain():
                for name in machine.task_ids:
                    all_facts[name].was_told_to_end = True
            case messages.Shutdown():
                for name in machine.task_ids:
                    all_facts[name].is_given_up = True
        self.feed(message)

    def _note_launch(self, task: mesos.TaskInfo, group: mesos.ExecutorInfo | None) -> None:
        """Record, for the checker, what is promised of a task."""
        machine = self._machine
        machine.task_ids.append(task.task_id.value)
        facts = machine.oracle.tasks[task.task_id.value]
        facts.host, facts.agent_id = machine.host, task.agent_id.value
        facts.is_of_job, facts.was_told_to_end = bool(task.job), bool(group)
        allocation = task.resources[0].allocation_info
        facts.role, facts.launched_at = (allocation and allocation.role) or "", self._clock.now
        facts.cpus = from_wire(task.resources).scalars["cpus"]
        facts.executor_cpus = from_wire(group.resources).scalars["cpus"] if group else 0
        facts.is_once_only = bool(task.command and task.command.value == ONCE_ONLY)
        if task.job:
            machine.job_tasks[task.task_id.value] = task
            self._note_limit(task.task_id.value, task.max_completion_time)

    def _note_limit(self, name: str, limit: mesos.DurationInfo | None) -> None:
        """Record from when a job's task may be warned or stopped, by any limit that it was sent."""
        task, facts = self._machine.job_tasks.get(name), self._machine.oracle.tasks[name]
        if task and task.job and limit:
            given = task.job.notice_lead
            lead = given.nanoseconds if given else limit.nanoseconds / 3
            unwarned = (limit.nanoseconds - (lead if task.notice_signal else 0)) / 1e9
            facts.unwarned_seconds = min(facts.unwarned_seconds, unwarned)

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
                leadership = self._machine.masters.answer(self.incarnation)
                delay = timeout if leadership == "unknown" else self._clock.random.uniform(0, 0.05)
                answer = events.MastersAnswered(leadership)
                self.incarnation.after(delay, lambda: self.feed(answer))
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
        self.incarnation.at(due, action)

    def _change_storage(self, effect: effects.ChangeStorage) -> None:
        machine, failure = self._machine, None
        machine.volumes -= {volume.volume_id for volume in effect.erase}
        if self._clock.now < machine.disk.full_until and (effect.create or effect.resize):
            failure = "the disk is full"
        else:
            machine.volumes |= {volume.volume_id for volume in effect.create}
        self._enqueue("storage", lambda: self.feed(events.EffectDone(effect.effect_id, failure)))
