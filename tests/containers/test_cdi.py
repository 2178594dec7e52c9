"""Which CDI specification an image gets, and when it is refused as stale."""

import json

import pytest

from runrig._internal.agent.isolators.devices import DeviceRule
from runrig._internal.agent.isolators.gpus import cdi
from runrig._internal.agent.isolators.gpus.inventory import Gpu
from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig._internal.resources import NOTHING

GPU = Gpu(0, "GPU-a", minor=1)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """On a machine that has every file but those with `absent` in their name, and no UVM."""
    monkeypatch.setattr(cdi, "_DIRECTORIES", (tmp_path / "run", tmp_path / "etc"))
    monkeypatch.setattr(cdi, "exists", lambda path: "absent" not in path and "uvm" not in path)
    monkeypatch.setattr(cdi, "rule_for", lambda path, access: DeviceRule("c", 195, 1, access))

    def write(file, name="GPU-a", node="/dev/nvidia1", kind="nvidia.com/gpu", **common):
        edits = {"env": [f"FROM={file}"], "deviceNodes": [{"path": node}]}
        devices = [{"name": name, "containerEdits": edits}]
        document = {"cdiVersion": "0.7.0", "kind": kind, "devices": devices}
        (path := tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document | {"containerEdits": common}))

    return write


def injected():
    launch = Launch(id="c", kind="task", sandbox="", account=None, resources=NOTHING)
    cdi.inject(launch, [GPU], "580.65.06")
    return launch


def refusal():
    with pytest.raises(LaunchError) as caught:
        injected()
    assert caught.value.machine_fault
    return str(caught.value)


def mount(path):
    return {"mounts": [{"hostPath": path, "containerPath": path}]}


def test_only_what_cdi_reads_is_read(write):
    for file in ("etc/nvidia.bak", "etc/a.yml", "etc/nvidia.yaml~", "run/old.yaml/nvidia.yaml"):
        write(file)
    write("run/other.yaml", kind="example.com/gpu")
    assert "has no CDI specification" in refusal()
    write("etc/nvidia.yaml")
    assert injected().environment["FROM"] == "etc/nvidia.yaml"
    write("run/nvidia.json", name="0")
    assert injected().environment["FROM"] == "run/nvidia.json"
    write("run/second.yaml", name="0")
    assert "second.yaml both have the device 0" in refusal()


def test_a_damaged_file_is_named(write, tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/nvidia.yaml").write_text("devices: [")
    assert "etc/nvidia.yaml cannot be read" in refusal()


@pytest.mark.parametrize(
    ("fields", "flaw"),
    [
        ({"node": "/dev/nvidia0"}, "gives /dev/nvidia0 for GPU 0 (GPU-a), which is /dev/nvidia1"),
        ({"node": "/dev/nvidia0", "name": "0"}, "gives /dev/nvidia0 for GPU 0"),
        ({"deviceNodes": [{"path": "/dev/nvidia2"}]}, "gives /dev/nvidia1, /dev/nvidia2 for"),
        ({"name": "GPU-old"}, "it lacks GPU 0 (GPU-a)"),
        (mount("/lib/libcuda.so.570.86.10"), "driver 570.86.10, and the machine has 580.65.06"),
        (mount("/lib/absent.so"), "lists /lib/absent.so, which does not exist"),
        ({"hooks": [{"hookName": "createContainer", "path": "/absent"}]}, "lists /absent"),
    ],
)
def test_a_stale_specification_is_refused_with_its_remedy(write, tmp_path, fields, flaw):
    write("run/nvidia.yaml", **fields)
    text = refusal()
    assert flaw in text
    assert text.endswith(f"nvidia-ctk cdi generate --output={tmp_path}/run/nvidia.yaml")
    assert cdi.problem_with([GPU], "580.65.06") == text


def test_what_a_sound_specification_gives(write):
    optional = [{"path": "/dev/nvidia-uvm-tools"}]
    library = mount("/lib/libcuda.so.580.65.06")
    write("etc/nvidia.yaml", name="gpu0", additionalGids=[0, 44], deviceNodes=optional, **library)
    runc = injected().runc
    assert (list(runc.device_nodes), runc.extra_groups) == (["/dev/nvidia1"], [44])
    write("etc/nvidia.yaml", deviceNodes=[{"path": "/dev/nvidia-uvm"}])
    assert "nvidia-modprobe -u -c=0" in refusal()
