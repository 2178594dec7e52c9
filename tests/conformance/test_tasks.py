"""Launching, running and killing command tasks."""

import time

import pytest

from tests.support.builders import duration, ident, labels, launch, ports, scalars, task_info
from tests.support.resources import port_set
from tests.support.waiting import FOREVER, eventually, settles
from tests.support.workloads import Job

IGNORE_TERM = "trap '' TERM; "


def grace(seconds):
    return {"grace_period": duration(seconds)}


def test_shell_task_runs_finishes_and_returns_its_resources(cluster, framework, tmp_path):
    task = framework.run(f"echo $((6 * 7)) > {tmp_path}/out")
    assert (tmp_path / "out").read_text() == "42\n"
    statuses = [s for s in framework.statuses(task) if s["state"] != "TASK_STARTING"]
    assert [s["state"] for s in statuses] == ["TASK_RUNNING", "TASK_FINISHED"]
    assert statuses[0]["uuid"] != statuses[1]["uuid"]
    for status in statuses:
        assert (status["source"], status["agent_id"]) == (
            "SOURCE_EXECUTOR",
            ident(cluster.agent.id),
        )
        assert status["timestamp"] == pytest.approx(time.time(), abs=120)
    framework.offer(cpus=4, mem=1024)
    settles(lambda: cluster.tasks("completed_tasks"), {task: "TASK_FINISHED"})


def test_argv_task_gets_its_arguments_untouched_by_a_shell(framework, tmp_path):
    names = ["two words", "$HOME", "a;b"]
    arguments = ["argv0", *(str(tmp_path / name) for name in names)]
    framework.run({"shell": False, "value": "touch", "arguments": arguments})
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(names)


def test_task_starts_in_its_sandbox_with_its_own_and_the_mesos_variables(
    cluster, framework, tmp_path
):
    variables = [{"name": "GREETING", "value": "héllo = world"}]
    command = f"(env; echo CWD=$(pwd -P)) > {tmp_path}/env"
    task = framework.run({"value": command, "environment": {"variables": variables}})
    lines = (tmp_path / "env").read_text().splitlines()
    seen = dict(line.split("=", 1) for line in lines if "=" in line)
    assert seen["GREETING"] == "héllo = world"
    assert seen["MESOS_SANDBOX"] == seen["CWD"] == cluster.sandbox(task)
    assert seen["MESOS_FRAMEWORK_ID"] == framework.id
    assert seen["MESOS_EXECUTOR_ID"] == task
    assert seen["MESOS_ALLOCATION_ROLE"] == "dev"
    assert "CONFORMANCE_CLUSTER" not in seen, "the agent's own environment leaked"


@pytest.mark.parametrize(
    "command",
    ["exit 3", "kill -9 $$", {"shell": False, "value": "/no/such/program"}],
    ids=["exit-code", "signal", "missing-program"],
)
def test_unsuccessful_command_fails_the_task(cluster, framework, command):
    task = framework.launch(command)
    assert framework.status(task, "TASK_FAILED")["message"]
    framework.offer(cpus=4, mem=1024)


def test_kill_sends_sigterm_and_reports_killed(framework, job, tmp_path):
    task = framework.start(f"trap 'touch {tmp_path}/term; exit 1' TERM; {job.command}")
    assert job.alive()
    framework.kill(task)
    framework.status(task, "TASK_KILLED")
    assert (tmp_path / "term").exists()
    assert "TASK_KILLING" not in [status["state"] for status in framework.statuses(task)]


def test_kill_ends_the_children_of_a_task_too(framework, job):
    task = framework.start(f"sh -c '{job.command}' & wait")
    assert job.alive()
    framework.kill(task)
    framework.status(task, "TASK_KILLED")
    eventually(lambda: not job.alive())


def test_task_that_ignores_sigterm_gets_its_grace_period_then_sigkill(framework, job):
    task = framework.start(IGNORE_TERM + job.command, kill_policy=grace(4))
    assert job.alive()
    asked = time.monotonic()
    framework.kill(task)
    framework.status(task, "TASK_KILLED")
    assert time.monotonic() - asked >= 3.9
    eventually(lambda: not job.alive())


def test_killing_is_reported_and_a_second_kill_can_shorten_the_grace_period(cluster, job):
    framework = cluster.start().framework(capabilities=["TASK_KILLING_STATE"])
    task = framework.start(IGNORE_TERM + job.command, kill_policy=grace(FOREVER))
    assert job.alive()
    framework.kill(task)
    framework.status(task, "TASK_KILLING")
    assert job.alive()
    framework.kill(task, kill_policy=grace(0))
    framework.status(task, "TASK_KILLED")


def test_killing_an_unknown_task_is_answered_like_reconciliation(framework):
    framework.kill("ghost")
    assert framework.status("ghost", "TASK_LOST")["reason"] == "REASON_RECONCILIATION"


def test_task_fails_when_it_outlives_max_completion_time(framework, job):
    task = framework.launch(job.command, max_completion_time=duration(2))
    assert framework.status(task, "TASK_FAILED")["reason"] == "REASON_MAX_COMPLETION_TIME_REACHED"
    eventually(lambda: not job.alive())
    framework.run("true", max_completion_time=duration(FOREVER))


def test_invalid_tasks_get_task_error_and_consume_nothing(cluster, framework):
    executor = {"executor_id": ident("e"), "command": {"value": "true"}}
    cases = {
        "more-than-offered": {"cpus": 5},
        "negative-amount": {"cpus": -1},
        "no-resources": {"resources": []},
        "resource-not-on-agent": {"extra": scalars(widgets=1)},
        "port-not-offered": {"extra": [ports(80, 80)]},
        "fractional-gpu": {"extra": scalars(gpus=0.5)},
        "neither-command-nor-executor": {"command": None},
        "both-command-and-executor": {"executor": executor},
        "slash/in-id": {},
        "negative-grace-period": {"kill_policy": grace(-1)},
        "negative-completion-time": {"max_completion_time": duration(-1)},
        "health-check-without-command": {"health_check": {"type": "COMMAND"}},
        "limit-below-request": {"limits": {"cpus": {"value": 0.1}}},
        "wrong-agent": {"agent_id": "elsewhere"},
    }
    for name, fields in cases.items():
        task = task_info(**{"agent_id": cluster.agent.id, "task_id": name} | fields)
        framework.accept(framework.offer(cpus=4, mem=1024), launch(task))
        status = framework.status(name)
        assert (status["state"], status["reason"]) == ("TASK_ERROR", "REASON_TASK_INVALID"), name
        assert status["source"] == "SOURCE_MASTER"
    assert cluster.tasks() == {}


def test_id_of_a_live_task_cannot_be_reused(cluster, framework, job):
    framework.start(job.command, task_id="twin")
    framework.launch(task_id="twin")
    assert framework.status("twin", "TASK_ERROR")["reason"] == "REASON_TASK_INVALID"
    assert cluster.tasks() == {"twin": "TASK_RUNNING"}
    assert job.alive()


def test_tasks_of_one_launch_are_admitted_in_order_while_they_fit(framework):
    offer = framework.offer(cpus=4)
    sizes = {"first": 3, "too-big": 2, "last": 1}
    tasks = [task_info(offer.agent_id, task_id=name, cpus=cpus) for name, cpus in sizes.items()]
    framework.accept(offer, launch(*tasks))
    framework.status("first", "TASK_RUNNING")
    framework.status("too-big", "TASK_ERROR")
    framework.status("last", "TASK_RUNNING")


def test_scalars_add_up_exactly_to_three_decimals(cluster, tmp_path):
    framework = cluster.start("cpus:0.6;mem:1024;disk:1024").framework()
    jobs = {cpus: Job(tmp_path) for cpus in (0.1, 0.2, 0.3004)}
    for cpus, job in jobs.items():
        framework.start(job.command, offer=framework.offer(cpus=round(cpus, 3)), cpus=cpus)
    assert framework.offer(mem=832).amount("cpus") == 0
    jobs[0.1].finish()
    jobs[0.2].finish()
    framework.decline(framework.offer(cpus=0.3))
    resources = framework.offer(cpus=0.3).resources
    assert [r["scalar"] for r in resources if r["name"] == "cpus"] == [{"value": 0.3}]


def test_ports_in_use_are_missing_from_offers_until_the_task_ends(framework, job):
    everything = set(range(31000, 31010))
    framework.start(job.command, offer=framework.offer(cpus=4), extra=[ports(31003, 31005)])
    assert port_set(framework.offer(cpus=3.5).resources) == everything - {31003, 31004, 31005}
    job.finish()
    assert port_set(framework.offer(cpus=4).resources) == everything


def test_labels_and_discovery_info_are_reported_back(cluster, framework):
    discovery = {"visibility": "CLUSTER", "name": "web", "ports": {"ports": [{"number": 80}]}}
    framework.start(name="front end", labels=labels(tier="gold"), discovery=discovery)
    (task,) = cluster.master.ok("GET_TASKS")["tasks"]
    assert (task["name"], task["labels"]) == ("front end", labels(tier="gold"))
    assert task["discovery"] == discovery
    (task,) = cluster.master.get("/tasks")["tasks"]
    assert task["labels"] == labels(tier="gold")["labels"]
