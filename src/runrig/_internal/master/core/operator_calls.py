"""The operator's calls that change something. Each is answered once the change is on disk."""

from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.master.core import (
    agent_removal,
    drains,
    frameworks,
    maintenance,
    operations,
    shares,
)
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.records import Answer
from runrig.wire import mesos
from runrig.wire.master import Call

Operation = mesos.Offer.Operation

ON_AN_AGENT = frozenset(
    {
        "RESERVE_RESOURCES",
        "UNRESERVE_RESOURCES",
        "CREATE_VOLUMES",
        "DESTROY_VOLUMES",
        "GROW_VOLUME",
        "SHRINK_VOLUME",
    }
)


def change_agent(cluster: Cluster, call: Call, answer: Answer) -> None:
    field = str(call.type).lower()
    body = required(getattr(call, field), field)
    match body:
        case Call.ReserveResources(source=source, resources=resources):
            if any(resource.allocation_info for resource in resources):
                raise Refusal("resources: an operator's reservation must have no allocation_info")
            operation = Operation("RESERVE", reserve=Operation.Reserve(source, resources))
        case Call.UnreserveResources(resources=resources):
            operation = Operation("UNRESERVE", unreserve=Operation.Unreserve(resources))
        case Call.CreateVolumes(volumes=volumes, ownership=ownership):
            operation = Operation("CREATE", create=Operation.Create(volumes, ownership))
        case Call.DestroyVolumes(volumes=volumes):
            operation = Operation("DESTROY", destroy=Operation.Destroy(volumes))
        case Call.GrowVolume(volume=volume, addition=addition, target=target):
            operation = Operation(
                "GROW_VOLUME", grow_volume=Operation.GrowVolume(volume, addition, target)
            )
        case Call.ShrinkVolume(volume=volume, subtract=subtract, target=target):
            shrink = Operation.ShrinkVolume(volume, subtract, target)
            operation = Operation("SHRINK_VOLUME", shrink_volume=shrink)
    agent_id = required(body.agent_id, f"{field}.agent_id")
    operations.apply_for_operator(cluster, agent_id.value, operation, answer)


def change_registry(cluster: Cluster, call: Call, answer: Answer) -> None:
    field = str(call.type).lower()
    match required(getattr(call, field), field):
        case Call.UpdateWeights(weight_infos=infos):
            shares.update_weights(cluster, infos, answer)
        case Call.UpdateQuota(quota_configs=configs, force=force):
            shares.update_quota(cluster, configs, bool(force), answer)
        case Call.SetQuota(quota_request=request):
            shares.set_quota(cluster, request, answer)
        case Call.RemoveQuota(role=role):
            shares.remove_quota(cluster, role, answer)
        case Call.UpdateMaintenanceSchedule(schedule=schedule):
            maintenance.update_schedule(cluster, schedule, answer)
        case Call.StartMaintenance(machines=machines):
            maintenance.start(cluster, machines, answer)
        case Call.StopMaintenance(machines=machines):
            maintenance.stop(cluster, machines, answer)
        case Call.DrainAgent() as drain:
            drains.drain(cluster, drain, answer)
        case Call.DeactivateAgent() as deactivation:
            drains.deactivate(cluster, deactivation, answer)
        case Call.ReactivateAgent(agent_id=agent_id):
            drains.reactivate(cluster, agent_id.value, answer)
        case Call.MarkAgentGone(agent_id=agent_id):
            agent_removal.mark_gone(cluster, agent_id.value, answer)
        case Call.Teardown(framework_id=framework_id):
            if (framework := cluster.frameworks.get(framework_id.value)) is None:
                raise Refusal(f"framework_id: no framework has the id {framework_id.value!r}")
            frameworks.remove(cluster, framework, answer)
        case _:
            raise Refusal(f"{call.type} is not supported", ErrorCode.UNSUPPORTED)
