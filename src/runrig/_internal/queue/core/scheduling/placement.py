"""Filling offers with the tasks that are first in line."""

import functools
from itertools import islice

import msgspec

from runrig._internal.queue.core.execution import agent_health, attempts, lifecycle, outcomes
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.records import Attempt
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling import backfill, demand, ports
from runrig._internal.queue.core.scheduling.pool import Pool
from runrig._internal.queue.core.spec.task_info import output_paths, task_info
from runrig.wire import mesos
from runrig.wire.scheduler import Call

_HELD_FILTER_SECONDS = 1.0  # Meanwhile the master tries the role's other requests there.
# In one ACCEPT, which would be refused whole if it were too large. The rest is offered again.
_MOST_LAUNCH_BYTES = 2**20


def use_offers(queue: QueueState) -> None:
    """Every offer is answered, so that nothing waits in the queue's hands."""
    grouped: dict[str, dict[str, list[mesos.Offer]]] = {}
    for offer in queue.connection.offers.values():
        role = (offer.allocation_info.role if offer.allocation_info else None) or "*"
        grouped.setdefault(role, {}).setdefault(offer.agent_id.value, []).append(offer)
    queue.connection.offers.clear()
    for role, by_agent in grouped.items():
        placer = _Placer(queue, role, [Pool(offers) for offers in by_agent.values()])
        while placer.start_next():
            pass
        placer.answer()


def _accept(
    queue: QueueState, offers: tuple[mesos.OfferID, ...], tasks: list[mesos.TaskInfo]
) -> None:
    """The attempts are stored now. One that was stopped meanwhile is never launched."""
    wanted = []
    for info in tasks:
        if (run := queue.runs.get(info.task_id.value)) and not run.attempt.stop:
            wanted.append(info)
            continue
        queue.connection.demand = None
        if run:
            run.attempt.never_ran = True
            ending = outcomes.result_of(mesos.TaskStatus(info.task_id, "TASK_KILLED"), run.attempt)
            attempts.end(queue, run, ending, queue.now, None)
    launch = mesos.Offer.Operation("LAUNCH", launch=mesos.Offer.Operation.Launch(tuple(wanted)))
    accept = Call.Accept(offers, (launch,) if wanted else (), mesos.Filters(0))
    queue.effects.calls.append(Call(type="ACCEPT", accept=accept))


class _Placer:
    def __init__(self, queue: QueueState, role: str, pools: list[Pool]) -> None:
        self._queue, self._role, self._pools = queue, role, pools
        self._open = dict.fromkeys(pools)  # Those with something left.
        self._passed: dict[
            SchedulingClass, None
        ] = {}  # Pools only shrink, so these will never fit.
        self._holds: list[backfill.BackfillReservation] = []
        self._undecided: list[
            SchedulingClass
        ] = []  # Passed lanes whose holds have not been needed yet.
        self._held: set[Pool] = set()

    def start_next(self) -> bool:
        queue = self._queue
        lanes = queue.pending.in_order(self._role, queue.inventory.capacity) if self._open else []
        for lane in lanes:
            if lane not in self._passed:
                if pools := self._places_for(lane):
                    self._start(lane, pools)
                    return True
                self._passed[lane] = None
                self._undecided.append(lane)
        return False

    def answer(self) -> None:
        for pool in self._pools:
            ids = tuple(offer.id for offer in pool.offers)
            if pool.tasks:
                self._queue.journal.then(functools.partial(_accept, self._queue, ids, pool.tasks))
            else:
                filters = mesos.Filters(_HELD_FILTER_SECONDS if pool in self._held else 0)
                decline = Call(type="DECLINE", decline=Call.Decline(ids, filters))
                self._queue.effects.calls.append(decline)

    def _places_for(self, lane: SchedulingClass) -> list[Pool]:
        shape = lane.kind.shape
        allowed = (pool for pool in self._open if pool.agent_id not in lane.kind.avoided)
        fitting = (pool for pool in allowed if pool.fits(shape, lane.ports))
        pools = list(islice((pool for pool in fitting if self._is_unheld(pool, lane)), shape.width))
        return pools if len(pools) == shape.width else []

    def _is_unheld(self, pool: Pool, lane: SchedulingClass) -> bool:
        while self._undecided and len(self._holds) < backfill.MOST_HOLDS:
            if hold := backfill.hold_for(self._queue, self._undecided.pop(0)):
                self._holds.append(hold)
        if all(hold.allows(lane, pool.agent_id, self._queue.now) for hold in self._holds):
            return True
        self._held.add(pool)
        return False

    def _start(self, lane: SchedulingClass, pools: list[Pool]) -> None:
        queue, job, shape = self._queue, lane.jobs[0], lane.kind.shape
        if job.tasks and len(queue.inventory.able(shape, lane.role)) > 1:
            agent_id = pools[0].agent_id
            group = job.next_group(agent_id, is_failing=agent_id in queue.exclusions.failing(job))
        else:
            group = job.next_group()
        number = attempts.next_number(queue, job, group)
        used_ports = (*lane.ports, ports.for_rendezvous(queue)) if shape.nodes else lane.ports
        for index, pool in zip(group, pools, strict=True):
            attempt = Attempt(
                number,
                queue.meta.framework_id,
                pool.agent_id,
                pool.host,
                lane.role,
                shape.amounts,
                queue.now,
                lane.kind.seconds,
                used_ports,
                in_job_directory=True,
                paths=output_paths(job, index, number),
            )
            attempts.begin(queue, run := Run(job, index, attempt))
            resources = pool.take(shape, lane.ports)
            pool.tasks.append(task_info(run, resources, pools))
            pool.launch_bytes += len(msgspec.msgpack.encode(pool.tasks[-1]))
            if not pool.free.cpus or pool.launch_bytes > _MOST_LAUNCH_BYTES:
                del self._open[pool]
            for hold in self._holds:
                hold.lend(lane, pool.agent_id, queue.now)
        demand.launched(queue, lane)
        queue.pending.served(lane, queue.now)
        for pool in pools:
            agent_health.note_launch(queue, job, pool.agent_id)
        lifecycle.advance(queue, job)
