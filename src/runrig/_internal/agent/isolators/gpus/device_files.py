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
_OF_A_GPU = re.compile(r"/dev/nvidia[0-9]+")
_SECONDS = 20.0
_log = Logger(__name__)


def is_gpu_file(path: str) -> bool:
    return bool(_OF_A_GPU.fullmatch(path))


def gpu_files() -> list[str]:
    return sorted(filter(is_gpu_file, glob.glob("/dev/nvidia*")))


def rules(own: Collection[str], minors: Iterable[int]) -> list[DeviceRule]:
    """Allow the `own` and the shared files. Deny every other GPU's, even one yet to be made."""
    found: dict[tuple[int, int], DeviceRule] = {}
    majors = set()
    for path in (*_SHARED, *gpu_files()):
        with contextlib.suppress(OSError):
            rule = rule_for(path)
            is_allowed = path in own or path in _SHARED
            found[rule[1:3]] = rule if is_allowed else rule._replace(access="rw", allow=False)
            majors |= {rule.major} if is_gpu_file(path) else set()
    for minor in minors:
        for major in majors if not os.path.exists(f"/dev/nvidia{minor}") else ():
            found.setdefault((major, minor), DeviceRule("c", major, minor, "rw", allow=False))
    return list(found.values())


def lacks_uvm() -> bool:
    return not all(map(os.path.exists, UVM))


async def make_uvm() -> None:
    """CUDA needs these files, which no boot makes.

    It runs nvidia-modprobe for them itself, but cannot in an image or without new privileges.
    """
    try:
        if program := shutil.which("nvidia-modprobe"):  # It is setuid, so any user can.
            await programs.run([program, "-u", "-c=0"], timeout=_SECONDS)
        if lacks_uvm() and os.geteuid() == 0:
            if _uvm_major() is None and (program := shutil.which("modprobe")):
                await programs.run([program, "nvidia-uvm"], timeout=_SECONDS)
            if (major := _uvm_major()) is not None:
                for minor, path in enumerate(UVM):
                    with contextlib.suppress(FileExistsError):
                        os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
                        os.chmod(path, 0o666)
    except OSError as error:
        _log.warning("Cannot make {}: {}", UVM[0], error)


def _uvm_major() -> int | None:
    """The kernel chooses it when the module is loaded."""
    match = re.search(r"^ *(\d+) nvidia-uvm$", read_kernel_text("/proc/devices"), re.MULTILINE)
    return int(match[1]) if match else None
