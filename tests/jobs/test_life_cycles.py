"""Tasks, retries, dependencies, gangs and services, on the cores."""

import pytest
from msgspec.structs import force_setattr

from runrig._internal.base.errors import Refusal
from runrig._internal.net.http_server.messages import http_status
from runrig._internal.queue.core.requests import lookup, views
from tests.jobs.rig import Rig, variables
from tests.support.builders import ident, reserved, scalars, volume

AGENT = "cpus:4;mem:4096;disk:1024;ports:[31000-31003]"


@pytest.fixture
def rig():
    return Rig(AGENT)


def test_the_queue_subscribes_only_once_there_is_a_job(rig):
    rig.advance(60)
    assert not rig.world.cluster.frameworks and not rig.disk
    rig.submit()
    assert len(rig.world.cluster.frameworks) == 1


def test_an_array_runs_each_index_once_and_at_most_so_many_at_a_time(rig):
    job = rig.submit(array="1-3,10-20:5", parallel=2)
    assert rig.running() == ["1.1.1", "1.2.1"]
    rig.finish(job)
    assert [int(variables(info)["RUNRIG_INDEX"]) for info in rig.launched()] == [
        1,
        2,
        3,
        10,
        15,
        20,
    ]
    assert (rig.state(job), rig.job(job).exit_code) == ("succeeded", 0)


def test_a_task_of_an_array_costs_no_request(rig):
    rig.finish(rig.submit(array="1-50"))
    assert sum(call.type == "REQUEST" for call in rig.sent) <= 2


def test_a_launch_that_the_master_refuses_leaves_no_demand_behind(rig):
    def spoil(call):
        for operation in call.accept.operations if call.accept else ():
            force_setattr(operation.launch.task_infos[0], "command", None)

    rig.before_call = spoil
    job = rig.submit()
    assert rig.outcomes(job) == ["error"] and not rig.world.ledger.requesting


def test_a_million_tasks_are_a_few_small_records(rig):
    job = rig.submit(array="1-1000000")
    rig.exit("1.2.1", 1)
    rig.cancel(job)
    assert rig.job(job).counts["cancelled"] == 999_999
    assert sum(map(len, rig.disk.values())) < 2000


def test_retries_are_counted_and_retry_reruns_only_what_failed(rig):
    job = rig.submit(array="1-2", retries=1)
    rig.exit("1.1.1")
    rig.exit("1.2.1", 3)
    rig.exit("1.2.2", 4, peak_memory_bytes=50 * 2**20)
    view = rig.job(job)
    assert (view.state, view.exit_code, view.peak_memory_mb) == ("failed", 4, 50)
    assert view.cause == "task 2: exited with status 4"

    rig.retry(job, mem="1G", key="k")
    assert rig.running() == ["1.2.3"] and rig.launched()[-1].resources[1].scalar.value == 1024
    rig.exit("1.2.3", 1)
    rig.exit("1.2.4", 1)
    rig.retry(job, key="k")  # The same call again, after a lost answer.
    assert rig.state(job) == "failed"
    rig.retry(job)
    rig.finish(job)
    assert (rig.state(job), rig.job(job).cause) == ("succeeded", None)


@pytest.mark.parametrize(
    ("status", "outcome", "exit_code", "cause"),
    [
        (
            {"message": "Command terminated with signal Killed"},
            "signalled",
            137,
            "killed by SIGKILL",
        ),
        ({"reason": "REASON_MAX_COMPLETION_TIME_REACHED"}, "time_limit", 124, "limit of 90s"),
        ({"reason": "REASON_CONTAINER_LIMITATION_MEMORY"}, "out_of_memory", 137, "64M of memory"),
        ({"message": "Cannot run 'a b': No such file or directory"}, "error", 127, "use sh -c"),
        ({"message": "Cannot run './a': Permission denied"}, "error", 126, "Permission denied"),
        ({"message": "No user 'ann'"}, "error", 125, "no user 'ann'"),
    ],
)
def test_a_failure_has_its_cause_and_exit_code(rig, status, outcome, exit_code, cause):
    job = rig.submit(time="90s")
    rig.end("1.0.1", "TASK_FAILED", **status)
    task = rig.task(job)
    assert (task.state, task.attempts[0].outcome, task.exit_code) == ("failed", outcome, exit_code)
    assert cause in task.cause


def test_a_cancelled_task_is_running_until_its_process_is_gone(rig):
    job = rig.submit(array="1-6")
    rig.agents[0].ignores_kills = True
    rig.cancel(f"{job}.1", f"{job}.6")
    assert [rig.state(f"{job}.{index}") for index in (1, 6)] == ["running", "cancelled"]
    rig.agents[0].ignores_kills = False
    rig.restart()  # The next queue sends the kill again.
    assert rig.state(f"{job}.1") == "cancelled"
    rig.finish(job)
    assert (rig.state(job), rig.job(job).counts["succeeded"]) == ("cancelled", 4)


def test_only_its_owner_or_an_operator_changes_a_job(rig):
    mine, theirs = rig.submit(), rig.submit(user="bob")
    with pytest.raises(Refusal, match="belongs to 'bob'") as refusal:
        rig.cancel(mine, theirs)
    assert http_status(refusal.value.code) == 403 and len(rig.running()) == 2
    rig.cancel(theirs, caller=lookup.Requester("ann", is_operator=True))
    assert rig.running() == ["1.0.1"]


def test_a_name_means_the_callers_newest_job(rig):
    jobs = [rig.submit(name="a.1", user=user, cpus=0.1) for user in ("ann", "ann", "bob")]
    assert rig.target("a.1") == (rig.queue.jobs[jobs[1]], None)
    assert rig.target("a.1.0").task == 0
    with pytest.raises(Refusal, match="has no task 7"):
        rig.target("a.1.7")


def test_a_failure_skips_all_that_follows_and_retry_revives_it(rig):
    first, second, third, cleanup = rig.submit_all(
        {"name": "a"},
        {"name": "b", "after": ["a"]},
        {"after": ["b"], "array": "1-2"},
        {"after_any": ["a"]},
    )
    assert rig.why(second) == "Job 2 waits for job 1 (a) to succeed."
    rig.exit("1.0.1", 1)
    assert [rig.state(job) for job in (second, third, cleanup)] == ["skipped", "skipped", "running"]
    assert rig.why(third) == "Job 3 was skipped: job 2 (b) was skipped."
    with pytest.raises(Refusal, match="after job 1, which did not succeed"):
        rig.retry(second)
    rig.restart()
    assert rig.retry(first) == [first, second, third]
    for job in (first, second):
        assert not rig.running(job + 1)
        rig.finish(job)
    assert len(rig.running(third)) == 2


def test_a_job_stays_skipped_while_another_that_it_needs_has_failed(rig):
    *_, last = rig.submit_all({"name": "a"}, {"name": "b"}, {"after": ["a", "b"]})
    rig.exit("1.0.1", 1)
    rig.exit("2.0.1", 1)
    assert rig.retry("a") == [1]
    rig.finish(1)
    assert rig.retry("b") == [2, last]
    rig.finish(2)
    assert rig.state(last) == "running"


def test_a_long_chain_is_skipped_whole(rig):
    chain = [{"name": f"j{n}", "after": [f"j{n - 1}"] if n else []} for n in range(1000)]
    last = rig.submit_all(*chain)[-1]
    rig.cancel("j0")
    assert rig.state(last) == "skipped"


def test_a_gang_starts_fails_and_retries_together():
    rig = Rig(AGENT, AGENT)
    blocker, gang = rig.submit(cpus=4), rig.submit(nodes=2, retries=1, command=["x", "{index}"])
    assert not rig.running(gang)
    assert "With --nodes 1 it would fit now" in rig.why(gang)
    rig.finish(blocker)
    ranks = sorted(rig.launched(gang), key=lambda info: info.task_id.value)
    first, second = map(variables, ranks)
    assert ranks[0].agent_id != ranks[1].agent_id and ranks[0].gang_id == ranks[1].gang_id
    assert [info.command.arguments[1] for info in ranks] == ["0", "1"]
    assert (first["PET_NODE_RANK"], second["PET_NODE_RANK"], first["PET_NNODES"]) == ("0", "1", "2")
    for name in ("RUNRIG_HOSTS", "MASTER_ADDR", "MASTER_PORT"):
        assert first[name] == second[name]

    rig.exit("2.0.1")
    rig.exit("2.1.1", 7)
    assert sorted(rig.running()) == ["2.0.2", "2.1.2"]
    rig.exit("2.1.2", 9)
    assert not rig.running() and rig.outcomes(gang) == ["succeeded", "gang_ended"]
    assert (rig.job(gang).exit_code, rig.job(gang).cause) == (9, "rank 1: exited with status 9")


def test_a_gang_that_loses_an_agent_spends_no_retry_on_the_rank_that_noticed_first():
    rig = Rig(AGENT, AGENT)
    gang = rig.submit(nodes=2)
    away, (_, survivor) = rig.agents[0], *rig.agents[1].running()
    away.disconnect()
    rig.exit(survivor, 1)
    rig.advance(1000)
    assert rig.state(gang) == "waiting"
    away.connect()
    rig.advance(5)
    assert sorted(rig.running()) == ["1.0.2", "1.1.2"]


def test_a_service_backs_off_and_is_forgiven_after_a_steady_run(rig):
    service = rig.submit(service=True)
    for attempt, pause in enumerate((1, 2, 4), 1):
        rig.exit(f"1.0.{attempt}", attempt - 1)
        rig.restart()
        assert f"restarts in {pause}s" in rig.why(service)
        rig.advance(pause - 0.1)
        assert not rig.running()
        rig.advance(0.2)
    rig.advance(100)
    rig.exit("1.0.4", 1)
    rig.advance(1.1)
    assert rig.running() == ["1.0.5"]


def test_a_service_replaces_its_namesake_once_that_is_gone(rig):
    old, others = (rig.submit(service=True, name="web", user=user) for user in ("ann", "bob"))
    rig.agents[0].ignores_kills = True
    new = rig.submit(service=True, name="web")
    assert rig.state(new) == "waiting"
    rig.end("1.0.1", "TASK_KILLED")
    assert [rig.state(job) for job in (old, others, new)] == ["cancelled", "running", "running"]


def test_each_task_gets_ports_of_its_own_and_waits_if_there_are_none(rig):
    job = rig.submit(array="1-3", port=["http", "admin-ui"], check="/up", service=True)
    given = [variables(info) for info in rig.launched()]
    names = ("RUNRIG_PORT_HTTP", "RUNRIG_PORT_ADMIN_UI")
    assert sorted(int(each[name]) for each in given for name in names) == [*range(31000, 31004)]
    assert rig.launched()[0].health_check.http.port == int(given[0]["RUNRIG_PORT_HTTP"])
    assert "waits for 2 free ports" in rig.why(job)
    rig.cancel("1.1")
    rig.advance(5)
    assert rig.running() == ["1.2.1", "1.3.1"]


@pytest.mark.parametrize("attributes", ["rack:r{}", "rack:{}", "rack:[{0}-{0}]"])
def test_on_selects_by_an_attribute_of_any_type(attributes):
    rig = Rig()
    agents = [rig.world.agent(AGENT, attributes.format(number)) for number in (1, 2, 3)]
    rig.submit(on={"rack": "r2" if "r{" in attributes else 2}, array="1-9")
    rig.submit(on={"host": agents[2].info.hostname})
    assert [len(agent.running()) for agent in agents] == [0, 4, 1]
    assert not any(call.decline for call in rig.sent)


def test_a_task_uses_its_roles_reservation_before_anything_else():
    rig = Rig("cpus(ml):1;cpus:1;mem:1024")
    rig.submit(role="ml", cpus=1.5)
    taken = [(len(r.reservations), r.scalar.value) for r in rig.launched()[0].resources]
    assert sorted(taken) == [(0, 0.5), (0, 64), (1, 1)]


def test_a_volume_pins_its_job_and_serves_one_task_at_a_time():
    rig = Rig(AGENT, AGENT)
    holder, disk = rig.agents[1], reserved(scalars(disk=100)[0], "default")
    rig.world.operate("RESERVE_RESOURCES", agent_id=ident(holder.id), resources=[disk])
    rig.world.operate("CREATE_VOLUMES", agent_id=ident(holder.id), volumes=[volume(disk, "db")])
    with pytest.raises(Refusal, match="belongs to role 'default', not 'ml'"):
        rig.submit(volume=["db:here"], role="ml")
    first, second = (rig.submit(volume=["db:here"]) for _ in range(2))
    assert "and volume 'db'" in rig.why(second)
    rig.finish(first)
    assert [key[1] for key in holder.running()] == ["2.0.1"]
    assert rig.launched()[1].resources[-1].disk.volume.container_path == "here"
    rig.finish(second)
    rig.submit(volume=["db:here"], send="upload")
    assert rig.launched()[2].resources[-1].disk.volume.container_path == "work/here"


def test_tasks_are_listed_failures_first_in_pages_and_at_a_glance(rig):
    job = rig.submit(array="1-1000")
    rig.exit("1.1.1")
    rig.exit("1.4.1", 1)

    def page(start, stop, first_index=None):
        found = views.tasks(rig.queue, rig.target(job), (), slice(start, stop), first_index)
        return [task.index for task in found.tasks]

    assert (page(0, 7), page(998, 1005)) == ([4, 2, 3, 5, 6, 7, 8], [1000, 1])
    assert page(2, 5, first_index=0) == page(0, 3, first_index=3) == [3, 4, 5]
    assert (page(0, 3, first_index=1000), page(0, 3, first_index=1001)) == ([1000], [])
    cells = views.glance(rig.queue.jobs[job], 100).cells
    assert (len(cells), cells[0].first, cells[0].last) == (100, 1, 10)
    assert cells[0].counts == {"waiting": 4, "running": 4, "succeeded": 1, "failed": 1}


def test_a_cursor_misses_no_change_across_a_restart(rig):
    job = rig.submit(array="1-3")
    rig.exit("1.2.1")
    seen = views.changes(rig.queue, rig.target(job), 0, True, 10)
    rig.restart()
    rig.exit("1.3.1")
    rig.exit("1.1.1")
    later = views.changes(rig.queue, rig.target(job), seen.cursor, True, 1)
    last = views.changes(rig.queue, rig.target(job), later.cursor, True, 1)
    assert [(each.tasks[0].index, each.more) for each in (seen, later, last)] == [
        (2, False),
        (3, True),
        (1, False),
    ]
