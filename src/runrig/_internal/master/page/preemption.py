"""Who is about to be preempted and for whom, and who has been."""

from runrig._internal.master.core.state.snapshots import Eviction
from runrig._internal.master.core.state.stats import PreemptedTask
from runrig._internal.master.core.views import ClusterView
from runrig._internal.master.page import tasks
from runrig._internal.master.page.query import ROWS, PageQuery, filter_in_batches
from runrig._internal.resources import quantities
from runrig._internal.server.api.documents import Document
from runrig.wire.states import TERMINAL_TASK_STATES


async def victims(query: PageQuery) -> list[Eviction]:
    """Return the evictions that the caller may see, the soonest first."""
    shown = await filter_in_batches(
        query.cluster.evictions(observed_too=True),
        lambda eviction: query.view.shows_task(eviction.task.framework.info, eviction.task.message),
    )
    return sorted(shown, key=lambda eviction: eviction.deadline)


async def view(query: PageQuery) -> Document:
    """Return the present victims, and the tasks that were preempted last."""
    cluster = query.cluster
    kills = [
        k for k in reversed(cluster.stats.preempted) if query.view.shows_task(k.framework, k.task)
    ]
    return {
        "victims": query.paginate(await victims(query), lambda eviction: _victim(query, eviction)),
        "kills": [_kill(query, kill) for kill in kills[:ROWS]],
        "killed": cluster.stats.counters["tasks_preempted"],
        "work_lost": cluster.stats.work_lost,
    }


def _victim(query: PageQuery, eviction: Eviction) -> Document:
    cluster, task = query.cluster, eviction.task
    claimant = None if eviction.is_drain else cluster.claimant_of(task)
    return tasks.row(cluster, task.framework.info, task.message) | {
        "role": _role(query, task.role),
        "claimant": _role(query, claimant) if claimant else None,
        "reason": _reason(cluster, task.role, claimant) if claimant else eviction.reason,
        "is_drain": eviction.is_drain,
        "started_at": task.started_at,
        "deadline": eviction.deadline,
    }


def _reason(cluster: ClusterView, role: str, claimant: str) -> str:
    """Return why a task of `role` is preempted for `claimant`."""
    if claimant == role:
        return "A request of higher priority in its own role needs the room"
    claiming = cluster.ledger.roles.by_name.get(claimant)
    if claiming and any(quantities.excess(r.guarantees, r.consumed) for r in claiming.lineage):
        return "The claimant is below its guarantee, and no guarantee covers this task"
    return "The claimant is owed the room, and no guarantee covers this task"


def _kill(query: PageQuery, kill: PreemptedTask) -> Document:
    framework = query.cluster.frameworks.get(kill.task.framework_id.value)
    task = framework.tasks.get(kill.task.task_id.value) if framework else None
    return tasks.row(query.cluster, kill.framework, kill.task) | {
        "role": _role(query, kill.role),
        "claimant": _role(query, kill.claimant),
        "at": kill.at,
        "seconds_run": kill.seconds_run,
        "ending": bool(task and task.kill and task.message.state not in TERMINAL_TASK_STATES),
    }


def _role(query: PageQuery, name: str) -> str | None:
    """Return a role's name, or None if the caller may not see it."""
    return name if query.view.role(name) else None
