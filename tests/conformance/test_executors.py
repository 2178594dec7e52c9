"""Custom executors on the v1 executor API (see executor.py)."""

import base64
import os
import time

from tests.support.builders import b64, duration, ident, scalars, tagged
from tests.support.transport import HOST
from tests.support.waiting import eventually, settles
from tests.support.workloads import Executor

ENDPOINT = "/api/v1/executor"


def test_executor_learns_who_it_is_from_its_environment_and_subscribed(cluster, framework):
    executor = Executor(framework, data=b64(b"settings"))
    executor.start()
    started, subscribed = executor.wait("STARTED"), executor.wait("SUBSCRIBED")
    seen = started["environment"]
    assert seen["MESOS_AGENT_ENDPOINT"] == f"{HOST}:{cluster.agent.port}"
    assert seen["MESOS_CHECKPOINT"] == "0"
    assert seen["MESOS_SANDBOX"] == seen["MESOS_DIRECTORY"] == started["cwd"]
    assert subscribed["executor_info"]["data"] == b64(b"settings")
    assert subscribed["framework_info"]["id"] == ident(framework.id)
    assert subscribed["agent_info"]["id"] == ident(cluster.agent.id)


def test_task_and_update_data_pass_through_and_updates_are_acknowledged(framework):
    executor = Executor(framework)
    task = executor.start(data=b64(b"\x00\xffwork"))
    assert executor.wait("LAUNCH")["task"]["data"] == b64(b"\x00\xffwork")
    status = framework.statuses(task)[0]
    assert status["data"] == b64(b"from the executor")
    assert executor.wait("ACKNOWLEDGED") == {"task_id": ident(task), "uuid": status["uuid"]}


def test_messages_travel_both_ways(framework):
    executor = Executor(framework)
    executor.start()
    executor.tell(bytes(range(256)))
    message = framework.wait("MESSAGE")
    assert base64.b64decode(message.pop("data")) == bytes(reversed(range(256)))
    assert message == executor.address


def test_tasks_share_one_executor_whose_resources_count_once_and_outlast_them(framework):
    executor = Executor(framework)
    tasks = [executor.start(), executor.start()]
    assert len(executor.events("STARTED")) == 1
    offer = framework.offer(cpus=2.75)
    assert offer.amount("cpus") == 2.75
    assert offer.parts[-1]["executor_ids"] == [ident(executor.id)]
    executor.tell(b"finish")
    for task in tasks:
        framework.status(task, "TASK_FINISHED")
    framework.offer(cpus=3.75)
    framework.expect_no_offer(cpus=4)
    assert executor.alive()


def test_executor_id_cannot_be_reused_with_a_different_definition(framework):
    executor = Executor(framework)
    executor.start()
    task = framework.launch(None, executor=executor.info | {"resources": scalars(cpus=1, mem=32)})
    assert framework.status(task, "TASK_ERROR")["reason"] == "REASON_TASK_INVALID"


def test_kill_is_forwarded_with_its_policy(framework):
    executor = Executor(framework)
    task = executor.start()
    policy = {"grace_period": duration(7)}
    framework.kill(task, kill_policy=policy)
    assert framework.status(task, "TASK_KILLED")["source"] == "SOURCE_EXECUTOR"
    assert executor.wait("KILL") == {"task_id": ident(task), "kill_policy": policy}


def test_executor_exit_fails_its_tasks_and_is_reported_with_its_wait_status(framework):
    executor = Executor(framework)
    task = executor.start()
    executor.tell(b"exit 5")
    status = framework.status(task, "TASK_FAILED")
    assert (status["source"], status["reason"]) == ("SOURCE_AGENT", "REASON_EXECUTOR_TERMINATED")
    failure = framework.wait("FAILURE")
    assert os.waitstatus_to_exitcode(failure.pop("status")) == 5
    assert failure == executor.address
    framework.offer(cpus=4, mem=1024)


def test_shutdown_reaches_the_executor_and_frees_its_resources(cluster, framework):
    executor = Executor(framework)
    task = executor.start()
    executor.tell(b"finish")
    framework.status(task, "TASK_FINISHED")
    framework.send("SHUTDOWN", **executor.address)
    executor.wait("SHUTDOWN")
    assert framework.wait("FAILURE") == executor.address | {"status": 0}
    framework.offer(cpus=4, mem=1024)
    settles(lambda: cluster.master.ok("GET_EXECUTORS").get("executors", []), [])


def test_executor_that_ignores_shutdown_is_killed_after_its_grace_period(framework):
    executor = Executor(framework, "stubborn", shutdown_grace_period=duration(2))
    executor.start()
    asked = time.monotonic()
    framework.send("TEARDOWN")
    executor.wait("SHUTDOWN")
    eventually(lambda: not executor.alive())
    assert time.monotonic() - asked >= 1.9


def test_executor_that_never_subscribes_times_out(cluster, job):
    cluster.start_master()
    cluster.start_agent(executor_registration_timeout="2secs")
    framework = cluster.framework()
    task = framework.launch(None, executor=Executor(framework, command={"value": job.command}).info)
    status = framework.status(task, "TASK_FAILED")
    assert status["reason"] == "REASON_EXECUTOR_REGISTRATION_TIMEOUT"
    eventually(lambda: not job.alive())


def test_executor_endpoint_rejects_bad_calls(cluster, framework):
    executor = Executor(framework)
    task = executor.start()
    request = cluster.agent.request
    identity = {"framework_id": ident(framework.id), "executor_id": ident(executor.id)}
    message = tagged("MESSAGE", data=b64(b"hi")) | identity
    status = {"task_id": ident(task), "state": "TASK_FINISHED", "source": "SOURCE_EXECUTOR"}
    without_uuid = tagged("UPDATE", status=status) | identity
    assert request("POST", ENDPOINT, message).status == 202
    assert request("GET", ENDPOINT).status == 405
    assert request("POST", ENDPOINT, message, {"Content-Type": "text/plain"}).status == 415
    assert request("POST", ENDPOINT, message | {"executor_id": ident("other")}).status == 400
    assert request("POST", ENDPOINT, without_uuid).status == 400
    assert cluster.tasks() == {task: "TASK_RUNNING"}
