"""Records outlast the queue's bounds, and go only when they are removed or expire."""

import msgspec
import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.agent_api import OutputRemoval
from runrig._internal.jobs.usage_query import UsageQuery
from runrig._internal.queue.core import audit
from runrig._internal.queue.core.model.state import QueueBounds
from runrig._internal.queue.core.requests import lookup, retention, views
from runrig._internal.queue.history_store import HistoryError, HistoryStore
from tests.jobs.rig import ANN, Rig, job_end

AGENT = "cpus:4;mem:4096"
BOB, OPERATOR = lookup.Requester("bob"), lookup.Requester("root", is_operator=True)
DAY = 86400


def new_rig(**bounds):
    return Rig(AGENT, bounds=QueueBounds(**bounds), agent_ping_timeout=100.0 * DAY)


@pytest.fixture(params=[10, 0], ids=["in memory", "in the history"])
def rig(request):
    return new_rig(ended_jobs=request.param)


def ran(rig, status=0, wrote=2**20, **spec):
    job = rig.submit(**spec)
    while running := rig.running(job):
        rig.exit(running[0], status, wrote)
    return job


def listed(rig, caller=ANN, states=(), owner=None, page=slice(0, 100), first=None):
    found = views.listing(
        rig.enter(), caller, api.Selection(states=states, owner=owner), page, first
    )
    return [int(job.id) for job in found.jobs], found.total


def orders(rig):
    agents = rig.history.agents_with_orders()
    rows = (row for agent in agents for row in rig.history.orders(agent, 100))
    return [(row.item, msgspec.msgpack.decode(row.value)["id"]) for row in rows]


def test_every_task_and_attempt_stays_on_record_while_memory_and_the_store_are_bounded():
    rig = new_rig(ended_jobs=2, ended_tasks=5, attempts=2)
    job = rig.submit(array="1-30", retries=2)
    for attempt in (1, 2, 3):
        rig.exit(f"1.1.{attempt}", 9)
    rig.finish(job)
    rig.restart()
    assert sum(key.startswith("task/") for key in rig.disk) <= 5
    assert [attempt.number for attempt in rig.task(job, 1).attempts] == [2, 3]
    (first,) = views.task_view(rig.queue, rig.target(job).job, 1, 1).attempts
    assert (first.task_id, first.exit_code) == ("1.1.1", 9)
    assert [rig.task(job, index).attempts[0].task_id for index in (2, 30)] == ["1.2.1", "1.30.1"]
    rig.retry(job)
    assert rig.running() == ["1.1.4"]
    rig.finish(job)
    for _ in range(2):
        rig.finish(rig.submit())
    assert list(rig.queue.jobs) == [2, 3] and not any("/1" in key for key in rig.disk)
    assert rig.job(job).counts["succeeded"] == 30 and rig.outcomes(job, 1)[-1] == "succeeded"


def test_a_large_array_moves_its_own_records_and_not_anothers():
    rig = new_rig(ended_tasks=10)
    small = ran(rig, array="1-3")
    ran(rig, array="1-40", user="bob")
    assert len(rig.queue.jobs[small].tasks) == 3


def test_changes_list_each_task_once_wherever_its_record_is():
    rig = new_rig(ended_tasks=7)
    job, seen, cursor, more = ran(rig, array="1-30"), [], 0, True
    while more:
        page = views.changes(rig.queue, rig.target(job), cursor, True, 4)
        seen += [task.index for task in page.tasks]
        cursor, more = page.cursor, page.more
    assert sorted(seen) == list(range(1, 31))


def test_jobs_are_listed_and_found_by_name_wherever_they_are():
    rig = new_rig(ended_jobs=1)
    ran(rig, name="fit")
    ran(rig, 1, name="fit")
    ran(rig, name="fit", user="bob")
    ran(rig)
    rig.submit()
    assert list(rig.queue.jobs) == [4, 5]
    assert listed(rig) == ([5, 4, 3, 2, 1], 5)
    assert listed(rig, page=slice(1, 3)) == ([4, 3], 5)
    assert listed(rig, first=2, page=slice(0, 3)) == ([2, 3, 4], 4)
    assert listed(rig, states=("failed",)) == ([2], 1)
    assert listed(rig, owner="bob") == ([3], 1)
    blind = lookup.Requester("cy", is_operator=True, hidden=frozenset({"bob"}))
    assert listed(rig, blind) == ([5, 4, 2, 1], 4)
    found = [lookup.find(rig.queue, "fit", who).job.id for who in (ANN, BOB, OPERATOR, blind)]
    assert found == [2, 3, 3, 2]
    rig.retry(2)
    assert listed(rig) == ([5, 2, 4, 3, 1], 5)


def test_a_failure_skips_a_later_job_and_a_retry_revives_the_chain(rig):
    first = ran(rig, 1)
    second = rig.submit(after=[first])
    third = rig.submit(after=[second])
    rig.restart()
    assert rig.state(second) == rig.state(third) == "skipped"
    assert rig.retry(first) == [first, second, third]
    for job in (first, second, third):
        rig.finish(job)
    assert rig.state(third) == "succeeded"


def test_records_stay_in_the_store_until_the_history_has_them():
    rig = new_rig(ended_jobs=0)
    rig.history_failure = "the disk is full"
    job = ran(rig)
    rig.restart()
    assert "plan/1" in rig.disk and listed(rig) == ([job], 1)
    rig.history_failure = None
    rig.advance(6)
    assert "plan/1" not in rig.disk and listed(rig) == ([job], 1)


def test_a_job_that_is_retried_on_its_way_to_the_history_stays():
    rig = new_rig(ended_jobs=0)
    rig.slow_history = True
    job = ran(rig, 1)
    rig.retry(job)
    rig.finish_history_write()
    rig.restart()
    audit.check(rig.queue)
    assert rig.outcomes(job) == ["exited", None] and listed(rig) == ([job], 1)


def test_histories_agree_in_whatever_order_they_meet():
    rig = new_rig(ended_jobs=0)
    job, gone = ran(rig, 1), ran(rig)
    early, position = rig.history.changes_since(0)
    rig.retry(job)
    rig.finish(job)
    rig.remove(gone)
    late, _ = rig.history.changes_since(position)
    rig.history = HistoryStore(None)
    for page in (late, early):
        rig.history.merge(page)
    rig.restart()
    assert listed(rig) == ([job], 1) and rig.outcomes(job) == ["exited", "succeeded"]


def test_a_history_of_a_newer_release_is_refused(tmp_path):
    HistoryStore(tmp_path / "h")._db.execute("PRAGMA user_version = 99")
    with pytest.raises(HistoryError, match="format 99, from a newer release"):
        HistoryStore(tmp_path / "h")


def test_a_task_whose_record_is_missing_says_so():
    rig = new_rig(ended_tasks=0)
    job = ran(rig)
    assert not rig.task(job).record_missing
    rig.history = HistoryStore(None)
    rig.restart()
    assert rig.task(job).record_missing


def test_removal_takes_the_records_and_orders_the_agent_until_it_has_obeyed(rig):
    job, silent = ran(rig, array="1-2"), ran(rig, wrote=0)
    removed = rig.remove(job, silent)
    assert (removed.jobs, removed.kept_mb) == (("1", "2"), 2)
    rig.restart()
    assert listed(rig) == ([], 0) and orders(rig) == [(rig.agents[0].id, job)]
    assert not any(key.startswith(("plan/", "task/", "removed/")) for key in rig.disk)
    with pytest.raises(Refusal, match="it was removed"):
        rig.target(job)
    assert rig.remove(job).jobs == ()
    asked = []

    def delete(agent_id, order):
        asked.append([each.id for each in order.jobs])
        return OutputRemoval(pending=[order.jobs[0].key] if len(asked) == 1 else [])

    rig.delete = delete
    rig.agents[0].disconnect()
    rig.agents[0].connect()
    rig.advance(60)
    assert orders(rig) == [] and asked == [[job], [job]]


def test_a_removal_that_was_answered_survives_a_crash(rig):
    job = ran(rig)
    rig.slow_history = True
    rig.remove(job)
    rig.slow_history = False
    rig.restart()
    assert listed(rig) == ([], 0) and len(orders(rig)) == 1


def test_only_an_ended_job_of_ones_own_that_nothing_needs_is_removed(rig):
    done, needed, others = ran(rig, array="1-2"), ran(rig), ran(rig, user="bob")
    running = rig.submit(after=[needed])
    for job, message in (
        (running, "has not ended"),
        (needed, f"needed by job {running}"),
        (others, "belongs to 'bob'"),
        (f"{done}.1", "only a whole job"),
        (99, "there is no job"),
    ):
        with pytest.raises(Refusal, match=message):
            rig.remove(done, job)
    assert listed(rig)[1] == 4
    assert rig.remove(others, caller=OPERATOR).jobs == (str(others),)


def test_older_than_means_ones_own_jobs_even_for_an_operator(rig):
    old, needed, _ = ran(rig), ran(rig), ran(rig, user="bob")
    rig.submit(after_any=[needed])
    rig.advance(2 * DAY)
    ran(rig)
    assert rig.remove(older_than="1d", caller=OPERATOR).jobs == ()
    removed = rig.remove(older_than="1d")
    assert (removed.jobs, removed.needed, removed.more) == ((str(old),), (str(needed),), False)


def test_a_job_is_not_retried_without_the_failed_job_that_it_needs(rig):
    first = ran(rig, 1)
    second = rig.submit(after=[first])
    rig.remove(first)
    with pytest.raises(Refusal, match="that one is removed"):
        rig.retry(second)


def test_usage_shows_what_each_user_keeps(rig):
    ran(rig, array="1-3")
    ran(rig, user="bob")
    rig.remove(ran(rig, user="bob"), caller=BOB)
    rig.advance(DAY)
    nothing = api.Usage(by="user", rows=())
    rows = views.with_kept(rig.enter(), nothing, UsageQuery("user", 0), frozenset()).rows
    assert [(row.name, row.kept_jobs, row.kept_mb) for row in rows] == [
        ("ann", 1, 3),
        ("bob", 1, 1),
    ]


def test_only_a_roles_keep_expires_jobs_and_sub_roles_inherit_it(rig):
    inner, other, needed = ran(rig, role="ml/a"), ran(rig, role="mlx"), ran(rig, role="ml")
    later = rig.submit(after=[needed])
    assert rig.job(inner).expires_at is None
    retention.set_keep(rig.enter(), {"ml": 3600.0})
    assert rig.job(inner).expires_at == rig.job(inner).ended_at + 3600
    rig.advance(3500)
    assert listed(rig)[1] == 4
    rig.advance(200)
    assert listed(rig)[0] == [later, needed, other] and orders(rig) == [(rig.agents[0].id, inner)]


def test_the_end_of_a_task_does_not_rewrite_the_ranges_of_its_array():
    rig = new_rig()
    job = rig.submit(array="0-19999:2")
    rig.exit("1.0.1", wrote=2**20)
    before = dict(rig.disk)
    rig.end("1.2.1", "TASK_FINISHED", job_end=job_end(wrote=2**20, killed_processes=3))
    assert sum(len(value) for key, value in rig.disk.items() if before.get(key) != value) < 2000
    rig.restart()
    assert (rig.job(job).kept_mb, rig.job(job).killed_processes) == (2, 3)
    rig.cancel(job)
    rig.remove(job)
    assert not any(key.endswith("/1") for key in rig.disk)


def test_a_history_that_is_newer_than_a_restored_store_does_not_count_against_it():
    rig = new_rig(ended_jobs=0)
    job = rig.submit(cpus=4, array="1-2")
    backed_up = dict(rig.disk)
    rig.finish(job)
    rig.disk = backed_up
    rig.restart()
    assert listed(rig) == ([job], 1) and not rig.job(job).ended_at
    assert rig.remove(older_than="0s").jobs == ()
    audit.check(rig.queue)


def test_old_jobs_with_large_options_are_removed_a_few_at_a_time(rig, monkeypatch):
    monkeypatch.setattr(retention, "_SPEC_BYTES_AT_ONCE", 15_000)
    for _ in range(3):
        ran(rig, env={"DATA": "x" * 10_000})
    answers = [rig.remove(older_than="0s") for _ in range(2)]
    assert [(each.jobs, each.more) for each in answers] == [(("1", "2"), True), (("3",), False)]


def test_a_list_of_unfinished_jobs_does_not_search_the_history():
    rig = new_rig(ended_jobs=0)
    ran(rig)
    job, statements = rig.submit(), []
    rig.history._db.set_trace_callback(statements.append)
    assert listed(rig, states=("waiting", "running")) == ([job], 1) and not statements
