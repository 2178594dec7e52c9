"""Which metrics the master has, on its core."""

from runrig._internal.base.histogram import Histogram
from runrig._internal.master.api import metrics, prometheus
from tests.master.world import World, want


def samples(world):
    families = prometheus.families(world.cluster, Histogram())
    return {(f.name + end, *labels.values()): n for f in families for end, labels, n in f.samples}


def test_series_do_not_grow_with_the_cluster_and_keep_the_roles_that_matter():
    world = World()
    world.agent("cpus:4;mem:1024;" + ";".join(f"licence{n}:1" for n in range(20)))
    world.framework(*(f"idle{n}" for n in range(150)), suppressed=True)
    world.framework("busy").launch()
    world.framework("waiting", capabilities=["DEMAND_DRIVEN"]).request(want(cpus=9))
    before = samples(world)
    world.agent("cpus:4;mem:1024;other:1")
    world.framework(*(f"more{n}" for n in range(150)), suppressed=True)
    after = samples(world)
    assert len(after) == len(before) < 5000
    assert after["role_allocated", "busy", "cpus"] == 1
    assert after["role_demand", "waiting", "cpus"] == 9
    assert after["roles_omitted",] == 302 - prometheus.MOST_ROLES


def test_a_standby_says_only_that_it_does_not_lead():
    assert [(f.name, f.samples) for f in prometheus.families(None, Histogram())] == [
        ("leader", [("", {}, 0)])
    ]


def test_each_framework_has_mesoss_metrics_unless_they_are_turned_off():
    def published(**flags):
        world = World(**flags)
        agent, framework = world.agent(), world.framework("dev", name="my jobs/1")
        agent.finish((framework.id, framework.launch(2)[0]), "TASK_FAILED")
        world.settle()
        prefix = f"master/frameworks/my%20jobs%2F1/{framework.id}/"
        found = metrics.snapshot(world.cluster).items()
        return {name.removeprefix(prefix): n for name, n in found if name.startswith(prefix)}

    assert published(publish_per_framework_metrics=False) == {}
    expected = {
        "subscribed": 1,
        "calls/subscribe": 1,
        "calls/accept": 1,
        "calls/kill": 0,
        "events/update": 3,
        "offers/accepted": 1,
        "operations": 1,
        "operations/launch": 1,
        "tasks/active/task_running": 1,
        "tasks/active/task_staging": 0,
        "tasks/terminal/task_failed": 1,
        "roles/dev/suppressed": 0,
    }
    assert expected.items() <= published().items()
