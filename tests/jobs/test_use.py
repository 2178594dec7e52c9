"""What tasks really use, and the rule for idle GPUs, on the cores of the master and the queue."""

import pytest

from runrig._internal.master.api import metrics
from runrig._internal.net.link import messages
from runrig.wire import mesos
from runrig.wire.mesos import TaskUse
from tests.jobs.rig import Rig, job_end
from tests.master.world import World
from tests.monitoring.test_series import samples
from tests.support.builders import launch, scalars

MACHINE = "cpus:8;mem:16384;gpus:4"
HOUR = 3600
FOR_GPUS = {
    "reason": "REASON_CONTAINER_LIMITATION",
    "limitation": mesos.TaskResourceLimitation((mesos.Resource("gpus", "SCALAR"),)),
}


def report(driver, agent, only=None, **use):
    """Have the agent report the same of each running task, or of the one named."""
    keys = [key for key in agent.running() if only in (None, key[1])]
    agent.send(messages.UseReport(tuple(messages.MeasuredTask(*k, TaskUse(**use)) for k in keys)))
    driver.settle()


def orders(agent):
    kinds = messages.IdleGpuNotice, messages.EndIdleTask
    return [type(order) for order in agent.obeyed if isinstance(order, kinds)]


def idle_job(limit=None, **spec):
    rig = Rig(MACHINE)
    rig.world.quota("ml", policy={"idle_gpu_seconds": limit})
    return rig, rig.agents[0], rig.submit(role="ml/vision", gpus=1, **spec)


def gpu_framework(world):
    framework = world.framework("ml", capabilities=["GPU_RESOURCES"], checkpoint=True)
    (offer,) = framework.held()
    task = framework.task(offer, scalars(cpus=1, mem=64, gpus=2))
    framework.answer([offer], launch(task))
    return framework, task["name"]


def record_use(world, monkeypatch):
    used = []
    monkeypatch.setattr(type(world.ledger.usage), "add_use", lambda *given: used.append(given[-1]))
    return used


def test_a_job_shows_the_sum_of_its_tasks_and_an_ended_attempt_its_whole_run():
    rig, agent, job = idle_job(array="0-1")
    first, second = rig.running()
    assert rig.job(job).use is None
    report(rig, agent, first, cpus=0.5, mem=100, gpu_utilization=80, gpu_mem=1000)
    report(rig, agent, second, cpus=0.25, mem=50)
    use = rig.job(job).use
    assert (use.cpus, use.mem_mb, use.gpu_utilization, use.gpu_mem_mb) == (0.75, 150, 80, 1000)
    rig.advance(10)
    totals = TaskUse(cpu_seconds=5, gpu_seconds=2, measured_gpu_seconds=8, peak_gpu_mem=2000)
    rig.exit(first, use=totals)
    assert (rig.job(job).use.cpus, rig.job(job).use.gpu_utilization) == (0.25, None)
    rig.restart()
    rig.settle()
    use = rig.task(job).attempts[0].use
    assert (use.cpu_seconds, use.gpu_utilization, use.gpu_mem_mb) == (5, 25, 2000)
    assert use.cpus == pytest.approx(0.5, abs=0.01)


def test_after_an_hour_a_task_is_flagged_until_it_uses_its_gpus_and_is_never_ended():
    rig, agent, job = idle_job()
    report(rig, agent, gpu_idle_seconds=HOUR - 1)
    assert rig.job(job).idle_gpus is None
    report(rig, agent, gpu_idle_seconds=100 * HOUR)
    flag = rig.job(job).idle_gpus
    assert (flag.since, flag.ends_at) == (rig.now - 100 * HOUR, None)
    assert rig.task(job).attempts[0].idle_gpus == flag
    assert samples(rig.world)["role_idle_gpus", "ml"] == 1
    report(rig, agent, gpu_utilization=1)
    assert (rig.job(job).idle_gpus, orders(agent)) == (None, [])
    assert samples(rig.world)["idle_gpus",] == 0


def test_a_limit_warns_then_gives_notice_then_ends_the_task():
    rig, agent, job = idle_job(200)
    began, seen = rig.now, {}
    for idle in range(10, 220, 10):
        rig.advance(10)
        report(rig, agent, gpu_idle_seconds=idle)
        if flag := rig.job(job).idle_gpus:
            seen.setdefault(flag.ends_at - began, idle)
        for kind in orders(agent):
            seen.setdefault(kind, idle)
    assert seen == {200: 100, messages.IdleGpuNotice: 140, messages.EndIdleTask: 200}
    assert samples(rig.world)["idle_gpu_kills_total",] == 1


@pytest.mark.parametrize("change", ["new limit", "fail-over"])
def test_a_task_that_is_far_past_the_limit_still_gets_its_warning(change):
    rig, agent, job = idle_job(100 * HOUR if change == "new limit" else 2 * HOUR)
    report(rig, agent, gpu_idle_seconds=1.99 * HOUR)
    rig.advance(300)
    if change == "new limit":
        rig.world.quota("ml/vision", policy={"idle_gpu_seconds": 2 * HOUR})
    else:
        rig.restart_master()
        rig.settle()
    for _ in range(2):
        report(rig, agent, gpu_idle_seconds=9 * HOUR)
    assert (rig.job(job).idle_gpus.ends_at, orders(agent)) == (rig.now + 600, [])


def test_lifting_the_limit_spares_a_task_that_was_warned():
    rig, agent, job = idle_job(10)
    report(rig, agent, gpu_idle_seconds=9)
    rig.world.quota("ml", policy={})
    rig.advance(20)
    report(rig, agent, gpu_idle_seconds=29)
    assert (rig.job(job).idle_gpus, messages.EndIdleTask in orders(agent)) == (None, False)


@pytest.mark.parametrize("spec", [{"retries": 5}, {"service": True}])
def test_a_task_that_was_ended_for_idle_gpus_fails_and_is_not_run_again(spec):
    rig, agent, job = idle_job(2 * HOUR, **spec)
    report(rig, agent, gpu_idle_seconds=2 * HOUR)
    use = TaskUse(gpu_idle_seconds=2 * HOUR)
    rig.end(rig.running()[0], "TASK_FAILED", job_end=job_end(0), use=use, **FOR_GPUS)
    rig.advance(100)
    view = rig.job(job)
    assert (view.state, view.exit_code, view.idle_gpus) == ("failed", 125, None)
    assert (rig.outcomes(job), "unused for 2h" in view.cause) == (["idle_gpus"], True)


def test_a_frameworks_scheduler_is_warned_but_never_sent_figures():
    world = World()
    agent = world.agent(MACHINE)
    world.quota("ml", policy={"idle_gpu_seconds": 2 * HOUR})
    framework, task = gpu_framework(world)
    report(world, agent, gpu_idle_seconds=HOUR)
    warning = framework.statuses[task]
    assert (warning.state, "ended in 1h" in warning.message) == ("TASK_RUNNING", True)
    agent.finish((framework.id, task), use=TaskUse(cpu_seconds=1))
    world.settle()
    assert (framework.statuses[task].state, framework.statuses[task].use) == ("TASK_FINISHED", None)
    assert not (world.cluster.use or world.cluster.idle_gpu_tasks or world.cluster.use_by_role)


def test_the_metrics_have_what_was_measured_and_nothing_for_the_rest():
    world = World()
    agent = world.agent(MACHINE)
    gpu_framework(world)
    report(world, agent, cpus=0.5, mem=30)
    assert [key for key in samples(world) if key[0] == "use"] == [("use", "cpus"), ("use", "mem")]
    report(world, agent, cpus=0.25, gpu_utilization=25, gpu_mem=700)
    found = samples(world)
    assert (found["role_use", "ml", "gpus"], found["gpu_utilization_ratio",]) == (0.5, 0.25)
    assert metrics.snapshot(world.cluster)["master/use/cpus"] == 0.25


def test_use_is_counted_once_through_restarts_of_the_agent_and_the_master(monkeypatch):
    world = World()
    agent, used = world.agent(MACHINE), record_use(world, monkeypatch)
    framework, task = gpu_framework(world)
    for total in (10, 7, 12):  # A restarted agent begins from its checkpoint.
        report(world, agent, cpu_seconds=total)
    world.restart()
    reported = messages.MeasuredTask(framework.id, task, TaskUse(cpu_seconds=12))
    agent.register["reported_use"] = (reported,)
    agent.connect()
    world.settle()
    report(world, agent, cpu_seconds=20)
    agent.finish((framework.id, task), use=TaskUse(cpu_seconds=21))
    agent.connect()  # The last status comes again.
    world.settle()
    assert sum(each["cpus"] for each in used) == 21_000
