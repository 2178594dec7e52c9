"""What an agent says of its GPUs' model and memory."""

import re
import shutil

import pytest

from runrig._internal.agent.isolators.gpus.attributes import short_model, with_gpu_attributes
from runrig._internal.agent.isolators.gpus.inventory import Gpu, GpuInventory
from runrig._internal.agent.isolators.gpus.nvml import GpuStatus, NvmlReport
from runrig._internal.resources.gpus import nominal_memory
from runrig._internal.resources.text import attributes_text, parse_attributes
from tests.cli.jobs.user import User
from tests.containers.nvml import Nvml
from tests.support.waiting import eventually

A100 = Gpu(0, product="NVIDIA A100-SXM4-80GB", memory=81920 << 20)
T4 = Gpu(1, product="Tesla T4", memory=15360 << 20)


@pytest.mark.parametrize(
    ("product", "model"),
    [
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("Tesla V100-PCIE-16GB", "v100"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA RTX A6000", "a6000"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070tisuper"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtxpro6000"),
        ("GeForce GTX TITAN X", "gtxtitanx"),
    ],
)
def test_a_model_is_short(product, model):
    assert short_model(product) == model


@pytest.mark.parametrize(
    ("reported", "sold_as"),
    [(81920, 80), (81559, 80), (40536, 40), (46068, 48), (23028, 24), (15360, 16), (20475, 20)],
)
def test_memory_counts_as_the_size_that_is_sold(reported, sold_as):
    assert nominal_memory(reported) == sold_as * 1024


@pytest.mark.parametrize(
    ("given", "offered", "expected"),
    [
        ("rack:a", [A100, A100], "rack:a;gpu_model:a100;gpu_mem:81920"),
        ("gpu_model:big", [A100], "gpu_model:big;gpu_mem:81920"),
        ("", [T4, A100], "gpu_model:a100,t4;gpu_mem:15360"),
        ("", [Gpu(0)], ""),
    ],
)
def test_the_flag_outranks_nvml(given, offered, expected):
    assert attributes_text(with_gpu_attributes(parse_attributes(given), offered)) == expected


def test_a_slot_keeps_its_model_through_a_failure_but_not_for_a_new_card():
    inventory = GpuInventory()

    def product_after(**report):
        inventory.apply_survey(NvmlReport(**report), 0)
        return inventory.gpus[0].product

    assert product_after(statuses=(GpuStatus(0, "GPU-a", name="Tesla T4"),)) == "Tesla T4"
    assert product_after(problem="mismatch") == "Tesla T4"
    assert product_after(statuses=(GpuStatus(0, problem="lost"),)) == "Tesla T4"
    assert product_after(statuses=(GpuStatus(0, "GPU-b"),)) is None


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_an_agent_that_learns_its_model_keeps_its_id_and_its_tasks(cluster, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    nvml = Nvml(tmp_path)
    cluster.start_master()
    agent = cluster.start_agent(
        "cpus:4;mem:8192",
        environment=nvml.variables,
        nvidia_gpu_devices="0,1",
        reconfiguration_policy="equal",
    )
    user, first_id = User(cluster), agent.id
    job = user.submit("--", "sleep", "60")
    eventually(lambda: [each for each in user.tasks(job)[0]["attempts"] if each["started_at"]])
    for number, product in enumerate(["Tesla T4", A100.product, A100.product]):  # The last first.
        nvml.set(f"{number}.name", product)
        nvml.set(f"{number}.memory", "40536" if number else "15360")
    agent.restart()
    cluster.wait_registered(agent)
    assert agent.id == first_id
    assert agent.get("/state")["attributes"] == {"gpu_model": "a100", "gpu_mem": 40536}
    assert re.search(r"GPUS +GPU-MODEL +GPU-MEM\n.* 0/2 +a100 +40G\n", user.ok("status"))
    waiting = user.submit("--gpus", "A100:2", "--gpu-mem", "40G", "--after", job, "--", "true")
    assert "--gpus a100:2 --gpu-mem 40G" in user.ok("status", waiting)
    assert [attempt["ended_at"] for attempt in user.tasks(job)[0]["attempts"]] == [None]
    user.cancel_all()
