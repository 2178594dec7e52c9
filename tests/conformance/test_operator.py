"""The operator API and read endpoints of master and agent."""

from tests.support.builders import duration, ident, machine, schedule
from tests.support.resources import amount
from tests.support.transport import OPERATOR
from tests.support.waiting import FOREVER, eventually, settles
from tests.support.workloads import Executor


def test_master_and_agent_reject_malformed_operator_calls(cluster):
    health = {"type": "GET_HEALTH"}
    for server in cluster.start().servers:
        request = server.request
        assert server.ok("GET_HEALTH") == {"healthy": True}
        assert request("GET", "/health").status == 200
        assert request("GET", "/no-such-endpoint").status == 404
        assert request("GET", OPERATOR).status == 405
        assert request("POST", OPERATOR, b"{").status == 400
        assert request("POST", OPERATOR, {"type": "READ_FILE"}).status == 400
        assert request("POST", OPERATOR, health, {"Accept": "text/html"}).status == 406
        assert request("POST", OPERATOR, health, {"Content-Type": "text/plain"}).status == 415


def test_master_and_agent_report_their_flags_and_identity(cluster):
    for server in cluster.start(cluster="blue").servers:
        flags = {flag["name"]: flag.get("value") for flag in server.ok("GET_FLAGS")["flags"]}
        for reported in (flags, server.get("/flags")["flags"]):
            assert reported["port"] == str(server.port)
            assert reported["work_dir"] == str(server.work_dir)
        version = server.ok("GET_VERSION")["version_info"]["version"]
        assert version == server.get("/version")["version"]
    assert cluster.master.get("/state")["cluster"] == "blue"
    assert cluster.master.ok("GET_MASTER")["master_info"]["port"] == cluster.master.port
    assert cluster.agent.ok("GET_AGENT")["agent_info"]["id"] == ident(cluster.agent.id)


def test_total_used_and_offered_resources_agree_across_endpoints(cluster, framework):
    framework.start(cpus=1.5)
    framework.offer(cpus=2.5)
    entry = cluster.agent_entry()
    kinds = ("total", "allocated", "offered")
    assert [amount(entry[f"{kind}_resources"], "cpus") for kind in kinds] == [4, 1.5, 2.5]
    entry = cluster.frameworks()[framework.id]
    assert [amount(entry[f"{kind}_resources"], "cpus") for kind in kinds[1:]] == [1.5, 2.5]
    keys = ("resources", "used_resources", "offered_resources")
    for path in ("/state", "/state-summary", "/slaves", "/master/state"):
        (agent,) = cluster.master.get(path)["slaves"]
        assert [agent[key]["cpus"] for key in keys] == [4, 1.5, 2.5], path
        assert agent["resources"]["ports"] == "[31000-31009]"


def test_task_outcomes_are_counted_in_summaries_and_metrics(cluster, framework):
    framework.run("true")
    framework.status(framework.launch("false"), "TASK_FAILED")
    framework.start(cpus=1)
    settles(lambda: len(cluster.tasks("completed_tasks")), 2)
    (summary,) = cluster.master.get("/state-summary")["frameworks"]
    assert [summary[f"TASK_{s}"] for s in ("RUNNING", "FINISHED", "FAILED", "LOST")] == [1, 1, 1, 0]
    expected = {
        "master/tasks_running": 1,
        "master/tasks_finished": 1,
        "master/tasks_failed": 1,
        "master/cpus_total": 4,
        "master/cpus_used": 1,
        "master/cpus_percent": 0.25,
        "master/slaves_active": 1,
        "master/frameworks_active": 1,
    }
    listed = {
        m["name"]: m["value"]
        for m in cluster.master.ok("GET_METRICS", timeout=duration(30))["metrics"]
    }
    for metrics in (listed, cluster.master.get("/metrics/snapshot")):
        assert {name: metrics[name] for name in expected} == expected
    metrics = cluster.agent.get("/metrics/snapshot")
    assert [metrics[f"slave/tasks_{s}"] for s in ("running", "finished", "failed")] == [1, 1, 1]


def test_tasks_endpoint_orders_pages_and_filters(cluster, framework):
    first, second, third = (framework.start() for _ in range(3))

    def listed(**query):
        return [task["id"] for task in cluster.master.get("/tasks", **query)["tasks"]]

    assert listed() == [third, second, first]
    assert listed(order="asc") == [first, second, third]
    assert listed(order="asc", offset=1, limit=1) == [second]
    assert listed(framework_id=framework.id, task_id=third) == [third]
    assert listed(framework_id="someone-else") == []


def test_agent_reports_its_frameworks_executors_tasks_and_containers(cluster, framework):
    executor = Executor(framework)
    task, agent = executor.start(), cluster.agent
    state = agent.ok("GET_STATE")
    for kind in ("GET_FRAMEWORKS", "GET_EXECUTORS", "GET_TASKS"):
        assert agent.ok(kind) == state[kind.lower()]
    (entry,) = state["get_frameworks"]["frameworks"]
    assert entry["framework_info"]["id"] == ident(framework.id)
    (entry,) = state["get_executors"]["executors"]
    assert entry["executor_info"]["executor_id"] == ident(executor.id)
    (entry,) = state["get_tasks"]["launched_tasks"]
    assert (entry["task_id"], entry["state"]) == (ident(task), "TASK_RUNNING")
    (container,) = agent.ok("GET_CONTAINERS")["containers"]
    assert container["container_id"] == executor.wait("SUBSCRIBED")["container_id"]
    (usage,) = agent.get("/monitor/statistics")
    assert (usage["executor_id"], usage["statistics"]["mem_limit_bytes"]) == (executor.id, 96 << 20)
    assert usage["statistics"]["mem_rss_bytes"] > 0
    executor.tell(b"exit 0")
    settles(lambda: agent.get("/containers"), [])


def test_event_stream_starts_with_a_snapshot_of_the_cluster(cluster, framework):
    task = framework.start()
    events = cluster.master.stream(OPERATOR, {"type": "SUBSCRIBE"})
    state = events.wait("SUBSCRIBED")["get_state"]
    assert events.events[0]["type"] == "SUBSCRIBED"
    assert [t["task_id"] for t in state["get_tasks"]["tasks"]] == [ident(task)]
    assert [a["agent_info"]["id"] for a in state["get_agents"]["agents"]] == [
        ident(cluster.agent.id)
    ]
    (entry,) = state["get_frameworks"]["frameworks"]
    assert entry["framework_info"]["id"] == ident(framework.id)
    events.wait("HEARTBEAT")


def test_event_stream_follows_agents_frameworks_and_tasks(cluster):
    events = cluster.start_master().stream(OPERATOR, {"type": "SUBSCRIBE"})
    events.wait("SUBSCRIBED")
    agent = cluster.start_agent()
    assert events.wait("AGENT_ADDED")["agent"]["agent_info"]["id"] == ident(agent.id)
    framework = cluster.framework()
    assert events.wait("FRAMEWORK_ADDED")["framework"]["framework_info"]["id"] == ident(
        framework.id
    )
    task = framework.run("true")
    added = events.wait("TASK_ADDED")["task"]
    assert (added["task_id"], added["state"]) == (ident(task), "TASK_STAGING")
    updated = events.wait("TASK_UPDATED", lambda update: update["state"] == "TASK_FINISHED")
    assert updated["status"]["task_id"] == ident(task)
    framework.update({"name": "new"})
    events.wait("FRAMEWORK_UPDATED", lambda e: e["framework"]["framework_info"]["name"] == "new")
    framework.send("TEARDOWN")
    assert events.wait("FRAMEWORK_REMOVED")["framework_info"]["id"] == ident(framework.id)
    cluster.master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule(agent))
    cluster.master.ok("START_MAINTENANCE", machines=[machine(agent)])
    assert events.wait("AGENT_REMOVED") == {"agent_id": ident(agent.id)}


def test_operator_tears_down_a_framework(cluster, job):
    framework = cluster.start().framework(failover_timeout=FOREVER)
    framework.start(job.command)
    assert job.alive()
    assert cluster.master.call("TEARDOWN", framework_id=ident("stranger")).status == 400
    assert cluster.master.call("TEARDOWN", framework_id=ident(framework.id)).status == 200
    framework.stream.wait_closed()
    eventually(lambda: not job.alive())
    assert list(cluster.frameworks("completed_frameworks")) == [framework.id]
