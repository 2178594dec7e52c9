"""One run: a cluster at work is made to fail in many ways, then healed, and must finish."""

import functools
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.settings import Rate
from runrig._internal.resources.text import parse_resources
from runrig._internal.simulation.faults.checker import Checker, Violation
from runrig._internal.simulation.faults.clients import ModelFramework, ModelOperator
from runrig._internal.simulation.faults.clock import Clock
from runrig._internal.simulation.faults.injector import FaultInjector
from runrig._internal.simulation.faults.job_queue import QueueWorkload
from runrig._internal.simulation.faults.job_rules import JobRules
from runrig._internal.simulation.faults.machine import Machine
from runrig._internal.simulation.faults.masters import MasterGroup
from runrig._internal.simulation.faults.network import Network
from runrig._internal.simulation.faults.oracle import Oracle
from runrig._internal.simulation.faults.pipelines import PipelineWorkload
from runrig._internal.simulation.faults.usage_rule import UsageRule
from runrig.wire import mesos

_JOBS_PER_FRAMEWORK = 34
_QUEUED_JOBS = 12
_PIPELINE_CHANGES = 8
_JOB_CHANGES = 16
_OPERATOR_CALLS = 40
_FAULTY_SECONDS = 60
_SECONDS_TO_FINISH = 900
_CHECK_SECONDS = 2.0
_FRAMEWORKS: dict[str, tuple[bool, tuple[mesos.FrameworkCapabilityType, ...]]] = {
    "modern": (True, ("PARTITION_AWARE", "DEMAND_DRIVEN", "PREEMPTION_AWARE")),
    "aware": (True, ("PARTITION_AWARE",)),
    "classic": (True, ()),
    "volatile": (False, ()),
}


@dataclass(frozen=True)
class RunResult:
    """The counts of one run, and the invariant that it broke, if any."""

    seed: int
    agents: int
    tasks: int
    faults: Counter[str]
    violation: str | None


def run(seed: int, narrate: Callable[[str], None] | None = None) -> RunResult:
    """Simulate the run of this seed, which is always the same. `narrate` takes its log."""
    world, violation = SimulatedCluster(Clock(seed, narrate)), None
    try:
        world.run_with_faults()
        world.heal()
    except Violation as error:
        violation = str(error)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        violation = f"{error!r} in {place.name} ({Path(place.filename).name}:{place.lineno})"
        world.clock.log("crash", traceback.format_exc())
    finally:
        world.queue.storage.history.close()
    started = sum(facts.starts for facts in world.oracle.tasks.values())
    return RunResult(seed, len(world.machines), started, world.injector.counts, violation)


class SimulatedCluster:
    """A cluster with its clients, its faults and its checkers."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.oracle = oracle = Oracle()
        self.network = network = Network(clock)
        self.masters = masters = MasterGroup(network, _config(clock), is_lone=clock.chance(0.4))
        total = parse_resources("cpus:4;mem:1024;disk:256").resources("*")
        self.machines = [
            Machine(network, masters, oracle, f"host{number}", total)
            for number in range(clock.random.randint(5, 7))
        ]
        self.frameworks = [
            ModelFramework(network, masters, oracle, _framework_info(name)) for name in _FRAMEWORKS
        ]
        self.operator = ModelOperator(network, masters, oracle, list(_FRAMEWORKS))
        self.injector = FaultInjector(
            network, masters, self.machines, self.frameworks, self.operator
        )
        self.queue = queue = QueueWorkload(network, masters, oracle)
        self.injector.kinds |= {
            "queue crash": (2, lambda _, seconds: queue.crash(seconds / 3)),
            "queue crash at a write": (2, lambda _, seconds: queue.crash_at_a_write(seconds / 3)),
            "queue's disk full": (1, lambda _, seconds: queue.fill_disk(seconds)),
            "job cancelled": (1, lambda *_: queue.cancel_one()),
        }
        self.checker = Checker(masters, self.machines, oracle)
        self.job_rules = JobRules(masters, self.machines, oracle)
        self.pipeline = PipelineWorkload(clock, queue.core, self.machines, oracle)
        self.usage_rule = UsageRule(masters, self.machines, oracle)
        masters.on_elected.append(lambda _: self.checker.check_now())
        for machine in self.machines:
            machine.supervisor.on_start = functools.partial(self.checker.check_processes, machine)

    def run_with_faults(self) -> None:
        """Submit work and inject faults for a minute, checking the invariants throughout."""
        clock, random = self.clock, self.clock.random
        for framework in self.frameworks:
            for _ in range(_JOBS_PER_FRAMEWORK):
                submit = functools.partial(framework.submit, random.choice((1, 1, 1, 2)))
                clock.after(random.uniform(0, _FAULTY_SECONDS - 10), submit)
        for _ in range(_QUEUED_JOBS):
            clock.after(random.uniform(0, _FAULTY_SECONDS - 10), self.queue.submit)
        clock.after(random.uniform(0, 10), self.pipeline.submit)
        for _ in range(_PIPELINE_CHANGES):
            clock.after(random.uniform(10, _FAULTY_SECONDS), self.pipeline.meddle)
        for _ in range(_JOB_CHANGES):
            clock.after(random.uniform(0, _FAULTY_SECONDS), self.queue.changes.change_one)
        for _ in range(_OPERATOR_CALLS):
            clock.after(random.uniform(0, _FAULTY_SECONDS), self.operator.act)
        for _ in range(random.randint(12, 30)):
            clock.after(random.uniform(0, _FAULTY_SECONDS), self.injector.inject)
        self.network.is_unreliable = True
        for _ in range(int(_FAULTY_SECONDS / _CHECK_SECONDS)):
            clock.advance(_CHECK_SECONDS)
            self.checker.check_now()
            self.queue.check_now()
            self.pipeline.check_now()

    def heal(self) -> None:
        """Stop the faults, wait until all work is done, and check the final state."""
        self.network.is_unreliable = False
        for disk in (
            self.masters.disk,
            self.queue.disk,
            *(machine.disk for machine in self.machines),
        ):
            disk.on_next_write = None
        self.clock.log("world", "has no more faults")
        self.clock.advance(max(0, self.injector.ends_at - self.clock.now))
        for waited in range(0, _SECONDS_TO_FINISH, 5):
            if waited > _SECONDS_TO_FINISH / 2:
                agents = (machine.agent for machine in self.machines if machine.agent)
                self.operator.mark_abandoned_ids_gone({a.core.context.agent_id for a in agents})
            self.operator.reactivate_all()
            self.operator.give_up_idle_guarantees()
            self.clock.advance(5)
            if (unfinished_work := self._unfinished_work()) is None:
                self.clock.advance(2)  # For the last writes, which nothing waits for.
                removed = {f.info.name for f in self.frameworks if f.is_removed}
                self.checker.check_at_rest(removed)
                self.queue.check_at_rest()
                self.pipeline.check_now()
                self.usage_rule.check_at_rest(removed)  # Each has a role of its own name.
                return
            self.checker.check_now()
        raise Violation(f"no progress {_SECONDS_TO_FINISH} s after healing: {unfinished_work}")

    def _unfinished_work(self) -> str | None:
        """Return what has yet to finish, or None."""
        for framework in self.frameworks:
            if not framework.is_done:
                return (
                    f"{framework.info.name} has {len(framework.waiting)} jobs waiting"
                    f" and the tasks {[*framework.attempts]}"
                )
        return (
            self.queue.unfinished_work()
            or self.pipeline.unfinished_work()
            or self.checker.unfinished_work()
        )


def _config(clock: Clock) -> MasterConfig:
    choice = clock.random.choice
    return MasterConfig(
        registry="in_memory",
        agent_ping_timeout=2,
        max_agent_ping_timeouts=3,
        agent_reregister_timeout=choice((8, 20)),
        agent_removal_rate_limit=choice((None, None, Rate(1, 4))),
        offer_hold=5,
        preemption=choice(("on", "aware", "off")),
        preemption_grace=2,
        preemption_max_kill_grace=2,
    )


def _framework_info(name: str) -> mesos.FrameworkInfo:
    checkpoint, own = _FRAMEWORKS[name]
    capabilities = map(
        mesos.FrameworkInfo.Capability, ("MULTI_ROLE", "RESERVATION_REFINEMENT", *own)
    )
    return mesos.FrameworkInfo(
        "user",
        name,
        failover_timeout=3600,
        checkpoint=checkpoint,
        roles=(name,),
        capabilities=tuple(capabilities),
    )
