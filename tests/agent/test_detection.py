"""Resources that --resources leaves out."""

import os

import pytest

from runrig._internal.agent.host import detection
from runrig._internal.resources import NOTHING
from runrig._internal.resources.text import parse_resources

V1 = {
    "proc/self/cgroup": "4:memory:/a/b\n3:cpu,cpuacct:/a\n",
    "sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/a/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/a/memory.limit_in_bytes": f"{2**28}\n",
    "sys/fs/cgroup/memory/a/b/memory.limit_in_bytes": "9223372036854771712\n",
}
V2 = {
    "proc/self/cgroup": "0::/a\n",
    "sys/fs/cgroup/a/cpu.max": "max 100000\n",
    "sys/fs/cgroup/a/memory.max": "max\n",
    "sys/fs/cgroup/cpu.max": "50000 100000\n",
    "sys/fs/cgroup/memory.max": f"{2**28}\n",
}


def complete(text, folder, earlier=NOTHING, role="*"):
    return detection.complete_resources(parse_resources(text), role, folder, earlier)


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_the_tightest_cgroup_limit_binds(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (detection.usable_cpus(tmp_path), detection.usable_memory(tmp_path)) == (0.5, 2**28)


def test_without_cgroups_every_allowed_cpu_counts(tmp_path):
    assert detection.usable_cpus(tmp_path) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(("machine", "offered"), [(512, 256), (2048, 1024), (8192, 7168)])
def test_the_system_keeps_some_memory(tmp_path, monkeypatch, machine, offered):
    monkeypatch.setattr(detection, "usable_memory", lambda: machine << 20)
    assert complete("cpus:1", tmp_path).scalars["mem"] == offered * 1000


def test_only_what_is_left_out_is_detected_and_zero_is_not_left_out(tmp_path):
    found = complete("cpus:3;mem(ops):5;disk:0", tmp_path, role="dev")
    assert str(found) == "cpus(dev):3;mem(ops):5;ports(dev):[31000-32000]"


@pytest.mark.parametrize(("machine", "offered"), [(8190, 7168), (4096, 3072)])
def test_a_slightly_smaller_machine_keeps_its_figure(tmp_path, monkeypatch, machine, offered):
    monkeypatch.setattr(detection, "usable_memory", lambda: machine << 20)
    earlier = parse_resources("mem:7168").resources()
    assert complete("cpus:1", tmp_path, earlier).scalars["mem"] == offered * 1000


def test_a_name_that_is_nearly_a_usual_one_is_warned_about(tmp_path, caplog):
    complete("cpu:4;Memory:512;gpus:1;gpu:1;licences:2", tmp_path)
    assert caplog.messages == [
        "--resources names 'Memory'; did you mean 'mem'?",
        "--resources names 'cpu'; did you mean 'cpus'?",
    ]
