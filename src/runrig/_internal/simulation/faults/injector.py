"""The faults that a run can suffer. Each ends by itself, after a random time."""

from collections import Counter
from collections.abc import Callable

from runrig._internal.simulation.faults.clients import ModelFramework, ModelOperator
from runrig._internal.simulation.faults.disk import SimulatedDisk
from runrig._internal.simulation.faults.machine import Machine
from runrig._internal.simulation.faults.masters import MasterGroup
from runrig._internal.simulation.faults.network import Network

_LINGERING_SECONDS = 3.0
_LONG_SECONDS = (8, 35)  # Enough for a lease to run out, and as a rule for the queue to give up.


class FaultInjector:
    """Chooses faults at random, by weight, and applies them. `ends_at` is when the last is over."""

    def __init__(
        self,
        network: Network,
        masters: MasterGroup,
        machines: list[Machine],
        frameworks: list[ModelFramework],
        operator: ModelOperator,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.ends_at = 0.0
        self._network, self._masters = network, masters
        self._machines, self._frameworks = machines, frameworks
        self._clock, self._choice = network.clock, network.clock.random.choice
        # Each has a weight, and takes a machine and how long the fault lasts.
        self.kinds: dict[str, tuple[float, Callable[[Machine, float], None]]] = {
            "master crash": (3, self._crash_master),
            "master deposed": (
                1.5,
                lambda _, seconds: masters.depose(seconds / 3, _LINGERING_SECONDS),
            ),
            "master paused": (0.5, lambda _, seconds: masters.leader.incarnation.pause(seconds)),
            "agent crash": (5, Machine.crash),
            "crash at a write": (4, self._crash_at_a_write),
            "agent paused": (1, lambda machine, seconds: machine.agent.incarnation.pause(seconds)),
            "reboot": (1, Machine.reboot),
            "supervisor killed": (1, lambda machine, _: machine.supervisor.be_killed()),
            "partition": (3, self._partition),
            "connections lost": (3, lambda machine, _: self._sever(self._any_host(machine))),
            "disk full": (3, self._fill_disk),
            "disk slow": (2, self._slow_disk),
            "agent stopped for long": (1, lambda machine, _: machine.crash(self._long_outage())),
            "agent paused for long": (
                1,
                lambda machine, _: machine.agent.incarnation.pause(self._long_outage()),
            ),
            "agent cut off for long": (
                1,
                lambda machine, _: self._cut(machine.host, self._long_outage()),
            ),
            "no leader for long": (0.7, lambda *_: masters.go_without_leader(self._long_outage())),
            "task killed": (1.5, lambda *_: self._choice(frameworks).kill_one()),
            "agent marked gone": (0.4, lambda *_: operator.mark_one_gone()),
            "framework torn down": (0.2, lambda *_: operator.tear_down(frameworks[-1].info.id)),
        }

    def inject(self) -> None:
        """Apply one fault now."""
        random = self._clock.random
        (kind,) = random.choices(list(self.kinds), [weight for weight, _ in self.kinds.values()])
        machine, seconds = (
            self._choice(self._machines),
            self._choice((0.3, 3, 15)) * random.random(),
        )
        self._clock.log("fault", kind, f"({machine.host}, {seconds:.1f} s)")
        self.counts[kind] += 1
        self.ends_at = max(self.ends_at, self._clock.now + seconds + _LINGERING_SECONDS)
        self.kinds[kind][1](machine, seconds)

    def _long_outage(self) -> float:
        """Return the length of a fault that outlasts a lease."""
        seconds = self._clock.random.uniform(*_LONG_SECONDS)
        self._clock.log("fault", f"lasts {seconds:.1f} s")
        self.ends_at = max(self.ends_at, self._clock.now + seconds)
        return seconds

    def _crash_master(self, _: Machine, seconds: float) -> None:
        self._masters.crash(seconds / 3, silently=self._clock.chance(0.3))

    def _crash_at_a_write(self, machine: Machine, seconds: float) -> None:
        """Crash just after the next write. Chance would seldom hit the gap before its answer."""
        if self._clock.chance(0.3):
            self._masters.disk.on_next_write = lambda: self._masters.crash(seconds / 3)
        else:
            machine.disk.on_next_write = lambda: machine.crash(seconds)

    def _partition(self, machine: Machine, seconds: float) -> None:
        self._cut(self._any_host(machine), seconds)

    def _cut(self, host: str, seconds: float) -> None:
        """Cut the host off for a while, and perhaps break its connections too."""
        network = self._network
        network.cut_until[host] = until = max(network.cut_until[host], self._clock.now + seconds)
        for machine in self._machines if host == self._masters.leader.incarnation.host else ():
            network.note_trouble(machine.host, until)
        if self._clock.chance(0.5):
            self._sever(host)

    def _sever(self, host: str) -> None:
        for end in self._network.ends_on(host):
            end.sever()

    def _any_host(self, machine: Machine) -> str:
        others = (
            self._masters.leader.incarnation.host,
            self._choice(self._frameworks).incarnation.host,
        )
        host = self._choice((machine.host, machine.host, *others))
        self._clock.log("fault", "strikes", host)
        return host

    def _fill_disk(self, machine: Machine, seconds: float) -> None:
        disk = self._any_disk(machine)
        disk.full_until = max(disk.full_until, self._clock.now + seconds)

    def _slow_disk(self, machine: Machine, seconds: float) -> None:
        disk = self._any_disk(machine)
        disk.slow_until = max(disk.slow_until, self._clock.now + seconds)

    def _any_disk(self, machine: Machine) -> SimulatedDisk:
        return self._choice((machine.disk, self._masters.disk))
