"""Jobs that hold scalar resources other than cpus, mem and gpus."""

import msgspec
import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.queue.core import audit
from tests.cli.jobs.user import User, sh
from tests.jobs.rig import Rig

PLAIN = "cpus:8;mem:4096;ports:[31000-31009]"
LICENSED = f"{PLAIN};licence:2"
ONE, BOTH = {"licence": 1}, {"licence": 2}


def test_tasks_go_where_the_resource_is_and_no_more_run_than_it_allows():
    rig = Rig(PLAIN, LICENSED, agent_ping_timeout=3600.0)
    job = rig.submit(resource=ONE, array="1-3")
    assert [len(agent.running()) for agent in rig.agents] == [0, 2]
    assert "waits for 1 CPU, 64M of memory and 1 of 'licence'" in rig.why(job)
    rig.advance(3600)
    rig.restart_master()
    assert len(rig.running(job)) == 2
    audit.check(rig.queue)
    rig.finish(job)
    rig.restart()
    usage = rig.world.ledger.usage.decayed("default", "ann")
    assert usage["licence"] == pytest.approx(2 * 3600 * 1000, rel=0.01)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resource": {"license": 1}}, "no agent has the resource 'license' (did you mean licence"),
        ({"resource": {"fpga": 1}}, "resource 'fpga' (agents have cpus, licence, mem)"),
        ({"resource": {"slots": 1}}, "the resource 'slots' is not a scalar"),
        ({"resource": {"licence": 3}}, "has 8 CPUs, 4G of memory and 2 of 'licence'"),
        ({"resource": ONE, "on": {"host": "PLAIN"}}, "4G of memory but no 'licence'"),
        ({"resource": BOTH, "role": "small/a"}, "role 'small' has a limit of 1 of 'licence'"),
    ],
)
def test_an_amount_that_can_never_be_had_is_refused(options, expected):
    rig = Rig(PLAIN, f"{LICENSED};slots:{{a,b}}")
    rig.world.quota("small", limits=ONE)
    if "on" in options:
        options = options | {"on": {"host": rig.agents[0].info.hostname}}
    with pytest.raises(Refusal) as refusal:
        rig.submit(**options)
    assert expected in str(refusal.value) and refusal.value.option == "resource"


def test_why_names_only_the_jobs_that_hold_what_is_lacking():
    rig = Rig(LICENSED)
    rig.submit(name="bystander")
    holder, waiting = rig.submit(resource=BOTH), rig.submit(resource=ONE)
    rig.advance(2)
    assert f"the room is taken by job {holder} (work)." in rig.why(waiting)


def test_backfill_reserves_the_resource_and_lends_all_else():
    rig = Rig(LICENSED)
    first = rig.submit(resource=ONE, time="100s")
    large = rig.submit(resource=BOTH)
    long, other = rig.submit(resource=ONE, time="200s"), rig.submit(time="200s")
    rig.advance(10)
    assert [rig.state(job) for job in (large, long, other)] == ["waiting", "waiting", "running"]
    assert f"held for job {large}" in rig.why(long)
    rig.finish(first)
    assert (rig.state(large), rig.state(long)) == ("running", "waiting")


@pytest.mark.parametrize(("excluded", "next_user"), [((), "bob"), (("licence",), "ann")])
def test_the_resource_counts_in_a_users_share_unless_it_is_excluded(excluded, next_user):
    rig = Rig(LICENSED, fair_sharing_excluded_resource_names=frozenset(excluded))
    rig.submit(resource=BOTH)
    rig.submit(cpus=2, user="bob")
    filler = rig.submit(cpus=5, user="cat")
    waiting = {user: rig.submit(cpus=5, user=user) for user in ("ann", "bob")}
    rig.finish(filler)
    assert [user for user, job in waiting.items() if rig.running(job)] == [next_user]


def test_a_job_without_any_is_stored_as_it_always_was():
    rig = Rig(PLAIN)
    rig.submit()
    assert msgspec.msgpack.decode(rig.disk["plan/1"])["shape"] == {"amounts": [1000, 64000, 0]}


def test_one_licence_lets_one_task_run_at_a_time_on_a_real_cluster(cluster, tmp_path, monkeypatch):
    cluster.start(f"{PLAIN};licence:1")
    monkeypatch.chdir(tmp_path)
    user, alone = User(cluster), sh("mkdir held && sleep 0.1 && rmdir held")
    job = user.submit("--resource", "licence=1", "--mem", "64M", "--array", "1-4", *alone)
    user.until(job, "succeeded")
    (row,) = cluster.master.get("/jobs/usage")["rows"]
    assert row["resource_hours"]["licence"] == pytest.approx(row["cpu_hours"])
