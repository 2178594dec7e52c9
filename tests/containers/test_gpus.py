"""GPUs, with a stand-in for NVML, and device files that have no driver behind them."""

import subprocess
from pathlib import Path

import pytest

from tests.containers.rig import in_image, needs, servers_apart, shared_rig
from tests.support.builders import scalars
from tests.support.resources import amount

pytestmark = [
    needs("cc", "unshare", "runc", "skopeo", "docker-registry", "busybox"),
    pytest.mark.xdist_group("gpus"),
]
SHOW = 'echo "[$CUDA_VISIBLE_DEVICES]"'
# Opening an allowed one fails too, but for want of a driver.
OPENABLE = "for f in /dev/nvidia?; do cat $f 2>&1 | grep -q 'not permitted' || echo $f; done"
MACHINE = """
mount -t tmpfs run /run; mount -t tmpfs dev /dev; mkdir /run/cdi /dev/shm; cp {cdi} /run/cdi
for device in null:3 zero:5 urandom:9; do mknod -m 666 /dev/${{device%:*}} c 1 ${{device#*:}}; done
for minor in 0 1 2; do mknod -m 666 /dev/nvidia$minor c 240 $minor; done
"""
CDI = """
cdiVersion: 0.5.0
kind: nvidia.com/gpu
containerEdits:
  env: [DRIVER=stand-in]
  mounts:
  - {{hostPath: {library}, containerPath: /lib/libnvidia-ml.so.1, options: [ro, bind]}}
  hooks:
  - {{hookName: createContainer, path: /bin/sh, args: [sh, -c, ': > hooked']}}
devices:
- {{name: GPU-2, containerEdits: {{deviceNodes: [{{path: /dev/nvidia2}}]}}}}
- {{name: 1, containerEdits: {{deviceNodes: [{{path: /dev/nvidia1}}]}}}}
"""


@pytest.fixture(scope="module")
def rig(request, new_cluster, tmp_path_factory):
    """Its servers see a /dev and a /run of their own."""
    directory = tmp_path_factory.mktemp("nvml")
    library, cdi = directory / "libnvidia-ml.so.1", directory / "nvidia.yaml"
    subprocess.run(["cc", "-shared", "-o", library, Path(__file__).with_name("nvml.c")], check=True)
    cdi.write_text(CDI.format(library=library))
    with (
        servers_apart(
            MACHINE.format(cdi=cdi),
            "env",
            "-u",
            "CUDA_VISIBLE_DEVICES",
            f"LD_LIBRARY_PATH={directory}",
        ),
        shared_rig(request, new_cluster) as rig,
    ):
        yield rig


def gpus(rig, count):
    return {"offer": rig.framework.offer(gpus=count, cpus=1, mem=64), "extra": scalars(gpus=count)}


def test_gpus_are_found_and_each_task_can_open_only_its_own(rig):
    assert amount(rig.cluster.total(), "gpus") == 3
    first = rig.start(f"echo $({SHOW}; {OPENABLE}); sleep 600", **gpus(rig, 1))
    assert rig.said(first) == "[GPU-2] /dev/nvidia2"
    rig.restart_agent()
    second = rig.output(f"{SHOW}; {OPENABLE}", **gpus(rig, 2))
    assert second.split() == ["[GPU-1,GPU-0]", "/dev/nvidia0", "/dev/nvidia1"]
    assert rig.output(f"{SHOW}; {OPENABLE}") == "[]"
    rig.stop(first)


def test_an_image_gets_what_cdi_lists(rig, image):
    script = f"{OPENABLE}; echo $DRIVER; ls /lib /hooked"
    output = rig.output(script, in_image(image), **gpus(rig, 2))
    assert output.split() == [
        *("/dev/nvidia1", "/dev/nvidia2", "stand-in", "/hooked", "/lib:", "libnvidia-ml.so.1")
    ]
    assert "nvidia-ctk cdi generate" in rig.run("true", in_image(image), **gpus(rig, 3)).failure
