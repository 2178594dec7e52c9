"""Jobs that wait for tasks, for each task in turn, or for a failure, on the cores."""

import random

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.queue.core import audit
from runrig._internal.queue.core.model.index_set import IndexSet, union
from runrig._internal.queue.core.model.state import QueueBounds, progress_key
from runrig._internal.queue.core.requests import retention
from tests.jobs.rig import Rig

AGENT = "cpus:16;mem:16384"


@pytest.fixture(params=[100, 0], ids=["in memory", "in the history"])
def rig(request):
    bounds = QueueBounds(ended_jobs=request.param, ended_tasks=request.param)
    rig = Rig(AGENT, bounds=bounds)
    yield rig
    audit.check(rig.queue)


def stages(rig, array="1-3", **options):
    return rig.submit_all(
        {"name": "align", "array": array},
        {"name": "count", "array": array, "after_each": ["align"]} | options,
        {"name": "plot", "array": array, "after_each": ["count"]},
    )


def states(rig, job):
    return [rig.task(job, index).state for index in rig.target(job).job.all_indexes()]


def drain(rig, failing=()):
    """Let every task end. Those in `failing`, each as JOB.INDEX, fail."""
    while running := rig.running():
        rig.exit(running[0], int(running[0].rpartition(".")[0] in failing))


def test_each_task_starts_as_soon_as_its_own_predecessor_has_succeeded(rig):
    stages(rig)
    assert rig.why(2) == "Job 2 waits for task 1 of job 1 (align) to succeed."
    rig.exit("1.2.1")
    rig.restart()
    assert rig.running() == ["1.1.1", "1.3.1", "2.2.1"]
    assert rig.why("2.3") == "Task 2.3 waits for task 3 of job 1 (align) to succeed."
    rig.exit("2.2.1")
    assert rig.running(3) == ["3.2.1"]


def test_a_failed_sample_skips_only_its_chain_and_one_retry_completes_it(rig):
    stages(rig)
    merge = rig.submit(results_of=["plot"])
    drain(rig, failing=["1.2"])
    rig.restart()
    assert states(rig, 2) == states(rig, 3) == ["succeeded", "skipped", "succeeded"]
    assert rig.state(merge) == "skipped" and rig.job(2).cause.startswith("task 1.2 ")
    assert rig.task(3, 2).cause.startswith("task 2.2 ")
    assert rig.retry(1) == [1, 2, 3, merge]
    assert rig.job(2).cause is None and rig.running() == ["1.2.2"]
    drain(rig)
    assert [rig.state(job) for job in (1, 2, 3, merge)] == ["succeeded"] * 4
    assert len(rig.launched()) == 11


def test_a_retry_revives_a_chain_while_other_samples_still_run(rig):
    stages(rig)
    rig.exit("1.2.1", 1)
    rig.exit("1.3.1", 1)
    rig.restart()
    assert rig.why("3.2") == "Task 3.2 was skipped: task 2.2 (count) was skipped."
    rig.retry("1.2")
    rig.restart()
    assert states(rig, 3) == ["waiting", "waiting", "skipped"]


def test_a_retry_of_a_later_stage_runs_what_it_can_or_says_what_to_retry(rig):
    stages(rig)
    drain(rig, failing=["1.2", "2.3"])
    assert (rig.state(2), rig.job(2).exit_code) == ("failed", 1)
    with pytest.raises(Refusal, match=r"after task 2.2, which .*; retry job 1 \(align\)"):
        rig.retry(3)
    with pytest.raises(Refusal, match=r"task 2\.2 runs after task 1\.2, which did not succeed"):
        rig.retry("2.2")
    assert rig.retry(2) == [2, 3]
    drain(rig)
    assert states(rig, 3) == ["succeeded", "skipped", "succeeded"]


def test_a_task_with_retries_left_skips_nothing(rig):
    rig.submit(array="1-2", retries=1)
    rig.submit(array="1-2", after_each=[1], retries=1)
    rig.exit("1.1.1", 1)
    rig.exit("1.1.2")
    rig.exit("2.1.1", 1)
    assert rig.running(2) == ["2.1.2"]


def test_a_stage_that_is_submitted_late_catches_up_and_keeps_to_parallel(rig):
    rig.submit(array="1-7:2")
    drain(rig, failing=["1.3"])
    later = rig.submit(array="1,3,5,7", after_each=[1], parallel=2)
    assert states(rig, later) == ["running", "skipped", "running", "waiting"]
    assert "--parallel 2" in rig.why(later)


def test_a_task_follows_all_of_several_jobs(rig):
    first, second = rig.submit(array="1-3"), rig.submit(array="1-3")
    both = rig.submit(array="1-3", after_each=[first, second])
    rig.finish(first)
    assert not rig.running(both)
    rig.exit("2.1.1")
    rig.exit("2.2.1", 1)
    assert states(rig, both) == ["running", "skipped", "waiting"]


def test_what_was_cancelled_is_skipped_after_and_no_earlier_retry_revives_it(rig):
    stages(rig)
    rig.cancel("2.1")
    assert states(rig, 3) == ["skipped", "waiting", "waiting"]
    rig.exit("1.2.1", 1)
    rig.cancel(2)
    assert rig.retry(1) == [1]
    drain(rig)
    assert (states(rig, 2), rig.state(3)) == (["cancelled"] * 3, "skipped")
    rig.retry(2)
    drain(rig)
    assert rig.state(3) == "succeeded"


def test_one_skipped_task_can_be_cancelled(rig):
    stages(rig)
    rig.exit("1.2.1", 1)
    rig.cancel("2.2")
    rig.retry(1)
    drain(rig)
    assert states(rig, 2) == ["succeeded", "cancelled", "succeeded"]


def test_a_job_that_stays_skipped_names_what_is_still_in_its_way(rig):
    rig.submit_all({"name": "a"}, {"name": "b"}, {"after": ["a", "b"]})
    rig.exit("1.0.1", 1)
    rig.exit("2.0.1", 1)
    assert rig.job(3).cause == "job 1 (a) failed"
    rig.retry(1)
    drain(rig)
    rig.restart()
    assert (rig.state(3), rig.job(3).cause) == ("skipped", "job 2 (b) failed")


def test_a_held_stage_stays_held_when_revived_and_a_requeue_skips_nothing(rig):
    stages(rig, array="1", hold=True)
    rig.requeue(1)
    rig.advance(60)
    assert (rig.running(), states(rig, 3)) == (["1.1.2"], ["waiting"])
    rig.exit("1.1.2", 1)
    rig.retry(1)
    drain(rig)
    assert states(rig, 2) == ["waiting"]
    rig.release(2)
    assert rig.running() == ["2.1.1"]


def test_a_late_success_revives_the_chain(rig):
    stages(rig, array="1")
    handler = rig.submit(after=["align.1"])
    rig.world.agent(AGENT)
    rig.agents[0].disconnect()
    while not any(task_id == "1.1.2" for task_id in rig.running()):
        rig.advance(5)
    rig.exit("1.1.2", 3)
    assert rig.state(3) == rig.state(handler) == "skipped"
    rig.exit("1.1.1")
    rig.agents[0].connect()
    rig.advance(1)
    assert [rig.state(job) for job in (2, 3, handler)] == ["running", "waiting", "running"]


@pytest.mark.parametrize("name", ["first", "first.2"])
@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (0, ["running", "running", "skipped"]),
        (1, ["skipped", "running", "running"]),
        ("cancel", ["skipped", "running", "skipped"]),
    ],
)
def test_each_option_waits_for_its_own_kind_of_end(rig, name, end, expected):
    options = ({option: [name]} for option in ("after", "after_any", "after_fail"))
    _, *later = rig.submit_all({"name": "first", "array": "1-2"}, *options)
    rig.restart()
    assert rig.why(later[2]).endswith("job 1 (first) to fail.")
    if name == "first":
        rig.exit("1.1.1")
    rig.cancel("1.2") if end == "cancel" else rig.exit("1.2.1", end)
    assert [rig.state(job) for job in later] == expected


def test_a_job_after_one_task_is_revived_with_it(rig):
    rig.submit(array="1-2")
    later = rig.submit(after=["1.2"])
    assert rig.job(later).after == ("1.2",)
    drain(rig, failing=["1.2"])
    assert rig.job(later).cause == "task 1.2 (work) failed"
    assert rig.retry(1) == [1, later]
    rig.exit("1.2.2")
    assert rig.state(later) == "running"


def test_a_handler_is_not_retried_after_a_success(rig):
    rig.submit()
    handler = rig.submit(after_fail=[1])
    drain(rig)
    assert rig.job(handler).cause == "job 1 (work) succeeded"
    with pytest.raises(Refusal, match="runs only if job 1 fails, and that has succeeded"):
        rig.retry(handler)


def test_after_any_lets_a_job_have_the_results_of_one_that_partly_failed(rig):
    rig.submit(array="1-2")
    strict, lenient = rig.submit(results_of=[1]), rig.submit(results_of=[1], after_any=[1])
    rig.exit("1.1.1")
    rig.exit("1.2.1", 1)
    assert (rig.state(strict), rig.state(lenient)) == ("skipped", "running")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"array": "0-2", "after_each": ["a"]}, "only this job has 0 and only that one has 3"),
        ({"after_each": ["a"]}, "this job has only the index 0 and 'a' has 1-3"),
        ({"array": "1-3", "after_each": ["a.1"]}, "for one task, use after a.1"),
        ({"nodes": 2, "after_each": ["a"]}, "a gang's tasks all start at once"),
        ({"after_each": ["web"]}, "'web' is a service"),
        ({"after": ["a.4"]}, "'a' has no task 4"),
        ({"after": ["a"], "after_fail": ["a"]}, "cannot both succeed and fail"),
        ({"name": "b", "array": "1-3", "after_each": ["b"]}, "cycle: 'b' after 'b'"),
        ({"name": "b", "after_fail": ["b.0"]}, "cycle: 'b' after 'b'"),
        ({"results_of": ["a"] * 101}, "name at most 100 jobs"),
    ],
)
def test_dependencies_that_cannot_work_are_refused(spec, message):
    rig = Rig()
    with pytest.raises(Refusal, match=message) as refused:
        rig.submit_all(
            {"name": "a", "array": "1-3"}, {"name": "web", "service": True}, spec, force=True
        )
    assert refused.value.position == 2 and not rig.queue.jobs


def test_a_source_is_not_removed_under_an_unfinished_job_nor_silently_under_a_failed_one(rig):
    stages(rig)
    rig.finish(1)
    with pytest.raises(Refusal, match="needed by job 2"):
        rig.remove(1)
    drain(rig, failing=["2.1"])
    assert rig.remove(1).stranded == ("2",)
    with pytest.raises(Refusal, match="after job 1, but that one is removed"):
        rig.retry(2)
    assert rig.remove(2, 3).stranded == ()


def test_keep_counts_from_the_end_of_a_failed_job_that_needs_the_results(rig):
    source = rig.submit()
    reader = rig.submit(results_of=[source], role="other")
    rig.finish(source)
    retention.set_keep(rig.enter(), {"default": 100.0})
    rig.advance(150)
    drain(rig, failing=[f"{reader}.0"])
    rig.advance(90)
    assert rig.job(source).expires_at == rig.job(reader).ended_at + 100
    rig.advance(30)
    with pytest.raises(Refusal, match="was removed"):
        rig.job(source)


def test_a_million_waiting_tasks_have_no_records_and_an_end_rewrites_no_ranges():
    rig = Rig("cpus:2;mem:4096")
    stages(rig, array="1-1000000")
    rig.exit("1.1.1", 1)
    del rig.disk[progress_key(3)]
    rig.exit("1.2.1", 1)
    assert progress_key(3) not in rig.disk and sum(map(len, rig.disk.values())) < 5000
    assert rig.job(3).counts["skipped"] == 2


def test_index_sets_intersect_and_subtract_as_sets_do():
    chance = random.Random(1)
    for _ in range(300):
        sets = [set(chance.sample(range(12), chance.randrange(13))) for _ in "ab"]
        ours, theirs, both, only = (
            union(range(index, index + 1) for index in each)
            for each in (*sets, sets[0] & sets[1], sets[0] - sets[1])
        )
        assert ((ours & theirs).edges, (ours - theirs).edges) == (both.edges, only.edges)
    assert not IndexSet() - IndexSet()


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_run_in_order_and_retries_complete_them(rig, seed):
    chance, specs = random.Random(seed), []
    for number in range(6):
        spec = {"name": f"j{number}", "array": "1-3"}
        for earlier in chance.sample(range(number), min(number, 2)):
            option = chance.choice(("after_each", "after_each", "after", "results_of"))
            part = chance.choice(("", ".2")) if option == "after" else ""
            spec.setdefault(option, []).append(f"j{earlier}{part}")
        specs.append(spec)
    chance.shuffle(specs)
    jobs = rig.submit_all(*specs)
    for _ in range(40):
        target = f"{chance.choice(jobs)}{chance.choice(('', '.1', '.2'))}"
        action = chance.choice(("end",) * 6 + ("retry", "retry", "cancel", "restart"))
        if action == "end" and rig.running():
            rig.exit(chance.choice(rig.running()), int(chance.random() < 0.3))
        elif action == "retry":
            try_retry(rig, target)
        elif action == "cancel":
            rig.cancel(target)
        elif action == "restart":
            before = [states(rig, job) for job in jobs]
            rig.restart()
            assert [states(rig, job) for job in jobs] == before
        audit.check(rig.queue)
        for job, index, _ in (task_id.split(".") for task_id in rig.running()):
            view = rig.job(job)
            needed = (*view.after, *view.results_of, *(f"{j}.{index}" for j in view.after_each))
            assert all(rig.state(each) == "succeeded" for each in needed)
    for spec in sorted(specs, key=lambda spec: spec["name"]):
        if {"failed", "cancelled"} & {*states(rig, spec["name"])}:
            rig.retry(spec["name"])
    drain(rig)
    assert {rig.state(job) for job in jobs} == {"succeeded"}


def try_retry(rig, target):
    try:
        rig.retry(target)
    except Refusal as refusal:
        assert "which did not succeed; retry job" in str(refusal)
