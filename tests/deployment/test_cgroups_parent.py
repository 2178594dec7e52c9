"""The agent's unit relies on --cgroups_parent."""

from pathlib import Path

from runrig._internal.agent.host.cgroup_membership import UNIFIED
from runrig._internal.agent.isolators.cgroups.hierarchies import own_cgroups, path_within_mount
from runrig._internal.agent.isolators.cgroups.root import cgroup_at
from tests.containers.rig import Rig, needs
from tests.support.waiting import eventually


@needs()
def test_containers_are_kept_apart_from_the_agents_cgroup(cluster):
    own = own_cgroups(Path("/sys/fs/cgroup"))
    controller = "pids" if "pids" in own else UNIFIED
    parent = cgroup_at({controller: own[controller]}).child(f"tasks-{cluster.free_port()}")
    parent.create()
    try:
        path = path_within_mount(parent.tracker)
        rig = Rig(cluster, cgroups_parent=path)
        assert f":{path}/runrig-" in rig.output("cat /proc/self/cgroup")
        assert path not in Path(f"/proc/{rig.agent.process.pid}/cgroup").read_text()
    finally:
        cluster.close()
        eventually(parent.remove)
