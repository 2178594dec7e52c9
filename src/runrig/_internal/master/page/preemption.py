"""Who is about to be preempted and for whom, and who has been."""

from runrig._internal.master.core.state.stats import PreemptedTask
from runrig._internal.master.core.views import ClusterView
from runrig._internal.master.core.work.evictions import Eviction
from runrig._internal.master.page import tasks
from runrig._internal.master.page.reading import ROWS, Reading, those
from runrig._internal.resources import quantities
from runrig._internal.server.api.documents import Document
from runrig.wire.states import TERMINAL_TASK_STATES


async def victims(reading: Reading) -> list[Eviction]:
    """The soonest first."""
    shown = await those(
        reading.cluster.evictions(observed_too=True),
        lambda eviction: reading.shows_task(eviction.task.framework.info, eviction.task.message),
    )
    return sorted(shown, key=lambda eviction: eviction.deadline)


async def view(reading: Reading) -> Document:
    cluster = reading.cluster
    kills = [
        k for k in reversed(cluster.stats.preempted) if reading.shows_task(k.framework, k.task)
    ]
    return {
        "victims": reading.page(
            await victims(reading), lambda eviction: _victim(reading, eviction)
        ),
        "kills": [_kill(reading, kill) for kill in kills[:ROWS]],
        "killed": cluster.stats.counters["tasks_preempted"],
        "work_lost": cluster.stats.work_lost,
    }


def _victim(reading: Reading, eviction: Eviction) -> Document:
    cluster, task = reading.cluster, eviction.task
    claimant = None if eviction.is_drain else cluster.claimant_of(task)
    return tasks.row(cluster, task.framework.info, task.message) | {
        "role": _role(reading, task.role),
        "claimant": _role(reading, claimant) if claimant else None,
        "reason": _reason(cluster, task.role, claimant) if claimant else eviction.reason,
        "is_drain": eviction.is_drain,
        "started_at": task.started_at,
        "deadline": eviction.deadline,
    }


def _reason(cluster: ClusterView, role: str, claimant: str) -> str:
    if claimant == role:
        return "A request of higher priority in its own role needs the room"
    claiming = cluster.ledger.roles.by_name.get(claimant)
    if claiming and any(quantities.excess(r.guarantees, r.consumed) for r in claiming.lineage):
        return "The claimant is below its guarantee, and no guarantee covers this task"
    return "The claimant is owed the room, and no guarantee covers this task"


def _kill(reading: Reading, kill: PreemptedTask) -> Document:
    framework = reading.cluster.frameworks.get(kill.task.framework_id.value)
    task = framework.tasks.get(kill.task.task_id.value) if framework else None
    return tasks.row(reading.cluster, kill.framework, kill.task) | {
        "role": _role(reading, kill.role),
        "claimant": _role(reading, kill.claimant),
        "at": kill.at,
        "seconds_run": kill.seconds_run,
        "ending": bool(task and task.kill and task.message.state not in TERMINAL_TASK_STATES),
    }


def _role(reading: Reading, name: str) -> str | None:
    return name if reading.view.role(name) else None
