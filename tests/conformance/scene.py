"""One busy cluster and the documents a client reads from it: the source of samples/."""

from tests.support.builders import (
    ident,
    labels,
    machine,
    ports,
    quota,
    reserved,
    scalar,
    schedule,
    tagged,
    volume,
    with_id,
)
from tests.support.cluster import RESOURCES
from tests.support.transport import OPERATOR
from tests.support.waiting import eventually, settles
from tests.support.workloads import Executor

MASTER_PATHS = """state state-summary slaves frameworks tasks roles weights quota flags version
    metrics/snapshot maintenance/schedule maintenance/status"""
AGENT_PATHS = "state containers monitor/statistics flags version metrics/snapshot"
BOTH_CALLS = "HEALTH FLAGS VERSION STATE FRAMEWORKS EXECUTORS TASKS OPERATIONS"
MASTER_CALLS = "AGENTS ROLES WEIGHTS MASTER QUOTA MAINTENANCE_SCHEDULE MAINTENANCE_STATUS"
AGENT_CALLS = "AGENT CONTAINERS"


def _name(*parts):
    return "-".join(parts).lower().replace("/", "-")


def _read(label, server, paths, calls):
    documents = {_name(label, path): server.get(f"/{path}") for path in paths.split()}
    calls = [{"type": f"GET_{name}"} for name in f"{BOTH_CALLS} {calls}".split()]
    for call in [*calls, {"type": "GET_METRICS", "get_metrics": {}}]:
        documents[_name(label, "v1", call["type"])] = server.request("POST", OPERATOR, call).json()
    return documents


def _read_files(agent, sandbox):
    log = {"path": f"{sandbox}/greeting", "offset": 0}
    return {
        "agent-files-browse": agent.get("/files/browse", path=sandbox),
        "agent-files-read": agent.get("/files/read", **log),
        "agent-v1-list_files": agent.call("LIST_FILES", path=sandbox).json(),
        "agent-v1-read_file": agent.call("READ_FILE", **log).json(),
    }


def _by_type(label, events):
    """Each type's events as one list."""
    documents = {}
    for event in events:
        documents.setdefault(_name(label, "event", event["type"]), []).append(event)
    return documents


def collect(cluster):
    """Play the scene; return `{sample name: document}`."""
    master = cluster.start_master(cluster="sample")
    operator = master.stream(OPERATOR, {"type": "SUBSCRIBE"})
    operator.wait("SUBSCRIBED")
    agent = cluster.start_agent(RESOURCES, attributes="rack:r1;level:3")
    master.ok("UPDATE_WEIGHTS", weight_infos=[{"role": "dev", "weight": 2}])
    config = quota("dev", guarantees={"cpus": 1, "mem": 128}, limits={"cpus": 8, "mem": 2048})
    master.ok("UPDATE_QUOTA", quota_configs=[config])
    framework = cluster.framework(
        name="sample", principal="alice", checkpoint=True, labels=labels(team="blue")
    )

    # A reservation, a volume, and an operation left unacknowledged so that it stays listed.
    disk = reserved(scalar("disk", 100), principal="alice", labels=labels(purpose="db"))
    data = volume(disk)
    data["disk"]["persistence"]["principal"] = "alice"
    create = with_id(tagged("CREATE", volumes=[data]), "create")
    framework.auto_ack = False
    framework.accept(framework.offer(disk=1024), tagged("RESERVE", resources=[disk]), create)
    framework.operation_status("create")
    documents = {
        _name(label, "v1-get_operations"): server.call("GET_OPERATIONS").json()
        for label, server in (("master", master), ("agent", agent))
    }
    framework.auto_ack = True

    # A finished task, a running one, and one under a custom executor.
    framework.run(f"echo hello > greeting; env > {cluster.root}/env", task_id="finished")
    offer = framework.offer(lambda offer: offer.volumes, cpus=3.5)
    extra = [data, ports(31000, 31001)]
    framework.start(offer=offer, task_id="running", extra=extra, labels=labels(tier="gold"))
    executor = Executor(framework, name="sample executor")
    executor.start(task_id="custom")
    executor.tell(b"ping")
    framework.wait("MESSAGE")
    framework.reconcile("running")
    framework.offer(cpus=2.75)
    master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule(agent))
    framework.wait("INVERSE_OFFERS")
    framework.offer(lambda offer: "unavailability" in offer.parts[0], cpus=2.75)
    settles(lambda: list(cluster.tasks("completed_tasks")), ["finished"])
    eventually(lambda: agent.get("/state")["frameworks"][0]["completed_executors"])

    documents = _read("master", master, MASTER_PATHS, MASTER_CALLS) | documents
    documents = _read("agent", agent, AGENT_PATHS, AGENT_CALLS) | documents
    documents |= _read_files(agent, cluster.sandbox("finished"))
    lines = (cluster.root / "env").read_text().splitlines()
    documents["environment-task"] = dict(line.split("=", 1) for line in lines if "=" in line)
    documents["environment-executor"] = executor.wait("STARTED")["environment"]

    # Wind down, which brings out the remaining events.
    master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule={})
    framework.wait("RESCIND_INVERSE_OFFER")
    framework.kill("custom")
    framework.status("custom", "TASK_KILLED")
    framework.send("SHUTDOWN", **executor.address)
    framework.wait("FAILURE")
    framework.wait("HEARTBEAT")
    operator.wait("HEARTBEAT")
    successor = cluster.framework(id=ident(framework.id), principal="alice", checkpoint=True)
    framework.wait("ERROR")
    successor.send("TEARDOWN")
    master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule(agent))
    master.ok("START_MAINTENANCE", machines=[machine(agent)])
    operator.wait("AGENT_REMOVED")
    kinds = ("SUBSCRIBED", "LAUNCH", "ACKNOWLEDGED", "MESSAGE", "KILL", "SHUTDOWN")
    documents |= _by_type("executor", [event for kind in kinds for event in executor.events(kind)])
    documents |= _by_type("scheduler", framework.stream.events)
    return documents | _by_type("operator", operator.events)
