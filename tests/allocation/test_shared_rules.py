"""Offers, preemption, EXPLAIN and the job queue agree on quota, on shares and on fitting."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runrig._internal.resources import ResourceKind, Resources, fitting, quantities
from runrig._internal.resources.text import parse_resources
from runrig._internal.scheduling import audit, quota
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.explain import Explanation
from runrig._internal.scheduling.model import Preferences, Requirements
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig._internal.scheduling.preemption.snapshot import Snapshot
from runrig._internal.scheduling.roles import Quota, RoleTree
from runrig._internal.scheduling.settings import AllocatorSettings, PreemptionSettings
from runrig._internal.scheduling.shares import dominant_share
from runrig.wire import mesos

ROLES = ("a", "a/x", "a/x/deep", "a/y", "b")
NAMES = st.sampled_from(("cpus", "gpus", "licence"))
SIZES = st.dictionaries(NAMES, st.integers(1, 6).map(lambda n: n * 1000), min_size=1)
LIMITS = st.dictionaries(
    st.sampled_from(ROLES), st.dictionaries(NAMES, st.integers(0, 12).map(lambda n: n * 1000))
)
TASKS = st.lists(st.tuples(st.sampled_from(ROLES), SIZES), max_size=4)
LARGE = "cpus:100;gpus:100;licence:100"


def plain(amounts):
    return Resources({ResourceKind.of(name): amount for name, amount in amounts.items()})


def parsed(text):
    return parse_resources(text).resources()


class OneAgent:
    """An allocator and a preemptor, with one agent and no master."""

    def __init__(self, total=LARGE, excluded=()):
        self.allocator = Allocator(AllocatorSettings(excluded_from_shares=frozenset(excluded)), "O")
        self.preemptor = Preemptor(self.allocator, PreemptionSettings(mode="on", round_limit=1))
        self.ledger = self.allocator.ledger
        self.agent = self.allocator.add_agent("S", mesos.AgentInfo("host"), parsed(total))
        self.allocator.set_open(self.agent, True)

    def run(self, role, resources, started_at=0.0):
        self.allocator.allocate(role, role, self.agent, resources)
        holder = self.ledger.framework_role(role, role)
        return self.preemptor.workload.add_task(holder, "t", self.agent, resources, started_at).work

    def subscribe(self, role, *, demand_driven):
        self.allocator.set_roles("F", {role: Preferences(gpus=True, demand_driven=demand_driven)})
        taker = self.allocator.subscribed("F")[role]
        self.allocator.unsuppress(taker)
        return taker

    def request(self, role, resources, count=1):
        taker = self.subscribe(role, demand_driven=True)
        self.allocator.set_demand(taker, [(Requirements(resources), count)], 0)
        return taker.demand.requests[0]

    def offered(self):
        offers = self.allocator.decide(0).made
        audit.check(self.ledger)
        return Resources.sum(offer.resources for offer in offers)


def limited(limits, tasks):
    cluster = OneAgent()
    for role, amounts in limits.items():
        cluster.allocator.set_quota(role, Quota({}, amounts))
    for role, amounts in tasks:
        cluster.run(role, plain(amounts))
    return cluster


def recount(limits, tasks, role):
    """Return what the limits leave the role, worked out with no help from the code under test."""
    left = {}
    for ancestor, amounts in limits.items():
        if f"{role}/".startswith(f"{ancestor}/"):
            beneath = [size for owner, size in tasks if f"{owner}/".startswith(f"{ancestor}/")]
            for name, limit in amounts.items():
                margin = max(0, limit - sum(size.get(name, 0) for size in beneath))
                left[name] = min(margin, left.get(name, margin))
    return left


@settings(max_examples=60, deadline=None)
@given(LIMITS, TASKS, st.sampled_from(ROLES))
def test_an_ordinary_framework_is_offered_just_what_remains(limits, tasks, role):
    cluster, left = limited(limits, tasks), recount(limits, tasks, role)
    assert quota.remaining(cluster.subscribe(role, demand_driven=False).role) == left
    expected = quantities.excess(cluster.agent.available.scalars | left, {})
    assert cluster.offered().scalars == expected


@settings(max_examples=100, deadline=None)
@given(LIMITS, TASKS, st.sampled_from(ROLES), SIZES)
def test_offers_preemption_and_explain_agree_on_whether_a_limit_binds(limits, tasks, role, size):
    cluster, left = limited(limits, tasks), recount(limits, tasks, role)
    binds = any(amount > left.get(name, amount) for name, amount in size.items())
    request = cluster.request(role, plain(size))
    view = cluster.preemptor.view(0)
    explanation = Explanation(view, request)
    explanation.consider(cluster.agent)
    assert {
        "quota": bool(quota.exceeded_limit(request.framework_role.role, size)),
        "explain": "AT_LIMIT" in explanation.findings,
        "victims": bool(Snapshot(view).shortfalls(request, plain(size), cluster.agent)),
        "starvation": not quota.would_allow_once_free(cluster.ledger, request.framework_role, size),
        "offers": not cluster.offered(),
    } == dict.fromkeys(("quota", "explain", "victims", "starvation", "offers"), binds)


@settings(max_examples=60, deadline=None)
@given(LIMITS, TASKS, st.sampled_from(ROLES), SIZES)
def test_a_copy_of_the_quotas_tells_the_queue_what_could_never_start(limits, tasks, role, size):
    cluster = limited(limits, tasks)
    copy = RoleTree.of(cluster.ledger.roles.quotas).nearest(role)
    assert quota.remaining(copy, as_if=quota.nothing_consumed) == recount(limits, [], role)
    is_refused = bool(quota.exceeded_limit(copy, size, as_if=quota.nothing_consumed))
    could_fit = cluster.allocator.eligibility.could_ever_fit(cluster.request(role, plain(size)))
    assert is_refused != could_fit


@settings(max_examples=40, deadline=None)
@given(SIZES, st.sets(NAMES))
def test_fair_order_preemption_and_the_queue_measure_the_same_share(size, excluded):
    cluster = OneAgent(excluded=excluded)
    work = cluster.run("a", plain(size))
    view = cluster.preemptor.view(1)
    expected = max((n / 100_000 for name, n in size.items() if name not in excluded), default=0)
    assert work.framework_role.role.rank[0] == expected
    assert view.work_lost(work) == expected
    assert cluster.ledger.dominant_share(size) == expected
    assert dominant_share(size, parsed(LARGE).scalars, excluded) == expected


@settings(max_examples=40, deadline=None)
@given(st.sampled_from(ROLES), SIZES, st.integers(1, 9))
def test_the_queue_finds_in_an_offer_the_units_that_it_was_made_for(role, size, count):
    cluster = OneAgent("cpus:5;cpus(a):4;cpus(a/x):3;gpus:4;gpus(b):6;licence:9")
    may_use = functools.partial(fitting.is_open_to, role)
    units = min(count, fitting.units_in(cluster.agent.total, plain(size), may_use))
    request = cluster.request(role, plain(size), count)
    offered = cluster.offered()
    assert request.offered == units == fitting.units_in(offered, plain(size), may_use)
    assert offered == fitting.part_for(cluster.agent.total, plain(size), may_use, units)


@pytest.mark.parametrize(("excluded", "victim"), [((), "more_cpus"), (("gpus",), "with_gpu")])
def test_an_excluded_resource_does_not_count_as_work_lost(excluded, victim):
    cluster = OneAgent("cpus:3;gpus:1", excluded)
    works = {
        "with_gpu": cluster.run("guest", parsed("cpus:1;gpus:1")),
        "more_cpus": cluster.run("guest", parsed("cpus:2")),
    }
    cluster.allocator.set_quota("owner", Quota({"cpus": 1000}, {}))
    cluster.request("owner", parsed("cpus:1"))
    assert cluster.preemptor.run_round(10).newly_notified == [works[victim]]


@pytest.mark.parametrize(("excluded", "debtor"), [((), "a"), (("gpus",), "b")])
def test_an_excluded_resource_does_not_count_toward_who_pays_first(excluded, debtor):
    cluster = OneAgent("cpus:8;gpus:2", excluded)
    cluster.run("a", parsed("cpus:2;gpus:2"))
    cluster.run("b", parsed("cpus:6"))
    cluster.allocator.set_quota("owner", Quota({"cpus": 2000, "gpus": 2000}, {}))
    cluster.request("owner", parsed("cpus:2;gpus:2"))
    assert Snapshot(cluster.preemptor.view(10)).roles_by_debt()[0].name == debtor


def test_an_excluded_resource_still_counts_toward_the_limit_on_a_round():
    cluster = OneAgent("cpus:100;gpus:4", excluded=("gpus",))
    cluster.preemptor.settings = PreemptionSettings(mode="on", round_limit=0.25)
    for _ in range(4):
        cluster.run("guest", parsed("cpus:1;gpus:1"))
    cluster.allocator.set_quota("owner", Quota({"gpus": 4000}, {}))
    cluster.request("owner", parsed("gpus:1"), 4)
    assert len(cluster.preemptor.run_round(10).newly_notified) == 1
