"""Jobs that choose their GPUs or their agents, and work without GPUs beside free ones."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs.client.specs import OptionError, spec_of
from runrig._internal.queue.core import audit
from runrig._internal.resources import gpus
from runrig._internal.resources.text import parse_attributes
from runrig._internal.scheduling.offers.dirty_agents import DirtyAgents
from tests.jobs.rig import Rig

CPU_BOX = "cpus:4;mem:8192"
GPU_BOX = "cpus:8;mem:16384;gpus:2"
CARDS = {
    "v100": "gpu_model:V100;gpu_mem:16384;rack:1",
    "a100": "gpu_model:a100;gpu_mem:40536;rack:2",
    "h100": "gpu_model:h100;gpu_mem:81559;rack:3",
    "mixed": "gpu_model:a100,t4;gpu_mem:15G",
    "unknown": "tags:x,y",
}


def rig_with(*agents, **flags):
    return Rig(*agents, agent_ping_timeout=3600.0, **flags)


@pytest.fixture
def lab():
    rig = rig_with()
    rig.agents = [rig.world.agent(GPU_BOX, attributes) for attributes in CARDS.values()]
    rig.settle()
    return rig


def used(lab):
    return {name for name, agent in zip(CARDS, lab.agents, strict=True) if agent.running()}


def counts(rig):
    return [len(agent.running()) for agent in rig.agents]


# Models, memory and attributes


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpus": 2}, set(CARDS)),
        ({"gpus": "a100:2"}, {"a100"}),
        ({"gpus": "v100, H100:2"}, {"v100", "h100"}),
        ({"gpus": "a100,t4:2"}, {"a100", "mixed"}),
        ({"gpus": "a100,b200:2"}, {"a100"}),
        ({"gpus": 2, "gpu_mem": "40G"}, {"a100", "h100"}),
        ({"gpus": 2, "gpu_mem": "41G"}, {"h100"}),
        ({"gpus": "v100,h100:2", "gpu_mem": "80G"}, {"h100"}),
        ({"gpus": 2, "on": "rack=1,3"}, {"v100", "h100"}),
        ({"gpus": 2, "on": {"rack": [1, 2]}}, {"v100", "a100"}),
        ({"gpus": 2, "on": ["rack!=1", "rack!=2"]}, {"h100", "mixed", "unknown"}),
        ({"gpus": 2, "on": ["rack=1,2", "rack!=1"]}, {"a100"}),
        ({"gpus": 2, "on": "gpu_model!=A100"}, {"v100", "h100", "unknown"}),
        ({"gpus": 2, "on": "tags=x,y"}, {"unknown"}),
    ],
)
def test_tasks_go_only_where_they_asked(lab, options, expected):
    lab.submit(array="1-9", **spec_of(options))
    assert used(lab) == expected
    lab.restart_master()
    lab.advance(60)
    assert used(lab) == expected


def test_hosts_can_be_listed_and_excluded(lab):
    first, second, *_ = (agent.info.hostname for agent in lab.agents)
    lab.submit(gpus=2, array="1-9", on={"host!": f"{first},{second}"})
    assert counts(lab) == [0, 0, 1, 1, 1]
    job = lab.submit(gpus=2, array="1-9", on={"host": f"{second},nowhere"})
    assert counts(lab) == [0, 1, 1, 1, 1] and len(lab.running(job)) == 1


@pytest.mark.parametrize(
    ("options", "option", "expected"),
    [
        ({"gpus": "a10:1"}, "gpus", "no agent has the GPU model 'a10' (did you mean a100?)"),
        ({"gpus": "mi300x:1"}, "gpus", "(agents have a100, h100, t4, v100)"),
        ({"gpus": "t4:1"}, "gpus", "mixes GPU models; ask for any, as in a100,t4:1"),
        ({"gpus": "a100:3"}, "gpus", "the largest agent that suits it"),
        ({"gpus": "a100:1", "gpu_mem": "80G"}, "gpu_mem", "the largest has 40G"),
        ({"gpus": "a100:1", "on": "rack!=2"}, "on", "no agent with such GPUs has 'rack!=2'"),
        ({"on": "rak=1"}, "on", "no agent has 'rak=1' (did you mean rack?)"),
        ({"on": "rak!=1"}, "on", "no agent has the attribute 'rak' (did you mean rack?)"),
        ({"on": "rack=9"}, "on", "no agent has 'rack=9' (rack is one of 1, 2, 3)"),
        ({"on": "gpu_model=h10"}, "on", "(did you mean gpu_model=h100?)"),
        ({"gpu_mem": "40G"}, "gpu_mem", "give their number as gpus too"),
        ({"gpus": 1, "gpu_mem": 40}, "gpu_mem", "with its unit"),
        ({"gpus": 1, "gpu_mem": "9999T"}, "gpu_mem", "at most"),
        ({"gpus": "a100:0"}, "gpus", "at least 1 after a model"),
        ({"resource": "gpus:a100=1"}, "resource", "--gpus a100:N"),
        ({"on": ["rack=1", "rack=2"]}, "on", "write rack=A,B"),
        *[({"on": text}, "on", "write KEY=VALUE") for text in ("rack=1,", "rack!=", "!=1")],
        *[
            ({"gpus": text}, "gpus", "as in a100:2")
            for text in ("a100", "a100:", ":2", "a100,:2", "a100:1,h100:2", "a100:1.5", "2:a100")
        ],
    ],
)
def test_what_cannot_be_had_is_refused_with_its_cause(lab, options, option, expected):
    with pytest.raises((Refusal, OptionError)) as refusal:
        lab.submit(**spec_of(options))
    assert expected in str(refusal.value) and refusal.value.option == option


def test_a_model_means_the_same_in_on_as_in_gpus(lab):
    lab.submit(gpus=2, array="1-9", on={"gpu_model": "v100,A100"})
    assert used(lab) == {"v100", "a100"}


def test_a_retry_changes_the_kind_of_gpu(lab):
    job = lab.submit(gpus="h100:1", gpu_mem="80G")

    def after_retry(**options):
        lab.exit(lab.running(job)[0], 1)
        lab.retry(job, **options)
        view = lab.job(job)
        return view.gpus, view.gpu_models, view.gpu_mem_mb

    assert after_retry(mem="1G") == (1, ("h100",), 81920)
    assert after_retry(gpus="v100:2", gpu_mem=0) == (2, ("v100",), None)
    assert used(lab) == {"v100"}
    assert after_retry(gpus=1, gpu_mem="40G") == (1, (), 40960)
    assert after_retry(gpus=0) == (0, (), None)


def test_a_guarantee_is_won_back_on_the_model_that_it_asks_for(lab):
    lab.world.quota("vision", {"cpus": 4, "mem": 4096, "gpus": 2})
    lab.submit(gpus=2, array="1-5", role="batch")
    job = lab.submit(gpus="h100:2", role="vision")
    lab.advance(60)
    assert lab.task(job).attempts[0].host == lab.agents[2].info.hostname


def test_tasks_count_under_a_model_that_their_agent_states_only_later():
    rig = rig_with(GPU_BOX)
    (agent,) = rig.agents
    rig.world.quota("default", limits={"gpus:a100": 1})
    first, second = rig.submit(gpus=1), rig.submit(gpus="a100:1", force=True)
    agent.info = replace(agent.info, attributes=parse_attributes("gpu_model:a100"))
    agent.connect()
    rig.advance(10)
    assert (rig.state(first), rig.state(second)) == ("running", "waiting")
    rig.finish(first)
    assert rig.state(second) == "running"


# Machines without GPUs first


@pytest.mark.parametrize("agents", [(GPU_BOX, CPU_BOX), (CPU_BOX, GPU_BOX)])
def test_work_without_gpus_fills_other_machines_first(agents):
    rig = rig_with(*agents)
    plain = rig.agents[agents.index(CPU_BOX)]
    for started in range(1, 5):
        rig.submit()
        assert len(plain.running()) == started
    rig.submit()
    assert len(rig.running()) == 5


def test_a_gpu_machine_that_has_just_changed_does_not_go_first():
    rig = rig_with(GPU_BOX, CPU_BOX)
    first = rig.submit(gpus=1)
    rig.submit(after=[first], array="1-4")
    rig.submit(after=[first], gpus=1, cpus=4)
    rig.finish(first)
    assert counts(rig) == [1, 4]


def test_busy_machines_without_gpus_do_not_keep_the_others_waiting():
    ledgers = rig_with(GPU_BOX, CPU_BOX).world.allocator.ledger.agents.values()
    with_gpus, busy = ledgers
    dirty_agents, looks = DirtyAgents(SimpleNamespace(waiting_for_quota={})), []
    for _ in range(500):
        for agent in ledgers:
            dirty_agents.agent_changed(agent)
        looks.append(dirty_agents.next_agent())
    assert looks[0] is busy and min(looks.count(busy), looks.count(with_gpus)) > 100


def test_a_gang_without_gpus_takes_other_machines_first():
    rig = rig_with(GPU_BOX, CPU_BOX, GPU_BOX, CPU_BOX)
    rig.submit(nodes=2)
    assert counts(rig) == [0, 1, 0, 1]


# The margin


@pytest.mark.parametrize(("size", "fitting"), [({"cpus": 1}, 6), ({"cpus": 0.1, "mem": "2G"}, 7)])
@pytest.mark.parametrize("who", [{}, {"user": "bob"}, {"role": "other"}])
def test_an_array_leaves_each_free_gpu_usable(size, fitting, who):
    rig = rig_with(GPU_BOX)
    filler = rig.submit(array="1-99", **size)
    rig.advance(120)  # By now room is gathering for its next task.
    assert len(rig.running(filler)) == fitting
    for _ in range(2):
        job = rig.submit(gpus=1, mem="1G", array="1-2", **who)
        assert len(rig.running(job)) == 2
        rig.finish(job)
        assert len(rig.running(filler)) == fitting


def test_the_margin_holds_on_an_agent_that_joins_later():
    rig = rig_with(CPU_BOX)
    rig.submit(array="1-99")
    rig.agents.append(rig.world.agent(GPU_BOX))
    rig.settle()
    assert counts(rig) == [4, 6]


def test_a_gpu_that_is_held_needs_no_margin():
    rig = rig_with(GPU_BOX)
    rig.submit(gpus=2)
    assert len(rig.running(rig.submit(array="1-99"))) == 7


def test_an_offer_for_a_gpu_job_does_not_go_to_the_array_ahead_of_it():
    rig = rig_with("cpus:8;mem:16384;gpus:4")
    filler = rig.submit(array="1-99", priority=1)
    job = rig.submit(gpus=1, cpus=4)
    rig.advance(10)
    assert len(rig.running(filler)) == 4
    assert rig.state(job) == "running"


def test_a_gpu_job_takes_no_more_than_the_margin_of_room_that_is_held_for_another():
    rig = rig_with(GPU_BOX)
    rig.submit(cpus=2)
    rig.submit(cpus=6, priority=1)
    jobs = [rig.submit(gpus=1, cpus=cpus) for cpus in (3, 2)]
    rig.advance(10)
    assert list(map(rig.state, jobs)) == ["waiting", "running"]


@pytest.mark.parametrize("size", [{"cpus": 8}, {"mem": "15G"}, {"cpus": 7, "nodes": 2}])
def test_a_job_that_could_never_start_beside_the_margin_takes_it(size):
    rig = rig_with(GPU_BOX, GPU_BOX, CPU_BOX)
    assert rig.state(rig.submit(**size)) == "running"


def test_a_job_waits_for_a_machine_where_it_need_not_take_the_margin_while_there_is_one():
    rig = rig_with(GPU_BOX, "cpus:8;mem:8192")
    rig.submit(cpus=8)
    job = rig.submit(cpus=8)
    rig.advance(60)
    assert counts(rig) == [0, 1]
    rig.world.operate("DEACTIVATE_AGENT", agent_id={"value": rig.agents[1].id})
    rig.settle()
    assert rig.state(job) == "running"


def test_services_count_as_never_ending_but_leave_the_margin_themselves():
    rig = rig_with(GPU_BOX)
    job = rig.submit(cpus=2)
    large = rig.submit(cpus=5)
    service = rig.submit(service=True, name="web", cpus=2, priority=1)
    rig.finish(job)
    assert rig.state(large) == "running"
    rig.finish(large)
    rig.submit(service=True, name="many", array="1-9")
    assert len(rig.running()) == 5 and rig.state(service) == "running"


def test_room_that_is_offered_for_an_exempt_job_is_not_taken_by_another():
    rig = rig_with(GPU_BOX)
    blocker = rig.submit(gpus=2, cpus=8)
    whole = rig.submit(cpus=8)
    filler = rig.submit(array="1-99", priority=1)
    rig.finish(blocker)
    assert len(rig.running(filler)) == 6
    rig.cancel(filler)
    rig.advance(5)
    assert rig.state(whole) == "running"


def test_waiting_beside_the_margin_costs_no_offers():
    rig = rig_with(GPU_BOX)
    rig.submit(array="1-99")
    rig.advance(60)
    calls = len(rig.sent)
    rig.advance(600)
    assert len(rig.sent) == calls


def test_a_claim_preempts_enough_to_leave_the_margin():
    rig = rig_with(GPU_BOX)
    rig.world.quota("vision", {"cpus": 4, "mem": 4096})
    filler = rig.submit(array="1-99", role="batch")
    job = rig.submit(cpus=2, role="vision")
    rig.advance(60)
    assert (rig.state(job), len(rig.running(filler))) == ("running", 4)


def test_a_large_job_beside_the_margin_is_not_starved():
    rig = rig_with(GPU_BOX)
    filler = rig.submit(array="1-99", role="batch")
    job = rig.submit(cpus=6, role="vision")
    for _ in range(20):
        rig.advance(10)
        for task in rig.running(filler)[:1]:
            rig.exit(task)
    assert rig.state(job) == "running"


def test_reserved_gpus_take_their_margin_from_their_reservation():
    rig = rig_with("cpus:4;mem:4096;cpus(ml):2;mem(ml):2048;gpus(ml):2")
    assert len(rig.running(rig.submit(array="1-99"))) == 4
    assert rig.state(rig.submit(role="ml")) == "waiting"
    assert rig.state(rig.submit(role="ml", gpus=1)) == "running"


@pytest.mark.parametrize("seed", range(10))
def test_no_mix_of_jobs_takes_the_margin_or_is_left_waiting(seed):
    choose = random.Random(seed).choice
    rig = rig_with(GPU_BOX, "cpus:6;mem:8192;gpus:4", CPU_BOX)
    rig.world.quota("a", {"cpus": 4, "mem": 4096, "gpus": 1})
    jobs = []
    for _ in range(25):
        count = choose([0, 0, 1, 2])
        size = {"gpus": count, "cpus": count or choose([1, 2, 4]), "mem": f"{count or 1}G"}
        rest = {"role": choose("ab"), "user": choose(["ann", "bob"]), "time": choose([None, "1h"])}
        jobs.append(rig.submit(array=choose(["1", "1-3"]), **size, **rest))
        rig.advance(choose([0, 1, 20]))
        if (running := rig.running()) and choose([True, False]):
            rig.exit(choose(running))
        agents = rig.world.allocator.ledger.agents.values()
        assert all(gpus.has_margin(agent.available) for agent in agents)
    while running := rig.running():
        rig.exit(choose(running))
        rig.advance(0 if rig.running() else 10)
    assert {rig.state(job) for job in jobs} == {"succeeded"}
    audit.check(rig.queue)


# What `why` says


def test_why_names_the_model(lab):
    lab.submit(gpus="a100:2")
    job = lab.submit(gpus="a100:1", gpu_mem="40G")
    assert "and 1 GPU (a100 with 40G" in lab.why(job)


def test_why_names_the_margin():
    rig = rig_with(GPU_BOX)
    job = rig.submit(array="1-99")
    rig.advance(2)
    assert "free GPUs" in rig.why(job)
