"""A round's last step: sparing every victim that its claims turn out not to need."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from runrig._internal.scheduling import fitting
from runrig._internal.scheduling.model import AgentLedger, ResourceRequest
from runrig._internal.scheduling.preemption.snapshot import Snapshot
from runrig._internal.scheduling.preemption.victims import is_run_by
from runrig._internal.scheduling.preemption.workload import Work


def spare_unneeded(
    room: Snapshot, placed: Mapping[ResourceRequest, Counter[AgentLedger]], asked: Collection[Work]
) -> None:
    """This may move units within `placed`."""
    _spare(room, (source for source in reversed(room.taken) if isinstance(source, Work)), asked)
    for request, units in placed.items():
        _use_leftovers(room, request, units, asked)


def _spare(room: Snapshot, works: Iterable[Work], asked: Collection[Work]) -> bool:
    """Those not yet asked are spared first. Return whether any was."""
    spared = False
    for work in sorted(works, key=lambda work: (work.tasks is None, work in asked)):
        spared |= not is_run_by(work, room.taken) and room.spare_if_unneeded(work)
    return spared


def _use_leftovers(
    room: Snapshot, request: ResourceRequest, placed: Counter[AgentLedger], asked: Collection[Work]
) -> None:
    """Move units to room that other victims leave, if that spares one."""
    for target in room.with_leftovers_for(request):
        for origin in [agent for agent in reversed(placed) if agent is not target]:
            units = min(placed[origin], fitting.units_in(room.on(target), request))
            if not (units and room.admits(request, target)):
                break
            parts = room.view.workload.by_agent.get(origin, ())
            works = dict.fromkeys(part.work for part in parts if part.work in room.taken)
            if works and origin.total.plain and target.total.plain:
                room.move(request, origin, target, units)
                if _spare(room, works, asked):
                    placed.update({origin: -units, target: units})
                else:
                    room.move(request, target, origin, units)
