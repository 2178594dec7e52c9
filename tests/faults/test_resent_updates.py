"""MESOS-2198: a resent TASK_FAILED was taken for a failure of the task's next run."""

from tests.support.waiting import settles


def test_a_resent_failure_can_be_told_from_the_next_run_with_the_same_id(cluster, job):
    framework = cluster.start().framework(ack=False)
    task = framework.launch("exit 1", task_id="reused")
    while (failure := framework.status(task))["state"] != "TASK_FAILED":
        framework.ack(failure)
    resent = framework.status(task, "TASK_FAILED")
    assert (resent["uuid"], resent["timestamp"]) == (failure["uuid"], failure["timestamp"])
    framework.ack(failure)
    settles(cluster.tasks, {})
    first_run = framework.statuses(task)

    framework.auto_ack = True
    framework.start(job.command, task_id=task)
    assert framework.ack(resent).status == 202  # Late, and not about this run.
    assert cluster.tasks() == {task: "TASK_RUNNING"}
    job.finish()
    framework.status(task, "TASK_FINISHED")

    second_run = framework.statuses(task)[len(first_run) :]
    assert "TASK_FAILED" not in [status["state"] for status in second_run]
    assert not {s["uuid"] for s in first_run} & {s["uuid"] for s in second_run}
