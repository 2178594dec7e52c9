"""The driver's device files."""

import contextlib
import glob
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable

from runrig._internal.agent.host import programs
from runrig._internal.agent.isolators.devices import DeviceRule, rule_for
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_kernel_text

UVM = ("/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")  # In the order of their minor numbers.
MODESET = "/dev/nvidia-modeset"
_SHARED = ("/dev/nvidiactl", *UVM, MODESET)
_GPU_FILE = re.compile(r"/dev/nvidia[0-9]+")
_MODPROBE_TIMEOUT = 20.0
_log = Logger(__name__)


def is_gpu_file(path: str) -> bool:
    return bool(_GPU_FILE.fullmatch(path))


def gpu_files() -> list[str]:
    return sorted(filter(is_gpu_file, glob.glob("/dev/nvidia*")))


def rules(own: Collection[str], minors: Iterable[int]) -> list[DeviceRule]:
    """Return rules that allow the `own` and the shared files, and deny every other GPU's.

    That includes those of the GPUs in `minors` whose files are yet to be made.
    """
    found: dict[tuple[int, int], DeviceRule] = {}
    majors = set()
    for path in (*_SHARED, *gpu_files()):
        with contextlib.suppress(OSError):
            rule = rule_for(path)
            is_allowed = path in own or path in _SHARED
            found[rule[1:3]] = rule if is_allowed else rule._replace(access="rw", allow=False)
            if is_gpu_file(path):
                majors.add(rule.major)
    for minor in minors:
        if os.path.exists(f"/dev/nvidia{minor}"):
            continue
        for major in majors:
            found.setdefault((major, minor), DeviceRule("c", major, minor, "rw", allow=False))
    return list(found.values())


def lacks_uvm() -> bool:
    return not all(map(os.path.exists, UVM))


async def make_uvm() -> None:
    """Make the unified memory devices, which CUDA needs and no boot makes.

    CUDA runs nvidia-modprobe for them itself, but cannot in an image or without new privileges.
    """
    try:
        if program := shutil.which("nvidia-modprobe"):  # It is setuid, so any user can.
            await programs.run([program, "-u", "-c=0"], timeout=_MODPROBE_TIMEOUT)
        if lacks_uvm() and os.geteuid() == 0:
            if _uvm_major() is None and (program := shutil.which("modprobe")):
                await programs.run([program, "nvidia-uvm"], timeout=_MODPROBE_TIMEOUT)
            if (major := _uvm_major()) is not None:
                for minor, path in enumerate(UVM):
                    with contextlib.suppress(FileExistsError):
                        os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
                        os.chmod(path, 0o666)
    except OSError as error:
        _log.warning("Cannot make {}: {}", UVM[0], error)


def _uvm_major() -> int | None:
    """Return nvidia-uvm's major number, which the kernel chooses when the module is loaded."""
    match = re.search(r"^ *(\d+) nvidia-uvm$", read_kernel_text("/proc/devices"), re.MULTILINE)
    return int(match[1]) if match else None
