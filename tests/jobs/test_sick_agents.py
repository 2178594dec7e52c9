"""Launches that fail for the machine's reasons, retries, and agents that are set aside."""

import random

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.queue.core.execution.launch_failures import ANSWER_SECONDS
from runrig._internal.queue.core.model.exclusions import FIRST_PAUSE_SECONDS
from runrig.wire import mesos
from tests.jobs.rig import Rig

ONE, FOUR = "cpus:1;mem:1024", "cpus:4;mem:1024"
NO_DIRECTORY = "Cannot enter the working directory '/nfs': No such file or directory"


def on(agent):
    return [task_id for _, task_id in agent.running()]


def fail_launch(rig, task_id, **end):
    reason = "REASON_CONTAINER_LAUNCH_FAILED"
    end = mesos.JobTaskEnd(output=mesos.JobOutput(False), **end)
    rig.end(task_id, "TASK_FAILED", reason=reason, message=NO_DIRECTORY, job_end=end)


def beside_a_busy_agent():
    """Return the rig, the agent that is free, and the job on the other."""
    rig = Rig(ONE, ONE)
    blocker = rig.submit(command=["other"])
    return rig, next(agent for agent in rig.agents if not on(agent)), blocker


@pytest.mark.parametrize("options", [{}, {"no_requeue": True}])
def test_a_launch_waits_for_a_busy_agent_that_has_what_the_free_one_lacks(options):
    rig, sick, blocker = beside_a_busy_agent()
    asked = []
    rig.has = lambda agent_id, needs: asked.append(needs) or agent_id != sick.id
    job = rig.submit(cwd="/nfs", **options)
    fail_launch(rig, *rig.running(job))
    rig.advance(FIRST_PAUSE_SECONDS - 1)
    assert (rig.state(job), rig.outcomes(job)) == ("waiting", ["machine_fault"])
    assert {(needs.user, needs.directory, needs.program) for needs in asked} == {
        ("ann", "/nfs", "work")
    }
    assert f"kept off {sick.info.hostname}" in rig.why(job)
    other = rig.submit(command=["unaffected"])
    assert on(sick) == rig.running(other)
    rig.finish(blocker)
    rig.finish(job)
    assert rig.outcomes(job) == ["machine_fault", "succeeded"]


@pytest.mark.parametrize("answer", [False, True], ids=["all lack it", "all have it"])
def test_a_launch_that_would_fail_anywhere_fails_at_once_although_others_are_busy(answer):
    rig, _, _ = beside_a_busy_agent()
    rig.has = lambda agent_id, needs: answer
    job = rig.submit()
    fail_launch(rig, *rig.running(job), start_failure=127)
    assert (rig.job(job).exit_code, rig.outcomes(job)) == (127, ["error"])
    assert rig.job(job).set_aside == ()


def test_a_launch_fails_if_no_agent_answers_and_is_judged_again_after_a_crash():
    rig, _, _ = beside_a_busy_agent()
    rig.has = None
    job = rig.submit()
    fail_launch(rig, *rig.running(job))
    assert rig.state(job) == "running"
    rig.restart()
    rig.advance(ANSWER_SECONDS + 1)
    assert rig.outcomes(job) == ["error"]


def test_a_fault_that_every_agent_owns_to_is_tried_once_on_each():
    rig = Rig(ONE, ONE, ONE)
    job = rig.submit()
    while running := rig.running(job):
        fail_launch(rig, *running, machine_fault=True)
    assert rig.outcomes(job) == ["machine_fault", "machine_fault", "error"]
    assert len({attempt.host for attempt in rig.task(job).attempts}) == 3


def test_an_array_leaves_an_agent_that_cannot_start_it_and_tries_it_again_later():
    rig = Rig(FOUR, FOUR)
    sick = rig.agents[1]
    job = rig.submit(array="1-48")
    for task_id in on(sick):
        fail_launch(rig, task_id)
    (aside,) = rig.job(job).set_aside
    assert (aside.host, aside.failures, on(sick)) == (sick.info.hostname, 4, [])
    assert "/nfs" in aside.cause
    rig.advance(FIRST_PAUSE_SECONDS + 1)
    assert (len(on(sick)), rig.job(job).set_aside) == (4, ())
    rig.finish(job)
    assert rig.job(job).counts["succeeded"] == 48


def test_a_gang_goes_round_a_sick_agent():
    rig = Rig(ONE, ONE, ONE)
    job = rig.submit(nodes=2)
    sick = next(agent for agent in rig.agents if on(agent))
    fail_launch(rig, *on(sick), machine_fault=True)
    rig.advance(1)
    assert len(rig.running(job)) == 2 and not on(sick)
    rig.finish(job)
    assert rig.state(job) == "succeeded"


def test_a_task_that_loses_its_gpu_runs_again_for_free_but_not_for_ever():
    rig = Rig(ONE)
    job = rig.submit()
    while running := rig.running(job):
        end = mesos.JobTaskEnd(9, machine_fault=True)
        rig.end(*running, "TASK_FAILED", message="GPU 0: Xid 79", job_end=end)
    assert rig.outcomes(job) == [*3 * ["machine_fault"], "error"]


def test_a_retry_goes_to_another_agent_that_has_room_and_otherwise_stays():
    rig = Rig(FOUR, FOUR)
    job = rig.submit(retries=4)
    for _ in range(3):
        rig.exit(*rig.running(job), 1)
    first, second, *_ = hosts = [attempt.host for attempt in rig.task(job).attempts]
    assert first != second and hosts == [first, second, first, second]
    rig.submit(cpus=4, command=["other"])
    rig.exit(*rig.running(job), 1)
    assert rig.running(job) and rig.task(job).attempts[-1].host == second


def test_a_retry_in_a_full_cluster_leaves_its_slot_to_a_fresh_task():
    rig = Rig(ONE, ONE)
    first, second = rig.agents
    job = rig.submit(array="1-5", retries=1)
    (failed,) = on(first)
    rig.exit(failed, 1)
    rig.exit(*on(second))
    assert (on(first), on(second)) == ([f"{job}.3.1"], [f"{failed[:-1]}2"])


@pytest.mark.parametrize("is_array", [True, False], ids=["an array", "separate jobs"])
def test_agents_that_fail_what_another_runs_are_set_aside_and_tried_with_one_task(is_array):
    rig = Rig(FOUR, FOUR, FOUR)
    sick = rig.agents[1:]
    specs = (
        [{"array": "1-60"}] if is_array else [{"command": ["fit.sh", f"s{n}"]} for n in range(60)]
    )
    jobs = rig.submit_all(*({"mem": "64M"} | spec for spec in specs))

    def fail_all_on_the_sick():
        failures = 0
        while running := [task_id for agent in sick for task_id in on(agent)]:
            rig.exit(running[0], 1)
            failures += 1
        return failures

    assert fail_all_on_the_sick() <= 20
    assert {each.agent_id for each in rig.job(jobs[-1]).set_aside} == {a.id for a in sick}
    rig.advance(FIRST_PAUSE_SECONDS + 1)
    assert fail_all_on_the_sick() == 2
    rig.advance(FIRST_PAUSE_SECONDS + 1)
    assert fail_all_on_the_sick() == 0
    rig.advance(FIRST_PAUSE_SECONDS)
    rig.exit(*on(sick[0]))
    assert len(on(sick[0])) == 4


def test_an_agent_on_which_its_trial_lasts_takes_more_again():
    rig = Rig(FOUR, FOUR)
    sick = rig.agents[1]
    rig.submit(array="1-60")
    while on(sick):
        rig.exit(on(sick)[0], 1)
    rig.advance(3 * FIRST_PAUSE_SECONDS + 1)
    assert len(on(sick)) == 4


def test_an_array_that_fails_everywhere_waits_for_nothing():
    rig = Rig(FOUR, FOUR, FOUR)
    job = rig.submit(array="1-100")
    while running := rig.running(job):
        rig.exit(running[0], 1)
    assert rig.job(job).counts["failed"] == 100


def test_tasks_that_fail_by_chance_set_no_agent_aside():
    rig, chance = Rig(FOUR, FOUR, FOUR), random.Random(1)
    job = rig.submit(array="1-400")
    while running := rig.running(job):
        rig.exit(chance.choice(running), int(chance.random() < 0.4))
        assert rig.job(job).set_aside == ()
    assert rig.state(job) == "failed"


@pytest.mark.parametrize(("mistake", "later"), [("--typo", 0), ("--rate=x", 100)])
def test_a_mistake_is_not_blamed_on_the_agent_beside_a_job_without_it(mistake, later):
    rig = Rig(FOUR, FOUR)
    rig.submit(command=["python", "train.py", "--rate=1"], cpus=4)
    rig.advance(later)
    job = rig.submit(command=["python", "train.py", mistake], array="1-40")
    while running := rig.running(job):
        rig.exit(running[0], 2)
    assert rig.job(job).counts["failed"] == 40


def test_one_task_that_can_start_nowhere_fails_and_holds_up_no_other():
    rig = Rig(ONE, ONE)
    job = rig.submit(array="1-5")
    for _ in range(5):
        while running := [each for each in rig.running(job) if each != f"{job}.1.1"]:
            if running[0].startswith(f"{job}.2."):
                fail_launch(rig, running[0])
            else:
                rig.exit(running[0])
        rig.advance(FIRST_PAUSE_SECONDS)
    assert (rig.outcomes(job, 2), rig.job(job).counts["succeeded"]) == (
        ["machine_fault", "error"],
        3,
    )


@pytest.mark.parametrize("has_run", [False, True], ids=["launches", "GPUs"])
def test_a_gangs_free_attempts_end_whichever_ranks_fail(has_run):
    rig = Rig(*12 * [ONE])
    job = rig.submit(nodes=4)
    for attempt in range(40):
        if running := sorted(rig.running(job)):
            if has_run:
                rig.end(
                    running[attempt % 4],
                    "TASK_FAILED",
                    job_end=mesos.JobTaskEnd(9, machine_fault=True),
                )
            else:
                fail_launch(rig, running[attempt % 4], machine_fault=True)
        rig.advance(FIRST_PAUSE_SECONDS + 1)
    assert rig.state(job) == "failed"


def test_a_launch_is_judged_on_a_fresh_inventory_after_the_queues_restart():
    rig = Rig(ONE, ONE)
    job = rig.submit()
    rig.restart()
    fail_launch(rig, *rig.running(job), machine_fault=True)
    assert rig.outcomes(job) == ["machine_fault", None]
    assert [each.failures for each in rig.job(job).set_aside] == [1]


def test_a_gang_that_is_not_requeued_spends_a_retry_on_a_sick_agent():
    rig = Rig(ONE, ONE, ONE)
    job = rig.submit(nodes=2, no_requeue=True, retries=1)
    fail_launch(rig, rig.running(job)[0], machine_fault=True)
    rig.finish(job)
    assert rig.state(job) == "succeeded"


def test_a_task_that_no_agent_can_start_fails_at_once_although_its_job_runs():
    rig = Rig(ONE, ONE)
    rig.has = lambda agent_id, needs: needs.program != "t2"
    job = rig.submit(command=["t{index}"], array="1-5")
    fail_launch(rig, f"{job}.2.1", start_failure=127)
    assert (rig.outcomes(job, 2), len(rig.running(job))) == (["error"], 2)


def test_a_launch_waits_for_an_agent_that_is_away_until_that_is_down():
    rig = Rig(ONE, ONE, agent_ping_timeout=10, max_agent_ping_timeouts=2)
    rig.agents[0].disconnect()
    job = rig.submit()
    fail_launch(rig, *rig.running(job))
    assert (rig.state(job), rig.outcomes(job)) == ("waiting", ["machine_fault"])
    rig.advance(FIRST_PAUSE_SECONDS + 20)
    fail_launch(rig, *rig.running(job))
    assert rig.outcomes(job) == ["machine_fault", "error"]
    host = rig.agents[0].info.hostname
    with pytest.raises(Refusal, match=f"{host} is down"):
        rig.submit(on={"host": host})


def test_an_arrays_retries_are_kept_for_an_agent_that_has_yet_to_try_it():
    rig, sick, blocker = beside_a_busy_agent()
    job = rig.submit(array="1-30", retries=1)
    while on(sick):
        rig.exit(*on(sick), 1)
    rig.finish(blocker)
    rig.finish(job)
    assert rig.job(job).counts["succeeded"] == 30


def test_retries_do_not_go_from_one_sick_agent_to_the_next():
    rig = Rig(*5 * [FOUR])
    job = rig.submit(array="1-60", retries=1)
    while running := rig.running(job):
        doomed = [task_id for agent in rig.agents[2:] for task_id in on(agent)]
        rig.exit((doomed or running)[0], int(bool(doomed)))
    assert rig.job(job).counts["succeeded"] == 60
