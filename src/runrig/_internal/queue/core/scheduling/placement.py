"""Filling offers with the tasks that are first in line.

Each role's offers are pooled by agent. The first scheduling class that fits, that its limits and
budgets allow, and that no backfill reservation of an earlier class keeps out, starts one task or
one gang. The classes are then sorted again, since that start has changed a user's share, and so on
until nothing more fits.

Room that was claimed, perhaps by preemption, is filled first and by itself (`_ClaimedRoom`).

Every offer is answered in the same tick, so that nothing waits in the queue's hands. An attempt is
stored before its ACCEPT is sent.
"""

import functools
import math
from typing import NamedTuple, Self

import msgspec

from runrig._internal.queue.core.execution import agent_health, attempts, lifecycle, outcomes
from runrig._internal.queue.core.model import inventory
from runrig._internal.queue.core.model.job import GangHost, Run
from runrig._internal.queue.core.model.pending import SchedulingClass
from runrig._internal.queue.core.model.records import Attempt, Shape
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.scheduling import backfill, demand, gpu_margin, ports
from runrig._internal.queue.core.scheduling.limit_checks import LimitChecks
from runrig._internal.queue.core.spec.task_info import output_paths, task_info
from runrig._internal.resources import (
    Quantities,
    Resources,
    fitting,
    from_wire,
    pooled,
    quantities,
    to_wire,
    unshared,
)
from runrig._internal.resources.ports import find_port
from runrig.wire import mesos
from runrig.wire.scheduler import Call

# The filters on an offer that is declined for a reservation. Meanwhile the master tries the role's
# other requests there.
_SHORT_FILTER_SECONDS, _LONG_FILTER_SECONDS = 1.0, 3600.0
# In one ACCEPT, which would be refused whole if it were too large. The rest is offered again.
_MOST_LAUNCH_BYTES = 2**20


class _ClaimedRoom(NamedTuple):
    """Which tasks may have some claimed room.

    They must fit in that room alone, and need each resource in it. The guarantee then covers them
    as it did the request. Any other, such as the victim itself, would be preempted in its turn.
    """

    names: frozenset[str]  # Of the scalars.
    user: str | None  # Whose priority displaced their own tasks from it. It is for them alone.

    @classmethod
    def of(cls, offer: mesos.Offer) -> Self:
        kinds = from_wire(offer.resources)
        names = (kind.name for kind in kinds if kind.type == "SCALAR" and not kind.volume_id)
        return cls(frozenset(names), offer.user)

    def admits(self, job_class: SchedulingClass) -> bool:
        key = job_class.key
        return self.user in (None, key.user) and self.names.issubset(key.shape.quantities)


def use_offers(queue: QueueState) -> None:
    """Start what fits in the offers that have come, and answer them all."""
    grouped: dict[tuple[str, _ClaimedRoom | None], dict[str, list[mesos.Offer]]] = {}
    for offer in queue.subscription.offers.values():
        role = (offer.allocation_info.role if offer.allocation_info else None) or "*"
        by_agent = grouped.setdefault((role, _ClaimedRoom.of(offer) if offer.claimed else None), {})
        by_agent.setdefault(offer.agent_id.value, []).append(offer)
    queue.subscription.offers.clear()
    for role, claim in sorted(grouped, key=lambda group: group[1] is None):
        pools = [_OfferPool(role, offers) for offers in grouped[role, claim].values()]
        placer = _Placer(queue, role, pools, claim)
        while placer.start_next():
            pass
        placer.answer()


def note_change(queue: QueueState) -> None:
    """Record that something may now start which could not before, and lift any long filters."""
    subscription = queue.subscription
    subscription.quiet_since = queue.now
    if subscription.filtered_for:
        for job_class in subscription.filtered_for:
            job_class.lacked_room_at = queue.now  # It did until now, though nothing has looked.
        subscription.filtered_for.clear()
        queue.effects.calls.append(Call(type="REVIVE"))


class _OfferPool:
    """One role's offers on one agent, and the tasks that have been placed in them."""

    def __init__(self, role: str, offers: list[mesos.Offer]) -> None:
        first = offers[0]
        self.role, self.offers = role, offers
        self.agent_id, self.host = first.agent_id.value, first.hostname
        self.address = (first.url.address.ip if first.url else None) or self.host
        self.tasks: list[mesos.TaskInfo] = []
        self._free = functools.reduce(pooled, (from_wire(offer.resources) for offer in offers))
        self._may_use = inventory.may_use(role)
        self._launch_bytes = 0

    @property
    def has_gpus(self) -> bool:
        return "gpus" in self._free.scalars

    @property
    def is_full(self) -> bool:
        return "cpus" not in self._free.scalars or self._launch_bytes > _MOST_LAUNCH_BYTES

    def fits(self, shape: Shape, chosen_ports: tuple[int, ...]) -> bool:
        if not fitting.units_in(self._free, inventory.scalars_of(shape), self._may_use):
            return False
        if shape.is_selective:
            agent = mesos.AgentInfo(self.host, attributes=self.offers[0].attributes)
            if not inventory.meets_constraints(shape, agent):
                return False
        return len(chosen_ports) == shape.ports and all(self._named_parts(shape, chosen_ports))

    def take(self, shape: Shape, chosen_ports: tuple[int, ...]) -> tuple[mesos.Resource, ...]:
        """Take out, and return, the resources of one task that fits."""
        taken = fitting.part_for(self._free, inventory.scalars_of(shape), self._may_use)
        for part in filter(None, self._named_parts(shape, chosen_ports)):
            taken += part
        self._free -= unshared(taken)
        return to_wire(taken, role=self.role)

    def add(self, task: mesos.TaskInfo) -> None:
        self.tasks.append(task)
        self._launch_bytes += len(msgspec.msgpack.encode(task))

    def _named_parts(self, shape: Shape, chosen_ports: tuple[int, ...]) -> list[Resources | None]:
        """Return each of the task's volumes and ports, or None for one that is not here."""
        volumes = [inventory.find_volume(self._free, self.host, each) for each in shape.volumes]
        return [
            *(Resources({volume: volume.size}) if volume else None for volume in volumes),
            *(find_port(self._free, port) for port in chosen_ports),
        ]


class _Placer:
    """One pass over one role's offers: those of one kind of `claim`, or all that have none."""

    def __init__(
        self, queue: QueueState, role: str, pools: list[_OfferPool], claim: _ClaimedRoom | None
    ) -> None:
        self._queue, self._role, self._pools, self._claim = queue, role, pools, claim
        self._open = dict.fromkeys(pools)  # Those with something left.
        self._passed: set[SchedulingClass] = set()  # Pools only shrink, so these will never fit.
        self._reservations = backfill.Reservations(queue)
        self._withheld: set[_OfferPool] = set()  # A reservation kept a task out of these.
        self._with_margin: set[_OfferPool] = set()  # These may hold the margin of free GPUs,
        self._margin_kept: set[_OfferPool] = set()  # and that kept a task out of these.
        self._limits = LimitChecks(queue) if queue.limits else None
        self._at_limit: dict[_OfferPool, SchedulingClass] = {}  # One that a limit kept out of each.
        if "gpus" in queue.inventory.capacity:
            self._note_gpu_agents()

    def start_next(self) -> bool:
        """Start the first task or gang that can. Return whether there was one."""
        if not self._open:
            return False
        for job_class in self._queue.pending.in_order(self._role, self._queue.inventory):
            if job_class not in self._passed and (not self._claim or self._claim.admits(job_class)):
                if pools := self._pools_for(job_class):
                    self._start(job_class, pools)
                    return True
                self._passed.add(job_class)
                if not (self._limits and self._limits.holds_back(job_class)):
                    self._reservations.note_passed(job_class)
        return False

    def answer(self) -> None:
        """Accept the offers that have tasks, and decline the rest."""
        for pool in self._pools:
            ids = tuple(offer.id for offer in pool.offers)
            if pool.tasks:
                self._queue.journal.then(functools.partial(_accept, self._queue, ids, pool.tasks))
            else:
                seconds = _SHORT_FILTER_SECONDS if pool in self._margin_kept else 0
                if pool in self._withheld or pool in self._at_limit:
                    seconds = self._filter_seconds()
                if pool in self._at_limit:  # The next task that ends may make room.
                    self._queue.subscription.filtered_for.add(self._at_limit[pool])
                filters = mesos.Filters(seconds)
                decline = Call(type="DECLINE", decline=Call.Decline(ids, filters))
                self._queue.effects.calls.append(decline)

    def _note_gpu_agents(self) -> None:
        """Put the pools on agents with GPUs last, and find those that may hold the margin.

        Those are the ones that may have been offered for a class which need not leave it.
        """
        if pools := [p for p in self._pools if gpu_margin.has_gpus(self._queue, p.agent_id)]:
            exempt = gpu_margin.exempt_classes(self._queue, self._role)
            for pool in pools:
                self._open[pool] = self._open.pop(pool)
                if pool.has_gpus or any(pool.fits(each.key.shape, each.ports) for each in exempt):
                    self._with_margin.add(pool)

    def _leaves_margin(self, pool: _OfferPool, job_class: SchedulingClass) -> bool:
        if pool in self._with_margin and gpu_margin.would_take(
            self._queue, job_class, pool.agent_id
        ):
            self._margin_kept.add(pool)
            return False
        return True

    def _filter_seconds(self) -> float:
        """Return for how long to refuse an offer that a reservation or a limit has withheld.

        Once all has been quiet for a while, the same offer would get the same answer each second,
        perhaps for days. It is then refused until a reservation is due, or until `note_change`.
        """
        queue, now = self._queue, self._queue.now
        is_quiet = now > queue.subscription.quiet_since + backfill.choice_seconds(queue)
        reservations = self._reservations.made
        classes = [reservation.job_class for reservation in reservations]
        all_lack_room = all(job_class.lacked_room_at == now for job_class in classes)
        has_children = any(queue.pending.families.waiting_parents())  # A waiver may fall due.
        if queue.pending.changed or has_children or not (is_quiet and all_lack_room):
            return _SHORT_FILTER_SECONDS
        queue.subscription.filtered_for.update(classes)
        due = min((reservation.until for reservation in reservations), default=math.inf)
        return max(_SHORT_FILTER_SECONDS, min(due - now, _LONG_FILTER_SECONDS))

    def _pools_for(self, job_class: SchedulingClass) -> list[_OfferPool]:
        """Return a pool for each task that must start together, or none."""
        shape = job_class.key.shape
        pools: list[_OfferPool] = []
        taken: Quantities = {}  # Under limits, by the tasks in `pools`.
        for pool in self._open:
            if (
                pool.agent_id not in job_class.key.excluded_agents
                and pool.fits(shape, job_class.ports)
                and not (shape.ports and ports.are_taken(self._queue, job_class, pool.agent_id))
                and self._is_within_limits(pool, job_class, taken)
                and self._leaves_margin(pool, job_class)
                and self._may_backfill(pool, job_class)
            ):
                pools.append(pool)
                if len(pools) == shape.width:
                    return pools
                if self._limits:
                    quantities.add(taken, self._limits.amounts_on(job_class, pool.agent_id))
        return []

    def _is_within_limits(
        self, pool: _OfferPool, job_class: SchedulingClass, beside: Quantities
    ) -> bool:
        limits = self._limits
        if limits and not limits.allows(job_class, pool.agent_id, beside, bool(self._claim)):
            self._at_limit[pool] = job_class
            return False
        return True

    def _may_backfill(self, pool: _OfferPool, job_class: SchedulingClass) -> bool:
        """Return whether earlier classes let it start there.

        Claimed room is never withheld: it would be lent again, and the next claim would kill again.
        """
        if self._claim or self._reservations.allow(job_class, pool.agent_id):
            return True
        self._withheld.add(pool)
        return False

    def _start(self, job_class: SchedulingClass, pools: list[_OfferPool]) -> None:
        queue, job, shape = self._queue, job_class.jobs[0], job_class.key.shape
        if job.tasks and len(queue.inventory.feasible(shape, job_class.role)) > 1:
            agent_id = pools[0].agent_id
            group = job.next_group(agent_id, is_failing=agent_id in queue.exclusions.failing(job))
        else:
            group = job.next_group()
        number = attempts.next_number(queue, job, group)
        used_ports, gang = job_class.ports, []
        if shape.nodes:
            used_ports += (ports.for_rendezvous(queue, pools[0].agent_id),)
            gang = [GangHost(pool.host, pool.address) for pool in pools]
        for index, pool in zip(group, pools, strict=True):
            attempt = Attempt(
                number,
                queue.meta.framework_id,
                pool.agent_id,
                pool.host,
                job_class.role,
                shape.amounts,
                queue.now,
                job_class.key.seconds,
                used_ports,
                in_job_directory=True,
                paths=output_paths(job, index, number),
                scalars=shape.scalars,
            )
            if self._limits:
                self._limits.note_start(job_class, pool.agent_id)
            attempts.begin(queue, run := Run(job, index, attempt))
            resources = pool.take(shape, job_class.ports)
            pool.add(task_info(run, resources, gang, queue.meta.task_key))
            if pool.is_full:
                del self._open[pool]
            self._reservations.lend(job_class, pool.agent_id)
        demand.note_launch(queue, job_class)
        queue.pending.note_start(job_class, queue.now)
        for pool in pools:
            agent_health.note_launch(queue, job, pool.agent_id)
        lifecycle.advance(queue, job)


def _accept(
    queue: QueueState, offers: tuple[mesos.OfferID, ...], tasks: list[mesos.TaskInfo]
) -> None:
    """Launch attempts that are now stored. One that was stopped meanwhile is never launched."""
    wanted = []
    for info in tasks:
        if (run := queue.runs.get(info.task_id.value)) and not run.attempt.stop:
            wanted.append(info)
            continue
        queue.subscription.demand = None
        if run:
            run.attempt.never_ran = True
            result = outcomes.result_of_unlaunched(run.attempt)
            attempts.end(queue, run, result, queue.now, None)
    launch = mesos.Offer.Operation("LAUNCH", launch=mesos.Offer.Operation.Launch(tuple(wanted)))
    accept = Call.Accept(offers, (launch,) if wanted else (), mesos.Filters(0))
    queue.effects.calls.append(Call(type="ACCEPT", accept=accept))
