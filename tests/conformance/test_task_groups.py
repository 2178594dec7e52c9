"""Task groups: launched as a whole and, under the default executor, ended as a whole."""

from tests.support.builders import SLEEP, default_executor, ident, launch_group, task_info
from tests.support.waiting import eventually
from tests.support.workloads import Executor


def start_group(framework, executor=None, **commands):
    """Launch one task per keyword and wait until all are running."""
    offer = framework.offer(cpus=2, mem=256, disk=32)
    tasks = [task_info(offer.agent_id, command, task_id=name) for name, command in commands.items()]
    framework.accept(offer, launch_group(executor or default_executor(framework), *tasks))
    for name in commands:
        framework.status(name, "TASK_RUNNING")


def test_group_runs_until_its_last_task_finishes(framework, job):
    start_group(framework, quick="true", slow=job.command)
    assert framework.status("quick", "TASK_FINISHED")["executor_id"] == ident("pod")
    assert framework.offer(cpus=3).amount("cpus") == 3
    assert job.alive()
    job.finish()
    framework.status("slow", "TASK_FINISHED")
    framework.offer(cpus=4, mem=1024, disk=1024)


def test_failure_of_one_task_kills_the_rest_of_its_group(framework, job):
    start_group(framework, faulty=f"{job.command}; exit 1", bystander=SLEEP)
    job.finish()
    framework.status("faulty", "TASK_FAILED")
    framework.status("bystander", "TASK_KILLED")


def test_kill_takes_the_whole_group_but_spares_other_groups_of_the_executor(
    cluster, framework, job
):
    start_group(framework, target=SLEEP, sibling=job.command)
    start_group(framework, neighbour=SLEEP)
    assert job.alive()
    framework.kill("target")
    framework.status("target", "TASK_KILLED")
    framework.status("sibling", "TASK_KILLED")
    eventually(lambda: not job.alive())
    framework.expect_none("UPDATE", lambda update: update["status"]["state"] == "TASK_KILLED")
    assert cluster.tasks()["neighbour"] == "TASK_RUNNING"


def test_one_invalid_task_rejects_the_whole_group(cluster, framework):
    offer = framework.offer(cpus=4)
    good = task_info(offer.agent_id, task_id="good")
    bad = task_info(offer.agent_id, task_id="bad", cpus=3.5)
    framework.accept(offer, launch_group(default_executor(framework), good, bad))
    for name in ("good", "bad"):
        assert framework.status(name, "TASK_ERROR")["reason"] == "REASON_TASK_GROUP_INVALID"
    assert cluster.tasks() == {}
    framework.offer(cpus=4)


def test_each_task_of_a_group_has_its_own_sandbox_under_the_executors(cluster, framework):
    start_group(framework, a="echo $((1 + 1))nd", b="echo $((1 + 2))rd")
    for name in "ab":
        framework.status(name, "TASK_FINISHED")
    for name, expected, foreign in (("a", "2nd", "3rd"), ("b", "3rd", "2nd")):
        path = f"{cluster.sandbox('pod')}/tasks/{name}/stdout"
        output = cluster.agent.get("/files/read", path=path, offset=0)["data"]
        assert expected in output
        assert foreign not in output


def test_custom_executor_receives_a_group_in_one_event(framework):
    resources = default_executor(framework)["resources"]
    executor = Executor(framework, type="CUSTOM", resources=resources)
    start_group(framework, executor.info, a=SLEEP, b=SLEEP)
    tasks = executor.wait("LAUNCH_GROUP")["task_group"]["tasks"]
    assert [task["task_id"]["value"] for task in tasks] == ["a", "b"]
