"""A scheduler that a test steers call by call."""

import contextlib
import getpass
import http.client
from dataclasses import dataclass

from tests.support.builders import ROLE, SLEEP, ident, launch, serial, tagged, task_info
from tests.support.resources import amount, volumes
from tests.support.transport import SCHEDULER
from tests.support.waiting import DEADLINE, FOREVER, QUIET, eventually

CAPABILITIES = ("MULTI_ROLE", "RESERVATION_REFINEMENT")
TERMINAL = {
    "TASK_FINISHED",
    "TASK_FAILED",
    "TASK_KILLED",
    "TASK_ERROR",
    "TASK_LOST",
    "TASK_DROPPED",
    "TASK_GONE",
    "TASK_GONE_BY_OPERATOR",
}


@dataclass
class Offer:
    """All the offers a framework holds for one agent and role, taken together."""

    parts: list

    @property
    def ids(self):
        return [part["id"] for part in self.parts]

    @property
    def agent_id(self):
        return self.parts[0]["agent_id"]["value"]

    @property
    def role(self):
        return self.parts[0].get("allocation_info", {}).get("role")

    @property
    def resources(self):
        return [resource for part in self.parts for resource in part["resources"]]

    @property
    def volumes(self):
        return volumes(self.resources)

    def amount(self, name, role=None):
        return amount(self.resources, name, role)


class Framework:
    """A scheduler. Extra keyword arguments are FrameworkInfo fields.

    `capabilities` are added to `base`. Without MULTI_ROLE, the first of `roles` becomes `role`.
    With `ack`, task and operation updates are acknowledged as they arrive.
    """

    def __init__(
        self, cluster, roles=(ROLE,), capabilities=(), base=CAPABILITIES, ack=True, **info
    ):
        self.master, self.auto_ack = cluster.master, ack
        kinds = [*base, *capabilities]
        self.info = {
            "user": getpass.getuser(),
            "name": f"framework-{next(serial)}",
            "capabilities": [{"type": kind} for kind in kinds],
            **({"roles": list(roles)} if "MULTI_ROLE" in kinds else {"role": roles[0]}),
        } | info
        self.stream, self.subscribed, self._held = None, None, {}

    @property
    def id(self):
        return self.info["id"]["value"]

    def connect(self, **body):
        """Send SUBSCRIBE (with the framework's id, once it has one); return the Stream."""
        call = tagged("SUBSCRIBE", framework_info=self.info, **body)
        if "id" in self.info:
            call["framework_id"] = self.info["id"]
        self._held = {}
        self.stream = self.master.open_stream(SCHEDULER, call)
        return self.stream.start(self._observe)

    def subscribe(self, **body):
        status = self.connect(**body).status
        assert status == 200, f"SUBSCRIBE answered {status}"
        self.subscribed = self.wait("SUBSCRIBED")
        return self

    def disconnect(self):
        self.stream.close()

    def _observe(self, event):
        kind, body = event["type"], event.get(event["type"].lower())
        if kind == "SUBSCRIBED":
            self.info["id"] = body["framework_id"]
        elif kind == "OFFERS":
            self._held.update({offer["id"]["value"]: offer for offer in body["offers"]})
        elif kind == "RESCIND":
            self._held.pop(body["offer_id"]["value"], None)
        elif kind.startswith("UPDATE") and self.auto_ack and "uuid" in body["status"]:
            with contextlib.suppress(OSError, http.client.HTTPException):
                self.ack(body["status"])

    def wait(self, *args, **options):
        return self.stream.wait(*args, **options)

    def expect_none(self, *args, **options):
        self.stream.expect_none(*args, **options)

    def call(self, kind, /, headers=None, **body):
        """Make a scheduler call; return the Response."""
        call = tagged(kind, **body) | {"framework_id": self.info["id"]}
        headers = {"Mesos-Stream-Id": self.stream.headers["Mesos-Stream-Id"]} | (headers or {})
        return self.master.request("POST", SCHEDULER, call, headers)

    def send(self, kind, /, **body):
        """Make a scheduler call that must be answered 202."""
        response = self.call(kind, **body)
        assert response.status == 202, response

    def update(self, info=None, **body):
        """UPDATE_FRAMEWORK with the fields in `info` changed; return the Response."""
        changed = self.info | (info or {})
        response = self.call("UPDATE_FRAMEWORK", framework_info=changed, **body)
        if response.status == 200:
            self.info = changed
        return response

    # Offers

    def held(self):
        """Offers neither answered nor rescinded, one Offer per agent and role."""
        groups = {}
        for part in list(self._held.values()):
            single = Offer([part])
            groups.setdefault((single.agent_id, single.role), []).append(part)
        return [Offer(parts) for parts in groups.values()]

    def _matching(self, where, agent, role, least):
        return [
            offer
            for offer in self.held()
            if (agent is None or offer.agent_id == agent.id)
            and role in (None, offer.role)
            and all(offer.amount(name) >= value for name, value in least.items())
            and (where is None or where(offer))
        ]

    def offer(self, where=None, *, agent=None, role=None, **least):
        """Wait to hold an Offer that passes `where` and has at least, say, `cpus=2`."""
        found = self.stream.until(lambda: self._matching(where, agent, role, least))
        assert found, f"no such offer; holding {self.held()}"
        return found[0]

    def expect_no_offer(self, where=None, *, agent=None, role=None, seconds=QUIET, **least):
        found = self.stream.until(lambda: self._matching(where, agent, role, least), seconds)
        assert not found, f"unexpected offer: {found}"
        assert not self.stream.ended, "the subscription ended"

    def forget(self, offer):
        for offer_id in offer.ids:
            self._held.pop(offer_id["value"], None)

    def _answer(self, kind, offer, refuse, **body):
        self.forget(offer)
        self.send(kind, offer_ids=offer.ids, filters={"refuse_seconds": refuse}, **body)

    def accept(self, offer, *operations, refuse=0):
        self._answer("ACCEPT", offer, refuse, operations=list(operations))

    def decline(self, offer, refuse=0):
        self._answer("DECLINE", offer, refuse)

    # Tasks

    def launch(self, command=SLEEP, *, offer=None, cpus=0.5, mem=64, refuse=0, **fields):
        """Launch one task (see `task_info`) on the first offer it fits; return its id."""
        offer = offer or self.offer(cpus=cpus, mem=mem)
        task = task_info(offer.agent_id, command, cpus=cpus, mem=mem, **fields)
        self.accept(offer, launch(task), refuse=refuse)
        return task["task_id"]["value"]

    def start(self, *args, **options):
        """Launch a task and wait for TASK_RUNNING; return its id."""
        task_id = self.launch(*args, **options)
        self.status(task_id, "TASK_RUNNING")
        return task_id

    def run(self, *args, **options):
        """Launch a task and wait for TASK_FINISHED; return its id."""
        task_id = self.launch(*args, **options)
        self.status(task_id, "TASK_FINISHED")
        return task_id

    def status(self, task_id, state=None, where=lambda status: True, timeout=DEADLINE):
        """Consume a task's next status in `state` that passes `where`. Any other end fails."""

        def wanted(status):
            return state in (None, status["state"]) and where(status)

        def decisive(update):
            status = update["status"]
            mine = status["task_id"]["value"] == task_id
            return mine and (wanted(status) or status["state"] in TERMINAL - {state})

        status = self.wait("UPDATE", decisive, timeout)["status"]
        assert wanted(status), f"task ended while waiting for {state}: {status}"
        return status

    def statuses(self, task_id):
        """Every status of a task received on the current stream, in order."""
        found = [e["update"]["status"] for e in self.stream.events if e["type"] == "UPDATE"]
        return [status for status in found if status["task_id"]["value"] == task_id]

    def operation_status(self, operation_id):
        """Consume the next status of an operation."""
        return self.wait(
            "UPDATE_OPERATION_STATUS",
            lambda update: update["status"]["operation_id"]["value"] == operation_id,
        )["status"]

    def ack(self, status):
        """Acknowledge a task or operation status; return the Response."""
        body = {
            key: status[key] for key in ("agent_id", "task_id", "operation_id") if key in status
        }
        if "task_id" in status:
            return self.call("ACKNOWLEDGE", uuid=status["uuid"], **body)
        return self.call("ACKNOWLEDGE_OPERATION_STATUS", uuid=status["uuid"]["value"], **body)

    def kill(self, task_id, **body):
        self.send("KILL", task_id=ident(task_id), **body)

    def reconcile(self, task_id, agent_id=None):
        """Reconcile one task explicitly; return the answer."""
        task = {"task_id": ident(task_id)} | ({"agent_id": ident(agent_id)} if agent_id else {})
        self.send("RECONCILE", tasks=[task])
        return self.wait(
            "UPDATE",
            lambda update: (
                update["status"]["task_id"] == ident(task_id)
                and update["status"].get("reason") == "REASON_RECONCILIATION"
            ),
        )["status"]


def compete(demands):
    """Let frameworks take one task per offer until none fits; return their task counts.

    `demands` maps each framework to the (cpus, mem) of its tasks; all share one agent.
    """
    cluster = next(iter(demands)).master.cluster
    free_cpus, free_mem = (amount(cluster.total(), name) for name in ("cpus", "mem"))
    counts = dict.fromkeys(demands, 0)
    while any(cpus <= free_cpus and mem <= free_mem for cpus, mem in demands.values()):
        framework, offer = eventually(lambda: [(f, o) for f in demands for o in f.held()])[0]
        cpus, mem = demands[framework]
        if offer.amount("cpus") >= cpus and offer.amount("mem") >= mem:
            framework.launch(offer=offer, cpus=cpus, mem=mem)
            counts[framework] += 1
            free_cpus, free_mem = free_cpus - cpus, free_mem - mem
        else:
            framework.decline(offer, refuse=FOREVER)
    return list(counts.values())
