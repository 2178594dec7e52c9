"""What tasks really use, for readers: the answer to GET_USE, and the sums for the metrics."""

from collections import Counter, defaultdict

from runrig._internal.master.core.state.records import Task, is_queue
from runrig._internal.master.core.state.snapshots import MeasuredUse
from runrig._internal.master.core.views import AuthorizedCluster, ClusterView
from runrig._internal.resources import Quantities, quantities
from runrig._internal.resources.use import UseSum
from runrig._internal.scheduling.roles import Role
from runrig._internal.server.api.documents import Document, Rows
from runrig.wire.master import Response


def answer(view: AuthorizedCluster) -> Document:
    """Return the answer to GET_USE. The job queue's tasks are left out, since /jobs has them."""
    measured = view.cluster.use
    shown = [
        (task, task.resources.scalars, measured[task])
        for framework in view.frameworks()
        if not is_queue(framework.info)
        for task in framework.tasks.values()
        if task in measured and view.task(framework.info, task.message)
    ]
    return {"tasks": Rows(shown, _task)}


def _task(entry: tuple[Task, Quantities, MeasuredUse]) -> Response.GetUse.Task:
    task, held, measured = entry
    return Response.GetUse.Task(
        task.message.framework_id,
        task.message.task_id,
        task.message.agent_id,
        task.framework.info.name,
        task.owner,
        task.role,
        measured.use,
        quantities.to_scalars(held),
        measured.idle_gpus,
    )


def by_role(cluster: ClusterView) -> defaultdict[Role, UseSum]:
    """Return what each role uses with its sub-roles. The root's is the whole cluster's."""
    sums = defaultdict[Role, UseSum](UseSum)
    for name, own in cluster.use_by_role.items():
        for role in _with_ancestors(cluster, name):
            sums[role].include(own)
    return sums


def idle_gpus_by_role(cluster: ClusterView) -> Counter[Role]:
    """Return how many GPUs the flagged tasks hold, summed as in `by_role`."""
    gpus = Counter[Role]()
    for task, measured in cluster.idle_gpu_tasks.items():
        for role in _with_ancestors(cluster, task.role):
            gpus[role] += measured.gpus
    return gpus


def _with_ancestors(cluster: ClusterView, name: str) -> set[Role]:
    roles = cluster.ledger.roles
    return {*roles.nearest(name).lineage, roles.root}
