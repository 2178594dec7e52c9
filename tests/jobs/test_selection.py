"""Choosing jobs by filters, in memory and in the history."""

import pytest

from runrig._internal.auth.acls import Users
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.client.selection import selection_of
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.state import QueueBounds
from runrig._internal.queue.core.requests import lookup, views
from tests.jobs.rig import ANN, Rig

OPERATOR = lookup.Requester("root", is_operator=True)


@pytest.fixture(params=[10, 0], ids=["in memory", "in the history"])
def rig(request):
    bounds = QueueBounds(ended_jobs=request.param)
    return Rig("cpus:2;mem:4096", bounds=bounds, agent_ping_timeout=1e6)


def ran(rig, status=0, **spec):
    job = rig.submit(**spec)
    rig.exit(rig.running(job)[0], status)
    return job


def listed(rig, caller=ANN, **filters):
    found = views.listing(rig.enter(), caller, api.Selection(**filters), slice(0, 100))
    assert found.total == len(found.jobs)
    return sorted(int(job.id) for job in found.jobs)


def cancelled(rig, caller=ANN, **filters):
    order = api.Cancellation(select=api.Selection(**filters))
    (jobs,) = rig.begin(JobQueue.cancel, order, caller)
    return [job.id for job in jobs]


def removed(rig, caller=ANN, older_than=None, **filters):
    order = api.Removal(select=api.Selection(**filters), older_than=older_than)
    (answer,) = rig.begin(JobQueue.remove, order, caller)
    return sorted(map(int, answer.jobs))


def test_a_role_takes_in_its_sub_roles(rig):
    own, sub, _, _ = (ran(rig, role=role) for role in ("ml", "ml/nlp", "ml2", "bio/ml"))
    assert listed(rig, **selection_of({"role": "ml"})) == [own, sub]
    assert listed(rig, role="ml") == [own]


def test_a_job_must_match_every_filter(rig):
    good, bad = ran(rig, name="fit-1"), ran(rig, 1, name="fit-2", role="vision")
    bobs = ran(rig, 1, name="Fit-3", user="bob")
    running = rig.submit(name="fit-10")
    assert listed(rig, name="fit-*") == [good, bad, running]
    assert listed(rig, name="fit") == []
    assert listed(rig, name="?it-[!1]") == [bad, bobs]
    assert listed(rig, states=("failed", "running"), owner="ann") == [bad, running]
    assert listed(rig, states=("failed",), role="default", owner="*") == [bobs]


def test_since_counts_from_a_jobs_end_or_else_its_submission(rig):
    ran(rig)
    long, _ = rig.submit(), rig.submit()
    rig.advance(7200)
    rig.exit(rig.running(long)[0], 1)
    new = rig.submit()
    assert listed(rig, since="1h") == [long, new]
    assert cancelled(rig, since="1h") == [new]


def test_a_change_means_ones_own_jobs_even_for_an_operator(rig):
    anns, bobs, roots = (rig.submit(user=user, name="x") for user in ("ann", "bob", "root"))
    assert cancelled(rig, OPERATOR, name="*") == [roots]
    assert removed(rig, ANN, name="*") == []
    for change in (cancelled, removed):
        for owner in ("bob", "nobody-at-all", "*"):
            with pytest.raises(Refusal, match="only an operator") as refusal:
                change(rig, owner=owner)
            assert refusal.value.code is ErrorCode.FORBIDDEN
    assert [rig.state(job) for job in (anns, bobs)] == ["running"] * 2
    assert cancelled(rig, OPERATOR, owner="bob") == [bobs]
    assert anns in cancelled(rig, OPERATOR, owner="*")


def test_cancelling_what_waits_spares_what_runs(rig):
    array = rig.submit(array="1-5")
    first = rig.submit()
    second = rig.submit(after=[first])
    assert cancelled(rig, states=("waiting",)) == [first, second]
    assert [rig.state(job) for job in (array, first, second)] == ["running", *["cancelled"] * 2]


def test_removing_takes_ended_matches_that_nothing_needs(rig):
    old = ran(rig, 1)
    rig.advance(7200)
    good, bad, needed = ran(rig), ran(rig, 1), ran(rig, 1)
    running = rig.submit(after_any=[needed])
    assert removed(rig, older_than="1h", states=("failed",)) == [old]
    assert removed(rig, states=("failed", "running")) == [bad]
    assert listed(rig) == [good, needed, running]


def test_hidden_jobs_match_nothing(rig):
    ran(rig, user="bob", name="secret")
    rig.submit(user="bob", name="secret")
    blind = lookup.Requester("ann", hidden=Users(frozenset({"bob"})))
    assert listed(rig, blind, name="s*") == listed(rig, blind, owner="bob") == []


def test_a_glob_with_many_stars_is_answered(rig):
    job = ran(rig, name="a" * 200)
    assert listed(rig, name="*a" * 99 + "b") == []
    assert listed(rig, name="*a" * 100) == [job]
    assert listed(rig, name="[z-a][") == []


@pytest.mark.parametrize(
    "filters", [{"name": ""}, {"owner": ""}, {"role": ""}, {"name": "*" * 201}, {"since": "x"}]
)
def test_the_queue_refuses_a_bad_filter_by_name(rig, filters):
    job = rig.submit()
    with pytest.raises(Refusal, match=f"^{next(iter(filters))}: "):
        cancelled(rig, OPERATOR, **filters)
    assert rig.state(job) == "running"


@pytest.mark.parametrize(
    ("filters", "problem"),
    [
        ({"state": "faild"}, "did you mean failed"),
        ({"state": ""}, "no state ''"),
        ({"state": []}, "no state ''"),
        ({"user": ""}, "user: it is empty"),
        ({"since": "14:00:00"}, "since: write a time with its unit"),
        ({"owner": "ann"}, "unknown filter"),
    ],
)
def test_the_client_refuses_a_bad_filter_by_name(filters, problem):
    with pytest.raises(ValueError, match=problem):
        selection_of(filters)
