"""The queue's part in leaving each free GPU its margin (`resources/gpus.py`).

The master makes no offer for a request that would take the margin. But it is the queue that picks
the task for an offer, and the one that it picks may not be the one that the offer was made for.
"""

from runrig._internal.queue.core.model.job import held_by
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.resources import Quantities, gpus, quantities


def binds(queue: QueueState, job_class: SchedulingClass) -> bool:
    """Return whether the class's tasks must leave the margin."""
    key, is_service = job_class.key, job_class.jobs[0].spec.service
    return queue.inventory.leaves_margin(
        key.shape, job_class.role, key.excluded_agents, is_service=is_service
    )


def exempt_classes(queue: QueueState, role: str) -> list[SchedulingClass]:
    """Return the role's classes without GPUs that could never start if they left the margin."""
    classes = queue.pending.by_role.get(role, {}).values()
    return [each for each in classes if not (each.key.shape.amounts.gpus or binds(queue, each))]


def has_gpus(queue: QueueState, agent_id: str) -> bool:
    agent = queue.inventory.agents.get(agent_id)
    return agent is not None and "gpus" in agent.total.scalars


def open_to(queue: QueueState, job_class: SchedulingClass, free: Quantities) -> Quantities:
    """Return how much of what is free on one agent the class may take."""
    if "gpus" in free and binds(queue, job_class):
        return quantities.excess(free, gpus.margin_for(free))
    return free


def would_take(queue: QueueState, job_class: SchedulingClass, agent_id: str) -> bool:
    """Return whether one more task of the class would take margin that it must leave there.

    The queue's own attempts count at once, unlike in `Agent.free`.
    """
    agent = queue.inventory.agents[agent_id]
    held = quantities.total(held_by(queue.runs_on.get(agent.id, {}).values()), agent.foreign)
    free = quantities.excess(agent.capacity(job_class.role), held)
    room = open_to(queue, job_class, free)
    return room is not free and not quantities.covers(room, job_class.key.shape.quantities)
