"""Crashes and restarts of agent and master; agents that stop answering."""

import pytest

from tests.support.builders import ident, quota, reserved, scalar, schedule, tagged, volume, with_id
from tests.support.cluster import FAST_PINGS
from tests.support.resources import volumes
from tests.support.waiting import DEADLINE, FOREVER, eventually, settles
from tests.support.workloads import Executor

DURABLE = {"checkpoint": True, "failover_timeout": FOREVER}


def restart_agent(cluster):
    cluster.agent.restart()
    eventually(lambda: "reregistered_time" in cluster.agent_entry())


def test_checkpointed_task_survives_an_agent_crash_and_stays_under_control(cluster, job):
    framework = cluster.start().framework(**DURABLE)
    task = framework.start(job.command)
    restart_agent(cluster)
    assert cluster.agent_entry()["agent_info"]["id"] == ident(cluster.agent.id)
    assert job.alive()
    assert framework.reconcile(task)["state"] == "TASK_RUNNING"
    framework.kill(task)
    framework.status(task, "TASK_KILLED")
    eventually(lambda: not job.alive())
    framework.offer(cpus=4)


@pytest.mark.parametrize(("code", "state"), [(0, "TASK_FINISHED"), (1, "TASK_FAILED")])
def test_outcome_reached_while_the_agent_was_down_is_reported(cluster, job, code, state):
    framework = cluster.start().framework(**DURABLE)
    task = framework.start(f"{job.command}; exit {code}")
    assert job.alive()
    cluster.agent.kill()
    job.finish()
    eventually(lambda: not job.alive())
    cluster.agent.start()
    assert framework.status(task, state)["uuid"]


def test_unacknowledged_update_survives_an_agent_crash(cluster):
    framework = cluster.start().framework(ack=False, **DURABLE)
    task = framework.launch()
    first = framework.status(task)
    cluster.agent.kill()
    seen = len(framework.statuses(task))
    cluster.agent.start()
    assert eventually(lambda: framework.statuses(task)[seen:])[0]["uuid"] == first["uuid"]


def test_task_without_checkpointing_is_lost_in_an_agent_crash(cluster, job):
    framework = cluster.start().framework()
    task = framework.start(job.command)
    assert job.alive()
    cluster.agent.restart()
    framework.status(task, "TASK_LOST")
    eventually(lambda: not job.alive())
    framework.offer(cpus=4)


def test_custom_executor_subscribes_again_after_an_agent_crash(cluster):
    framework = cluster.start().framework(**DURABLE)
    executor = Executor(framework)
    task = executor.start()
    restart_agent(cluster)
    settles(lambda: len(executor.events("SUBSCRIBED")), 2)
    executor.tell(b"finish")
    framework.status(task, "TASK_FINISHED")
    assert len(executor.events("STARTED")) == len(executor.events("LAUNCH")) == 1


def test_reservations_and_volumes_survive_the_crash_of_both_servers(cluster, framework):
    disk = reserved(scalar("disk", 100))
    reserve, create = tagged("RESERVE", resources=[disk]), tagged("CREATE", volumes=[volume(disk)])
    framework.accept(framework.offer(disk=1024), reserve, with_id(create, "create"))
    assert framework.operation_status("create")["state"] == "OPERATION_FINISHED"
    offer = framework.offer(lambda offer: offer.volumes, cpus=1)
    framework.run("echo kept > data/file", offer=offer, extra=[volume(disk)])
    cluster.agent.kill()
    cluster.master.restart()
    restart_agent(cluster)
    assert volumes(cluster.total()) == {"vol": 100}
    heir = cluster.framework()
    offer = heir.offer(lambda offer: offer.volumes, cpus=1)
    heir.run("grep kept data/file", offer=offer, extra=[volume(disk)])


def test_agent_refuses_to_recover_with_fewer_resources(cluster):
    cluster.start().framework(**DURABLE).run("true")
    agent = cluster.agent
    agent.kill()
    agent.spawn(resources="cpus:1;mem:128;disk:128")
    assert agent.process.wait(DEADLINE) != 0


def test_restarted_master_relearns_tasks_and_frameworks_from_agents(cluster, job):
    framework = cluster.start(**FAST_PINGS).framework(**DURABLE)
    task = framework.start(job.command, cpus=1)
    cluster.master.restart()
    framework.stream.wait_closed()
    settles(cluster.tasks, {task: "TASK_RUNNING"})
    entry = cluster.frameworks()[framework.id]
    assert (entry["recovered"], entry["connected"]) == (True, False)
    framework.subscribe()
    assert framework.reconcile(task)["state"] == "TASK_RUNNING"
    assert framework.offer(agent=cluster.agent, cpus=3).amount("cpus") == 3
    job.finish()
    framework.status(task, "TASK_FINISHED")


def test_outcome_reached_while_the_master_was_down_is_reported(cluster, job):
    framework = cluster.start(**FAST_PINGS).framework(**DURABLE)
    task = framework.start(job.command)
    assert job.alive()
    cluster.master.kill()
    job.finish()
    eventually(lambda: not job.alive())
    cluster.master.start()
    assert framework.subscribe().status(task, "TASK_FINISHED")["uuid"]


def test_restarted_master_remembers_quota_weights_schedule_and_agents(cluster):
    master = cluster.start().master
    config, plan = quota("dev", limits={"cpus": 2}), schedule(cluster.agent)
    weights = [{"role": "dev", "weight": 2}]
    master.ok("UPDATE_QUOTA", quota_configs=[config])
    master.ok("UPDATE_WEIGHTS", weight_infos=weights)
    master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule=plan)
    cluster.agent.kill()
    master.restart()
    assert master.ok("GET_QUOTA")["status"]["configs"] == [config]
    assert master.ok("GET_WEIGHTS")["weight_infos"] == weights
    assert master.ok("GET_MAINTENANCE_SCHEDULE")["schedule"] == plan
    assert [a["id"] for a in master.ok("GET_AGENTS")["recovered_agents"]] == [
        ident(cluster.agent.id)
    ]


def test_partition_aware_task_is_unreachable_while_its_agent_is_silent(cluster, job):
    framework = cluster.start(**FAST_PINGS).framework(capabilities=["PARTITION_AWARE"], **DURABLE)
    task = framework.start(job.command)
    cluster.agent.pause()
    assert framework.status(task, "TASK_UNREACHABLE")["unreachable_time"]
    assert cluster.tasks("unreachable_tasks") == {task: "TASK_UNREACHABLE"}
    assert framework.reconcile(task, cluster.agent.id)["state"] == "TASK_UNREACHABLE"
    cluster.agent.resume()
    settles(cluster.tasks, {task: "TASK_RUNNING"})
    framework.status(task, "TASK_RUNNING", lambda s: s.get("reason") == "REASON_AGENT_REREGISTERED")
    job.finish()
    framework.status(task, "TASK_FINISHED")


def test_silent_agent_is_removed_with_its_offers_and_classic_tasks_are_lost(cluster):
    framework = cluster.start(**FAST_PINGS).framework(**DURABLE)
    task = framework.start()
    offer = framework.offer(cpus=3.5)
    cluster.agent.pause()
    assert framework.status(task, "TASK_LOST")["reason"] == "REASON_AGENT_REMOVED"
    assert framework.wait("RESCIND")["offer_id"] in offer.ids
    assert framework.wait("FAILURE") == {"agent_id": ident(cluster.agent.id)}
    assert cluster.agent_entry() == {}
