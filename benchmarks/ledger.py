"""The driver's own account of offers and tasks, against which the master is checked."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.measure import now
from benchmarks.wire import Json

MAX_FAULTS = 20


class Size(NamedTuple):
    """In whole numbers, so that sums are exact."""

    millicpus: int
    mem: int

    @classmethod
    def of(cls, resources: list[Json]) -> Size:
        cpus = mem = 0.0
        for resource in resources:
            if resource["name"] == "cpus":
                cpus += resource["scalar"]["value"]
            elif resource["name"] == "mem":
                mem += resource["scalar"]["value"]
        return cls(round(cpus * 1000), round(mem))

    def plus(self, other: Size, times: int = 1) -> Size:
        return Size(self.millicpus + times * other.millicpus, self.mem + times * other.mem)

    def room_for(self, other: Size) -> int:
        return min(self.millicpus // other.millicpus, self.mem // other.mem)

    def exceeds(self, other: Size) -> bool:
        return self.millicpus > other.millicpus or self.mem > other.mem


NOTHING = Size(0, 0)
AGENT_SIZE = Size(32_000, 131_072)
AGENT_RESOURCES = "cpus:32;mem:131072;disk:1000000;ports:[31000-32000]"


@dataclass(frozen=True, slots=True)
class Job:
    """A kind of task. One that does not finish outlasts the run."""

    command: str
    size: Size
    finishes: bool

    @classmethod
    def lasting(cls, size: Size) -> Job:
        return cls("sleep 3600", size, finishes=False)


@dataclass(frozen=True, slots=True)
class Offer:
    offer_id: str
    agent_id: str
    size: Size


@dataclass(slots=True)
class Task:
    task_id: str
    role: str
    agent_id: str
    job: Job
    launched_at: float
    expected: str
    state: str = "TASK_STAGING"
    reached_at: float = 0.0  # When it was seen in the expected state.
    uuids: list[str] = field(default_factory=list)

    def may_enter(self, state: str) -> bool:
        if self.reached_at:
            return False
        if self.state == "TASK_RUNNING":
            return state == self.expected
        return state in ("TASK_STARTING", "TASK_RUNNING") and state != self.state


class Ledger:
    """Records a fault whenever the master does something that cannot be right.

    Only what is certain counts as committed on an agent: unanswered offers and lasting
    tasks. A short task may have ended before its update arrives, so what those leave
    behind is checked by `disagreement` once all is quiet.
    """

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.tasks: dict[str, Task] = {}
        self.offers_seen = 0
        self.reached = 0
        self.redelivered = 0
        self._open_offers: dict[str, Offer] = {}
        self._committed: dict[str, Size] = {}
        self._lasting: defaultdict[str, Size] = defaultdict(lambda: NOTHING)

    @property
    def agents_seen(self) -> int:
        return len(self._committed)

    def fault(self, message: str) -> None:
        if len(self.faults) < MAX_FAULTS:
            self.faults.append(message)

    def open_offer(self, message: Json) -> Offer:
        size = Size.of(message["resources"])
        offer = Offer(message["id"]["value"], message["agent_id"]["value"], size)
        if offer.offer_id in self._open_offers:
            self.fault(f"offer {offer.offer_id} was made twice")
        self._open_offers[offer.offer_id] = offer
        self.offers_seen += 1
        self._commit(offer.agent_id, size)
        return offer

    def close_offer(self, offer_id: str) -> None:
        if offer := self._open_offers.pop(offer_id, None):
            self._commit(offer.agent_id, offer.size, -1)

    def launch(self, job: Job, role: str, agent_id: str) -> Task:
        expected = "TASK_FINISHED" if job.finishes else "TASK_RUNNING"
        task = Task(f"task-{len(self.tasks)}", role, agent_id, job, now(), expected)
        self.tasks[task.task_id] = task
        if not job.finishes:
            self._count_lasting(task, 1)
        return task

    def expect_killed(self, task: Task) -> None:
        """Note that a running, lasting task is about to be killed."""
        task.expected, task.reached_at = "TASK_KILLED", 0.0
        self.reached -= 1
        self._count_lasting(task, -1)

    def update(self, status: Json) -> None:
        state, uuid = status["state"], status.get("uuid")
        task = self.tasks.get(status["task_id"]["value"])
        if task is None:
            self.fault(f"update for a task never launched: {status}")
        elif uuid is None and state == task.state:
            pass  # An answer to RECONCILE.
        elif uuid in task.uuids:
            self.redelivered += 1
        elif not (uuid and task.may_enter(state) and status["agent_id"]["value"] == task.agent_id):
            self.fault(f"{task.task_id} in {task.state} got the update {status}")
        else:
            task.state = state
            task.uuids.append(uuid)
            if state == task.expected:
                task.reached_at = now()
                self.reached += 1

    def disagreement(self, agents: list[Json]) -> str | None:
        """How the master's answer to GET_AGENTS differs from this account, if it does."""
        listed = {agent["agent_info"]["id"]["value"]: agent for agent in agents}
        if len(listed) != len(agents) or listed.keys() != self._committed.keys():
            return f"{len(agents)} agents are listed and {self.agents_seen} were offered"
        for agent_id, agent in listed.items():
            used = Size.of(agent.get("allocated_resources", []))
            if used != self._lasting[agent_id]:
                return f"{agent_id} has {used} allocated, not {self._lasting[agent_id]}"
            if used.plus(Size.of(agent.get("offered_resources", []))).exceeds(AGENT_SIZE):
                return f"{agent_id} is listed as over-committed"
        return None

    def _count_lasting(self, task: Task, times: int) -> None:
        self._commit(task.agent_id, task.job.size, times)
        self._lasting[task.agent_id] = self._lasting[task.agent_id].plus(task.job.size, times)

    def _commit(self, agent_id: str, size: Size, times: int = 1) -> None:
        total = self._committed[agent_id] = self._committed.get(agent_id, NOTHING).plus(size, times)
        if total.exceeds(AGENT_SIZE):
            self.fault(f"{agent_id} is over-committed: {total}")
