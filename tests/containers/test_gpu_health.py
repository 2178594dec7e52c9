"""Finding GPUs, and following their health. These need no root, and touch no device file."""

import asyncio
import shutil
import subprocess
import sys

import msgspec
import pytest

from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.gpus import device_files, discovery, monitor
from runrig._internal.agent.isolators.gpus.inventory import Gpu, GpuInventory
from runrig._internal.agent.isolators.gpus.isolator import GpuIsolator
from runrig._internal.agent.isolators.gpus.nvml import GpuStatus, NvmlReport, NvmlWorkers
from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig._internal.agent.isolators.workspaces import Workspaces
from runrig._internal.base.errors import StartupError
from runrig._internal.resources import from_wire
from runrig.wire import mesos
from tests.containers.nvml import Nvml
from tests.support.waiting import DEADLINE

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
LOST = {"uuid": None, "minor": None, "problem": "lost", "is_lost": True}
MIG = {"is_mig": True}


def survey(*cards, xids=()):
    """A card is the end of its UUID, or that and some fields."""
    pairs = [card if isinstance(card, tuple) else (card, {}) for card in cards]
    statuses = (
        GpuStatus(**{"number": number, "uuid": f"GPU-{name}", "minor": number} | fields)
        for number, (name, fields) in enumerate(pairs)
    )
    return NvmlReport(tuple(statuses), xids)


def inventory_of(*cards):
    (inventory := GpuInventory()).apply_survey(survey(*cards), 0)
    return inventory


def failures(gpus):
    return [gpu.failure for gpu in gpus if gpu.failure]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an agent in one work directory, again and again. Returns the GPUs that it offers."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device_files, "gpu_files", list)

    def start(report, count=None, **flags):
        monkeypatch.setattr(discovery, "first_report", lambda: report)
        config = IsolationConfig(**flags)
        if count is None:
            count = discovery.detected_gpus(config, tmp_path, start.earlier)
        start.earlier, inventory = count, discovery.offered_gpus(config, count, tmp_path)
        if inventory.has_driver:
            discovery.save_inventory(inventory, tmp_path)
        return inventory.offered

    start.earlier = 0
    return start


def names(gpus):
    return [gpu.name.removeprefix("GPU-") for gpu in gpus]


def test_a_gpu_that_is_lost_at_the_first_start_costs_one(start):
    gpus = start(survey("a", ("b", LOST), "c"))
    assert (len(gpus), failures(gpus)) == (3, ["GPU 1: lost"])
    assert names(start(survey("a", "b", "c"))) == ["a", "b", "c"]


@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize(
    ("report", "failed"),
    [
        (survey("a", "c"), ["GPU 1 (GPU-b): NVML no longer lists it"]),
        (survey("a", ("b", LOST), "c"), ["GPU 1 (GPU-b): lost"]),
        (survey("a", ("b", MIG), "c"), ["GPU 1 (GPU-b): it is in MIG mode"]),
        (survey("c", "a", "new"), []),
        (NvmlReport(problem="mismatch"), ["mismatch"] * 3),
        (None, ["NVML is not installed"] * 3),
    ],
)
def test_the_total_outlasts_a_failure_and_a_restart(start, count, report, failed):
    start(survey("a", "b", "c"), count)
    gpus = start(report, count)
    assert len(gpus) == 3
    assert all(text in phrase for text, phrase in zip(failed, failures(gpus), strict=True))
    assert not failures(start(survey("a", "b", "c"), count))


def test_a_card_that_is_gone_for_good_is_given_up_by_a_count(start):
    start(survey("a", "b", "c"))
    assert names(start(survey("a", "c"), 2)) == names(start(survey("a", "c"))) == ["a", "c"]


def test_a_loss_does_not_shift_the_named_gpus_onto_others(start):
    start(survey("a", "b", "c"), nvidia_gpu_devices=(0, 1))
    assert names(start(survey("b", "c"), nvidia_gpu_devices=(0, 1))) == ["a", "b"]
    assert names(start(survey("b", "c"), nvidia_gpu_devices=(1,))) == ["c"]
    with pytest.raises(StartupError, match="names the GPU 2, which NVML does not know"):
        start(survey("b", "c"), nvidia_gpu_devices=(2,))


def test_a_gpu_in_mig_mode_is_never_offered_whole(start, caplog):
    machine = survey(("a", MIG), "b", "c")
    assert names(start(machine)) == ["b", "c"]
    assert "Not offering GPU 0 (GPU-a): it is in MIG mode" in caplog.text
    assert len(failures(start(machine, 3))) == 1
    assert len(failures(start(machine, nvidia_gpu_devices=(0,)))) == 1
    with pytest.raises(StartupError, match="has 4 gpus, but the agent can see 3"):
        start(machine, 4)


@pytest.mark.parametrize(
    ("visible", "expected", "notice"),
    [
        ("2, 0", ["a1", "b"], ""),
        ("0,-1,1", ["a1"], ""),
        ("", [], ""),
        ("1,1", ["a2"], ""),
        ("GPU-b,GPU-a2", ["a2", "b"], ""),
        ("2,GPU-a,0", ["b"], "'GPU-a': that is no single GPU"),
        ("0,7,1", ["a1"], "'7'"),
        ("G", [], "'G'"),
        ("MIG-GPU-a1/1/0", [], "a MIG instance, which is not supported"),
    ],
)
def test_the_agents_own_variable_is_read_as_cuda_reads_it(
    start, monkeypatch, caplog, visible, expected, notice
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert names(start(survey("a1", "a2", "b"))) == expected
    assert notice in caplog.text if notice else not caplog.text


def test_without_nvml_gpus_are_numbers(start, monkeypatch):
    assert (names(start(None)), names(start(None, 2))) == ([], ["0", "1"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert names(start(None, 2)) == ["2", "3"]


@pytest.mark.parametrize(
    ("xid", "is_out", "ends_task"),
    [(13, False, False), (109, False, False), (63, True, False), (79, True, True)],
)
def test_what_an_xid_costs(xid, is_out, ends_task):
    inventory = inventory_of("a", "b")
    inventory.apply_xids([("GPU-b", xid)], 0)
    first, second = inventory.gpus
    assert (first.failure, bool(second.failure), second.is_fatal) == (None, is_out, ends_task)


def test_a_gpu_rests_after_an_xid_and_twice_as_long_after_the_next():
    inventory = inventory_of("a")
    for at, rest in [(0, 30), (100, 60), (200, 120), (10**6, 30)]:
        inventory.apply_xids([("GPU-a", 154), ("GPU-a", 119), ("GPU-a", 120)], at)
        inventory.apply_survey(survey("a"), at + rest - 1)
        assert failures(inventory.gpus) == ["GPU 0 (GPU-a): Xid 119, its firmware does not answer"]
        inventory.apply_survey(survey("a"), at + rest)
        assert not failures(inventory.gpus)


@pytest.mark.parametrize(
    "sick",
    [
        survey(("a", {"has_memory_errors": True})),
        survey(("a", LOST)),
        survey("a", xids=(("GPU-a", 48),)),
    ],
)
def test_no_rest_brings_back_a_gpu_that_is_still_sick(sick):
    inventory = inventory_of("a")
    inventory.apply_xids([("GPU-a", 48)], 0)
    inventory.apply_survey(sick, 1000)
    assert "Xid 48" in inventory.gpus[0].failure
    inventory.apply_survey(survey("a"), 1030)
    assert not failures(inventory.gpus)


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        (("a", "b", "c"), [1]),
        (("a", "b", ("c", LOST)), [1]),
        ((("a", LOST), "b", "c"), None),
        (("a", "b", ("c", MIG)), None),
        (("b", "c"), [0]),
        (
            [(name, {"address": (0, bus, 0)}) for name, bus in zip("abc", (5, 9, 7), strict=True)],
            [2],
        ),
    ],
)
def test_cudas_number_for_a_gpu_is_given_only_if_it_is_certain(cards, expected):
    inventory = inventory_of("a", "b", "c")
    inventory.apply_survey(survey(*cards), 0)
    assert inventory.cuda_numbers([inventory.gpus[1]]) == expected


def probe(nvml):
    """What it reports, with a shorter timeout than usual."""
    program = "import os, runrig._internal.agent.isolators.gpus.nvml_worker as p\n"
    program += "p._CALL_TIMEOUT = 2; p.main(1, 'survey'); os._exit(0)"
    done = subprocess.run([sys.executable, "-c", program], env=nvml.variables, capture_output=True)
    return msgspec.json.decode(done.stdout, type=NvmlReport)


@needs_cc
def test_a_library_with_few_functions_and_a_gpu_that_hangs(tmp_path):
    nvml = Nvml(tmp_path, "-DMINIMAL")
    nvml.set("2.hung")
    nvml.set("1.lost")
    assert probe(nvml).statuses == (
        GpuStatus(0, problem="NVML does not answer", timed_out=True),
        GpuStatus(1, problem='NVML says "GPU is lost"', is_lost=True),
        GpuStatus(2, "GPU-0", 0),
    )


@needs_cc
def test_what_the_probe_reads(tmp_path):
    nvml = Nvml(tmp_path)
    for state in ("2.mig", "1.reset", "0.ecc"):
        nvml.set(state)
    statuses = (
        GpuStatus(0, "GPU-2", 2, is_mig=True),
        GpuStatus(1, "GPU-1", 1, problem="the driver asks for its reset"),
        GpuStatus(2, "GPU-0", 0, has_memory_errors=True),
    )
    assert probe(nvml) == NvmlReport(statuses, driver="580.65.06")
    nvml.set("broken")
    assert "version mismatch" in probe(nvml).problem


def test_an_xid_that_follows_a_change_of_status_is_heard(monkeypatch):
    broken = (GpuStatus(0, "GPU-a", problem="the driver asks for its reset"),)

    class Workers(NvmlWorkers):
        async def watch(self, numbers):
            yield NvmlReport(broken)
            yield NvmlReport(broken, (("GPU-a", 79),))

        async def survey(self):
            return NvmlReport(broken)

    monkeypatch.setattr(monitor, "NvmlWorkers", Workers)
    gpu = Gpu(0, "GPU-a", is_offered=True)

    async def scenario():
        changed = asyncio.Event()
        watching = monitor.GpuMonitor(GpuInventory([gpu]), changed.set)
        await changed.wait()
        await watching.close()

    asyncio.run(asyncio.wait_for(scenario(), DEADLINE))
    assert gpu.is_fatal and "Xid 79" in gpu.failure


@needs_cc
def test_without_a_cgroup_or_events_a_loss_is_noticed_and_healed(
    tmp_path, monkeypatch, start, caplog
):
    nvml = Nvml(tmp_path, "-DMINIMAL")
    for name, value in nvml.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(device_files, "lacks_uvm", lambda: False)
    one_gpu = from_wire((mesos.Resource("gpus", "SCALAR", scalar=mesos.Value.Scalar(1)),))

    async def scenario():
        inventory = GpuInventory(start(await NvmlWorkers().survey()))
        gpus = GpuIsolator(
            inventory, Workspaces(tmp_path / "w"), False, IsolationConfig(), tmp_path
        )
        ended, changed = asyncio.Queue(), asyncio.Queue()
        gpus.on_condition = lambda: changed.put_nowait(gpus.failed_gpus)
        await gpus.recover({}, lambda *cause: ended.put_nowait(cause))

        def launch(name):
            task = Launch(id=name, kind="task", sandbox="", account=None, resources=one_gpu)
            gpus.prepare(task)
            return task, task.environment["CUDA_VISIBLE_DEVICES"]

        try:
            (first, zero), (_, one) = launch("first"), launch("second")
            assert (zero, one) == ("0", "1")
            nvml.set("2.lost")
            name, cause = await ended.get()
            assert name == "first" and cause.machine_fault and "GPU 0 (GPU-2)" in cause.message
            assert await changed.get() == ('GPU 0 (GPU-2): NVML says "GPU is lost"',)
            assert "GPUs out of use: GPU 0 (GPU-2)" in caplog.text
            first.wait_status = 256
            assert gpus.limitation(first) == cause
            gpus.destroy(first)
            assert launch("third")[1] == "GPU-0"  # CUDA may no longer count the lost one.
            with pytest.raises(LaunchError, match="GPU is lost") as refusal:
                launch("fourth")
            assert refusal.value.machine_fault

            nvml.set("crash")
            while len(await changed.get()) < 3:
                pass
            nvml.clear("crash", "2.lost")
            while await changed.get():
                pass
            assert launch("fifth")[1] == "0" and ended.empty()
        finally:
            await gpus.close()

    asyncio.run(asyncio.wait_for(scenario(), DEADLINE))
