"""Linux's capabilities, by Mesos's names for them."""

import functools
import os
import re
import typing
from pathlib import Path

from runrig._internal.base.text_files import read_kernel_text
from runrig.wire import mesos

# In the order of their numbers.
NAMES: tuple[str, ...] = typing.get_args(typing.get_args(mesos.LinuxCapability)[0])[1:]
_DOCKER_DEFAULTS = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP SETGID
    SETPCAP SETUID SYS_CHROOT
"""


@functools.cache
def held() -> frozenset[str]:
    """Return the capabilities that the agent can pass on.

    In a user namespace that is all of them.
    """
    match = re.search(rb"CapBnd:\s*(\w+)", Path("/proc/self/status").read_bytes())
    last = int(read_kernel_text("/proc/sys/kernel/cap_last_cap"))
    mask = int(match[1], 16) if match and os.geteuid() == 0 else 2 ** (last + 1) - 1
    return frozenset(name for bit, name in enumerate(NAMES) if mask >> bit & 1)


def usual_in_images() -> frozenset[str]:
    """Return those of Docker's default capabilities that the agent can pass on."""
    return held() & set(_DOCKER_DEFAULTS.split())
