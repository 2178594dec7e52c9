"""A framework on the v1 scheduler API: one event stream and one connection for calls."""

from __future__ import annotations

import asyncio
import getpass
from collections.abc import Callable, Sequence

from benchmarks.ledger import Job, Ledger, Offer, Task
from benchmarks.wire import Caller, EventStream, Json, Response, connect, post, post_head

PATH = "/api/v1/scheduler"


def _reference(task: Task) -> Json:
    return {"task_id": {"value": task.task_id}, "agent_id": {"value": task.agent_id}}


class Framework:
    """Acknowledges every update, and holds offers until `handle_offers` says otherwise."""

    def __init__(self, role: str, ledger: Ledger) -> None:
        self.role = role
        self.checkpoint = False
        self.held: list[Offer] = []
        self.on_update: Callable[[], None] = lambda: None
        self._on_offers: Callable[[list[Offer]], None] = self.held.extend
        self._ledger = ledger
        self._caller = Caller(ledger.fault)
        self._subscribed = asyncio.Event()
        self._id: Json = {}
        self._head = b""

    async def subscribe(self, port: int, *, suppressed: bool) -> None:
        subscribe = {
            "framework_info": {
                "user": getpass.getuser(),
                "name": self.role,
                "roles": [self.role],
                "capabilities": [{"type": "MULTI_ROLE"}],
                "checkpoint": self.checkpoint,
            },
            "suppressed_roles": [self.role] if suppressed else [],
        }
        request = post(post_head(PATH), {"type": "SUBSCRIBE", "subscribe": subscribe})
        await connect(port, self._caller)
        self._stream = EventStream(self._ledger.fault, request, self._on_open, self._on_event)
        await connect(port, self._stream)
        await self._subscribed.wait()

    def abandon(self) -> None:
        self._close(self.take_held())
        self._stream.close()
        self._caller.close()

    @property
    def idle(self) -> bool:
        """Whether every call made so far has been answered."""
        return self._caller.idle

    def handle_offers(self, handler: Callable[[list[Offer]], None]) -> None:
        """Pass all offers to the handler from now on, beginning with those held."""
        self._on_offers = handler
        if offers := self.take_held():
            handler(offers)

    def take_held(self) -> list[Offer]:
        offers = self.held.copy()
        self.held.clear()
        return offers

    def launch(self, offers: Sequence[Offer], job: Job, count: int) -> list[Task]:
        """Launch on offers of one agent. What is left over may be offered again at once."""
        agent_id = offers[0].agent_id
        offer_ids = self._close(offers)
        tasks = [self._ledger.launch(job, self.role, agent_id) for _ in range(count)]
        allocation = {"role": self.role}
        resources = [
            {"name": name, "type": "SCALAR", "scalar": {"value": n}, "allocation_info": allocation}
            for name, n in (("cpus", job.size.millicpus / 1000), ("mem", job.size.mem))
        ]
        task_infos = [
            {
                "name": task.task_id,
                "task_id": {"value": task.task_id},
                "agent_id": {"value": agent_id},
                "resources": resources,
                "command": {"value": job.command},
            }
            for task in tasks
        ]
        accept = {
            "offer_ids": offer_ids,
            "operations": [{"type": "LAUNCH", "launch": {"task_infos": task_infos}}],
            "filters": {"refuse_seconds": 0},
        }
        self._call("ACCEPT", accept=accept)
        return tasks

    def decline(self, offers: Sequence[Offer], refuse_seconds: float | None = None) -> None:
        if not offers:
            return
        decline: Json = {"offer_ids": self._close(offers)}
        if refuse_seconds is not None:
            decline["filters"] = {"refuse_seconds": refuse_seconds}
        self._call("DECLINE", decline=decline)

    def revive(self) -> None:
        self._call("REVIVE")

    def suppress(self) -> None:
        self._call("SUPPRESS")

    def kill(self, task: Task) -> None:
        self._ledger.expect_killed(task)
        self._call("KILL", kill=_reference(task))

    def reconcile(self, task: Task) -> None:
        self._call("RECONCILE", reconcile={"tasks": [_reference(task)]})

    def _close(self, offers: Sequence[Offer]) -> list[Json]:
        for offer in offers:
            self._ledger.close_offer(offer.offer_id)
        return [{"value": offer.offer_id} for offer in offers]

    def _call(self, kind: str, **fields: Json) -> None:
        request = post(self._head, {"framework_id": self._id, "type": kind, **fields})
        self._caller.send(request, self._on_answer)

    def _on_answer(self, response: Response) -> None:
        if response.status != 202:
            self._ledger.fault(f"a call by {self.role} was answered with {response}")

    def _on_open(self, response: Response) -> None:
        stream_id = (response.header(b"mesos-stream-id") or b"").decode()
        self._head = post_head(PATH, f"Mesos-Stream-Id: {stream_id}\r\n")

    def _on_event(self, event: Json) -> None:
        match event["type"]:
            case "UPDATE":
                self._on_status(event["update"]["status"])
            case "OFFERS":
                messages = event["offers"].get("offers", [])
                if offers := [self._ledger.open_offer(message) for message in messages]:
                    self._on_offers(offers)
            case "RESCIND":
                offer_id = event["rescind"]["offer_id"]["value"]
                self._ledger.close_offer(offer_id)
                self.held[:] = [offer for offer in self.held if offer.offer_id != offer_id]
            case "SUBSCRIBED":
                self._id = event["subscribed"]["framework_id"]
                self._subscribed.set()
            case "ERROR":
                self._ledger.fault(f"{self.role} got the event {event}")

    def _on_status(self, status: Json) -> None:
        self._ledger.update(status)
        if "uuid" in status:
            receipt = {key: status[key] for key in ("agent_id", "task_id", "uuid")}
            self._call("ACKNOWLEDGE", acknowledge=receipt)
        self.on_update()


class Backlog:
    """Makes a framework launch a number of tasks as offers allow, and then suppress."""

    def __init__(self, framework: Framework, job: Job, count: int, per_offer: int) -> None:
        self.left = count
        self._framework = framework
        self._job = job
        self._per_offer = per_offer
        framework.handle_offers(self._on_offers)

    def _on_offers(self, offers: list[Offer]) -> None:
        unused = []
        for offer in offers:
            if count := min(self.left, self._per_offer, offer.size.room_for(self._job.size)):
                self._framework.launch([offer], self._job, count)
                self.left -= count
                if not self.left:
                    self._framework.suppress()
            else:
                unused.append(offer)
        self._framework.decline(unused, refuse_seconds=0)
