"""Small clusters in which a guarantee has been lent."""

from tests.master.world import World

AWARE, DRIVEN = "PREEMPTION_AWARE", "DEMAND_DRIVEN"
GRACE = 15


def lending(agents=1, resources="cpus:4;mem:1024", guarantees=None, **flags):
    """Return a world with preemption on. `guarantees` are in CPUs; by default "owner" has 4."""
    world = World(**{"preemption": "on", "preemption_round_limit": 1.0} | flags)
    for _ in range(agents):
        world.agent(resources)
    for role, cpus in ({"owner": 4} if guarantees is None else guarantees).items():
        world.quota(role, {"cpus": cpus})
    return world


def driven(world, role, *requests, **options):
    framework = world.framework(role, capabilities=[AWARE, DRIVEN], **options)
    framework.request(*requests)
    return framework


def run(framework, count=1, agent=None, cpus=1, **fields):
    """Ask for room and start tasks in it, a second apart. Return their ids, oldest first."""
    tasks = []
    for _ in range(count):
        pin = {"agent_id": {"value": agent.id}} if agent else {}
        size = [
            {"name": n, "type": "SCALAR", "scalar": {"value": v}}
            for n, v in (("cpus", cpus), ("mem", 128))
        ]
        framework.request({"resources": size} | pin)
        tasks += framework.launch(cpus=cpus, **fields)
        framework.world.advance(1)
    return tasks


def borrower(world, count=4, role="guest", **fields):
    framework = driven(world, role)
    return framework, run(framework, count, **fields)
