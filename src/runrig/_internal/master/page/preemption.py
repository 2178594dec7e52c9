"""Who is about to be preempted and for whom, and who has been."""

from runrig._internal.master.core import asks
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.tallies import Kill
from runrig._internal.master.page import tasks
from runrig._internal.master.page.reading import ROWS, Reading, those
from runrig._internal.resources import quantities
from runrig._internal.server.api.documents import Document
from runrig.wire.states import TERMINAL_TASK_STATES


async def victims(reading: Reading) -> list[asks.Asked]:
    """The soonest first."""
    shown = await those(
        asks.present(reading.cluster, observed_too=True),
        lambda asked: reading.shows_task(asked.task.framework.info, asked.task.message),
    )
    return sorted(shown, key=lambda asked: asked.deadline)


async def view(reading: Reading) -> Document:
    cluster = reading.cluster
    kills = [k for k in reversed(cluster.tallies.kills) if reading.shows_task(k.framework, k.task)]
    return {
        "victims": reading.page(await victims(reading), lambda asked: _victim(reading, asked)),
        "kills": [_kill(reading, kill) for kill in kills[:ROWS]],
        "killed": cluster.counters["tasks_preempted"],
        "work_lost": cluster.tallies.work_lost,
    }


def _victim(reading: Reading, asked: asks.Asked) -> Document:
    cluster, task = reading.cluster, asked.task
    ask = cluster.preemptor.notices.get(task.part.work) if task.part and not asked.strict else None
    return tasks.row(cluster, task.framework.info, task.message) | {
        "role": _role(reading, task.role),
        "claimant": _role(reading, ask.claimant) if ask else None,
        "reason": _reason(cluster, task.role, ask.claimant) if ask else asked.reason,
        "is_drain": asked.strict,
        "started_at": task.started_at,
        "deadline": asked.deadline,
    }


def _reason(cluster: Cluster, role: str, claimant: str) -> str:
    if claimant == role:
        return "A request of higher priority in its own role needs the room"
    claiming = cluster.allocator.ledger.roles.by_name.get(claimant)
    if claiming and any(quantities.excess(r.guarantees, r.consumed) for r in claiming.lineage):
        return "The claimant is below its guarantee, and no guarantee covers this task"
    return "The claimant is owed the room, and no guarantee covers this task"


def _kill(reading: Reading, kill: Kill) -> Document:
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
    return name if reading.sight.role(name) else None
