"""Taking agents out of service: schedules, draining and removal."""

import pytest

from tests.support.builders import duration, ident, machine, schedule
from tests.support.waiting import FOREVER, eventually, settles


def status(cluster):
    return cluster.master.ok("GET_MAINTENANCE_STATUS")["status"]


def test_schedule_is_stored_and_shown_in_fresh_offers(cluster, framework):
    stale = framework.offer(cpus=4)
    plan = schedule(cluster.agent)
    cluster.master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule=plan)
    assert cluster.master.ok("GET_MAINTENANCE_SCHEDULE")["schedule"] == plan
    assert cluster.master.get("/maintenance/schedule") == plan
    assert framework.wait("RESCIND")["offer_id"] in stale.ids
    offer = framework.offer(lambda offer: "unavailability" in offer.parts[0])
    assert offer.parts[0]["unavailability"] == plan["windows"][0]["unavailability"]
    assert [m["id"] for m in status(cluster)["draining_machines"]] == [machine(cluster.agent)]


@pytest.mark.parametrize("answer", ["ACCEPT", "DECLINE"])
def test_answer_to_an_inverse_offer_shows_in_the_maintenance_status(cluster, framework, answer):
    framework.start()
    plan = schedule(cluster.agent)
    cluster.master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule=plan)
    (inverse,) = framework.wait("INVERSE_OFFERS")["inverse_offers"]
    assert inverse["agent_id"] == ident(cluster.agent.id)
    assert inverse["unavailability"] == plan["windows"][0]["unavailability"]
    filters = {"refuse_seconds": FOREVER}
    framework.send(f"{answer}_INVERSE_OFFERS", inverse_offer_ids=[inverse["id"]], filters=filters)

    def answers():
        (draining,) = status(cluster)["draining_machines"]
        return [(s["framework_id"]["value"], s["status"]) for s in draining.get("statuses", [])]

    settles(answers, [(framework.id, answer)])


def test_cancelling_the_schedule_rescinds_inverse_offers(cluster, framework):
    framework.start()
    cluster.master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule(cluster.agent))
    (inverse,) = framework.wait("INVERSE_OFFERS")["inverse_offers"]
    cluster.master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule={})
    assert framework.wait("RESCIND_INVERSE_OFFER") == {"inverse_offer_id": inverse["id"]}
    assert status(cluster).get("draining_machines", []) == []


def test_machine_down_removes_its_agent_until_maintenance_stops(cluster, framework, job):
    master, agent = cluster.master, cluster.agent
    task = framework.start(job.command)
    assert job.alive()
    master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule(agent))
    master.ok("START_MAINTENANCE", machines=[machine(agent)])
    framework.status(task, "TASK_LOST")
    assert framework.wait("FAILURE") == {"agent_id": ident(agent.id)}
    eventually(lambda: not job.alive())
    assert status(cluster)["down_machines"] == [machine(agent)]
    master.ok("STOP_MAINTENANCE", machines=[machine(agent)])
    assert not any(status(cluster).values())
    framework.offer(agent=cluster.start_agent(hostname=agent.hostname), cpus=4)


def test_invalid_maintenance_requests_are_rejected(cluster):
    call, agent = cluster.start().master.call, cluster.agent
    assert call("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule(agent, agent)).status == 400
    assert call("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule()).status == 400
    assert call("START_MAINTENANCE", machines=[machine(agent)]).status == 400
    assert call("UPDATE_MAINTENANCE_SCHEDULE", schedule=schedule(agent)).status == 200
    assert call("STOP_MAINTENANCE", machines=[machine(agent)]).status == 400


def test_deactivated_agent_keeps_its_tasks_but_is_not_offered(cluster, framework, job):
    task = framework.start(job.command)
    offer = framework.offer(cpus=3.5)
    assert cluster.operate("REACTIVATE_AGENT") == 400
    assert cluster.operate("DEACTIVATE_AGENT") == 200
    assert framework.wait("RESCIND")["offer_id"] in offer.ids
    assert cluster.agent_entry()["deactivated"] is True
    job.finish()
    framework.status(task, "TASK_FINISHED")
    framework.expect_no_offer()
    assert cluster.operate("REACTIVATE_AGENT") == 200
    framework.offer(cpus=4)


def test_drain_kills_tasks_within_its_grace_period_and_can_be_undone(cluster, framework, job):
    patient = {"grace_period": duration(FOREVER)}
    task = framework.start(f"trap '' TERM; {job.command}", kill_policy=patient)
    assert job.alive()
    assert cluster.operate("DRAIN_AGENT", max_grace_period={"seconds": 1}) == 200
    assert framework.status(task, "TASK_KILLED")["reason"] == "REASON_AGENT_DRAINING"
    settles(lambda: cluster.agent_entry()["drain_info"]["state"], "DRAINED")
    framework.expect_no_offer()
    assert cluster.operate("REACTIVATE_AGENT") == 200
    assert "drain_info" not in cluster.agent_entry()
    framework.run("true", cpus=4)


def test_drain_with_mark_gone_removes_the_agent_once_empty(cluster):
    framework = cluster.start().framework(capabilities=["PARTITION_AWARE"])
    task = framework.start()
    assert cluster.operate("DRAIN_AGENT", mark_gone=True) == 200
    assert framework.status(task, "TASK_GONE_BY_OPERATOR")["reason"] == "REASON_AGENT_DRAINING"
    settles(cluster.agent_entry, {})


def test_agent_marked_gone_loses_its_tasks_for_good(cluster, job):
    framework = cluster.start().framework(capabilities=["PARTITION_AWARE"])
    task = framework.start(job.command)
    assert job.alive()
    assert cluster.master.call("MARK_AGENT_GONE", agent_id=ident("stranger")).status == 404
    assert cluster.operate("MARK_AGENT_GONE") == 200
    status = framework.status(task, "TASK_GONE_BY_OPERATOR")
    assert status["reason"] == "REASON_AGENT_REMOVED_BY_OPERATOR"
    assert framework.reconcile(task, cluster.agent.id)["state"] == "TASK_GONE_BY_OPERATOR"
    eventually(lambda: not job.alive())
    assert cluster.agent_entry() == {}
    assert cluster.operate("MARK_AGENT_GONE") == 200
