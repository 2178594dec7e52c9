"""Times preemption's rounds on a large, full cluster: `python -m benchmarks.preemption_round`.

Half of the roles use less than their guarantee, and each of those asks for one more task. The other
half use more than theirs. Tasks come in four sizes and three priorities.
"""

import gc
import json
import random
import statistics
import time

from benchmarks.measure import calibrate
from runrig._internal.resources import Resources
from runrig._internal.resources.text import parse_resources
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import FrameworkRole, Preferences, Requirements
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig._internal.scheduling.roles import Quota
from runrig._internal.scheduling.settings import AllocatorSettings, PreemptionSettings
from runrig.wire import mesos

AGENTS, ROLES, REPEATS = 5000, 200, 5
CPUS_OF_TASKS = (1,) * 12 + (2,) * 5 + (3,) * 2 + (4,)  # Twenty tasks fill an agent's 32 CPUs.


def size(cpus: int) -> Resources:
    return parse_resources(f"cpus:{cpus};mem:{2048 * cpus}").resources("*")


def full_cluster(chance: random.Random) -> tuple[Allocator, Preemptor, list[FrameworkRole]]:
    allocator = Allocator(AllocatorSettings(), "O")
    preemptor = Preemptor(allocator, PreemptionSettings(mode="on"))
    framework_roles = []
    for name in (f"role{number}" for number in range(ROLES)):
        allocator.set_roles(name, {name: Preferences(demand_driven=True)})
        framework_roles.append(allocator.subscribed(name)[name])
        allocator.unsuppress(framework_roles[-1])
    sizes = {cpus: size(cpus) for cpus in CPUS_OF_TASKS}
    total = parse_resources("cpus:32;mem:131072;disk:1000000;ports:[31000-32000]").resources("*")
    for number in range(AGENTS):
        agent = allocator.add_agent(f"agent{number}", mesos.AgentInfo(f"host{number}"), total)
        allocator.set_open(agent, True)
        for cpus in CPUS_OF_TASKS:
            framework_role, priority = (
                chance.choice(framework_roles),
                chance.choice((-1, 0, 0, 0, 1)),
            )
            allocator.allocate(
                framework_role.framework_id, framework_role.role.name, agent, sizes[cpus]
            )
            started_at = -chance.uniform(0, 86400)
            preemptor.workload.add_task(
                framework_role, "task", agent, sizes[cpus], started_at, priority=priority
            )
    for number, framework_role in enumerate(framework_roles):
        factor = 1.25 if number % 2 == 0 else 0.75
        consumed = {
            name: int(amount * factor) for name, amount in framework_role.role.consumed.items()
        }
        allocator.set_quota(framework_role.role.name, Quota(consumed, {}))
        preemptor.workload.buckets(framework_role.role)  # Real tasks arrive in order of age.
    return allocator, preemptor, framework_roles


def timed_round(allocator: Allocator, preemptor: Preemptor, now: float) -> float:
    while allocator.next_deadline() <= now:
        allocator.decide(now)
    start = time.perf_counter()
    preemptor.run_round(now)
    return 1000 * (time.perf_counter() - start)


def measure(seed: int) -> dict[str, float]:
    chance = random.Random(seed)
    allocator, preemptor, framework_roles = full_cluster(chance)
    gc.freeze()  # As the servers do.
    figures = {"no_demand_ms": timed_round(allocator, preemptor, 0)}
    for framework_role in framework_roles[1::2]:
        allocator.set_demand(framework_role, [(Requirements(size(2), priority=-1), 1000)], 1)
    figures["only_uncovered_demand_ms"] = timed_round(allocator, preemptor, 1)
    assert not preemptor.notices
    for framework_role in framework_roles[0::2]:
        allocator.set_demand(framework_role, [(Requirements(size(chance.randint(1, 8))), 1)], 2)
    figures["new_claims_ms"] = timed_round(allocator, preemptor, 2)
    victims = set(preemptor.notices)
    figures["standing_claims_ms"] = timed_round(allocator, preemptor, 3)
    assert set(preemptor.notices) == victims
    return figures | {"claims": len(list(allocator.earmarks)), "victims": len(victims)}


if __name__ == "__main__":
    runs = [measure(seed) for seed in range(REPEATS)]
    medians = {name: round(statistics.median(run[name] for run in runs), 2) for name in runs[0]}
    sizes = {"agents": AGENTS, "tasks": AGENTS * len(CPUS_OF_TASKS), "roles": ROLES}
    print(json.dumps(sizes | medians | {"calibration_cpu_s": round(calibrate(), 3)}, indent=2))
