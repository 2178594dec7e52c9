"""Each of the operator's methods against a real master."""

import pytest
from msgspec.structs import replace

from runrig.client import Operator, Refused, scalars, totals
from runrig.wire import maintenance, mesos
from runrig.wire.master import Call
from runrig.wire.quota import QuotaConfig
from tests.client.reading import Reader
from tests.support.resources import volumes
from tests.support.transport import HOST
from tests.support.waiting import FOREVER, settles

Scalar = mesos.Value.Scalar


@pytest.fixture(params=[False, True], ids=["json", "protobuf"])
def operator(request, master):
    with Operator(master, protobuf=request.param) as operator:
        yield operator


@pytest.fixture
def agent_id(cluster, master):
    return mesos.AgentID(cluster.agent.id)


def disk(size):
    stack = (mesos.Resource.ReservationInfo("DYNAMIC", "dev"),)
    return replace(*scalars(disk=size), reservations=stack)


def volume(size):
    persistence = mesos.Resource.DiskInfo.Persistence("db")
    place = mesos.Volume(mode="RW", container_path="db")
    return replace(disk(size), disk=mesos.Resource.DiskInfo(persistence, place))


def test_reads_and_events_follow_a_framework(cluster, operator, agent_id):
    events = Reader(operator)
    events.wait("SUBSCRIBED")
    framework = cluster.framework()
    task = framework.start()
    assert events.wait("TASK_ADDED").task.task_id.value == task
    assert [agent.agent_info.id for agent in operator.agents().agents] == [agent_id]
    assert [each.task_id.value for each in operator.tasks().tasks] == [task]
    assert [each.task_id.value for each in operator.state().get_tasks.tasks] == [task]
    assert operator.metrics()["master/tasks_running"] == 1
    (listed,) = operator.frameworks().frameworks
    operator.teardown(listed.framework_info.id)
    assert events.wait("FRAMEWORK_REMOVED").framework_info.id.value == framework.id
    with pytest.raises(ValueError, match="events"):
        operator.call(Call("SUBSCRIBE"))


def test_weights_quota_and_accounts(operator):
    config = QuotaConfig("dev", {"cpus": Scalar(100)}, {"mem": Scalar(512)})
    with pytest.raises(Refused) as caught:
        operator.update_quota([config])
    assert caught.value.status == 400
    operator.update_quota([config], force=True)
    operator.update_weights({"dev": 2.5})
    assert (operator.quota(), operator.weights()) == ({"dev": config}, {"dev": 2.5})
    account = operator.accounts()["dev"]
    assert (account.weight, account.limits) == (2.5, config.limits)


def test_a_volume_from_reservation_to_release(cluster, operator, agent_id):
    operator.reserve(agent_id, [disk(300)])
    operator.create_volumes(agent_id, [volume(100)])
    with pytest.raises(Refused) as caught:
        operator.grow_volume(agent_id, volume(100), to=301)
    assert caught.value.status == 409
    operator.grow_volume(agent_id, volume(100), to=300)
    operator.shrink_volume(agent_id, volume(300), to=50)
    assert volumes(cluster.total()) == {"db": 50}
    operator.destroy_volumes(agent_id, [volume(50)])
    operator.unreserve(agent_id, [disk(300)])
    assert totals(operator.agents().agents[0].total_resources, reserved_for="*")["disk"] == 1024


def test_a_machine_goes_down_and_up(cluster, operator):
    machine = mesos.MachineID(cluster.agent.hostname, HOST)
    window = maintenance.Window(mesos.Unavailability(mesos.TimeInfo(2**62)), (machine,))
    operator.update_maintenance_schedule(maintenance.Schedule((window,)))
    assert operator.maintenance_schedule().windows == (window,)
    operator.start_maintenance([machine])
    assert operator.maintenance_status().down_machines == (machine,)
    operator.stop_maintenance([machine])
    assert operator.maintenance_status() == maintenance.ClusterStatus()


def test_an_agent_is_deactivated_drained_and_marked_gone(cluster, operator, agent_id, job):
    framework = cluster.framework()
    patient = {"grace_period": {"nanoseconds": FOREVER * 10**9}}
    task = framework.start(f"trap '' TERM; {job.command}", kill_policy=patient)
    assert job.alive()
    operator.deactivate_agent(agent_id)
    assert operator.agents().agents[0].deactivated
    operator.reactivate_agent(agent_id)
    assert not operator.agents().agents[0].deactivated
    operator.drain_agent(agent_id, max_grace_seconds=0.25)
    assert framework.status(task, "TASK_KILLED")["reason"] == "REASON_AGENT_DRAINING"
    operator.mark_agent_gone(agent_id)
    settles(lambda: operator.agents().agents, ())
