"""From a seccomp profile in Docker's format, which has conditions, to runc's, which has none."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from runrig._internal.base.text_files import read_user_text

_MACHINES = {  # As a profile's conditions name each, and as libseccomp does.
    "x86_64": ("amd64", "SCMP_ARCH_X86_64"),
    "aarch64": ("arm64", "SCMP_ARCH_AARCH64"),
}


class _Condition(msgspec.Struct, rename="camel"):
    """The capabilities, architectures and kernel for which a rule is, or is not."""

    caps: list[str] = []
    arches: list[str] = []
    min_kernel: str = ""


class _Rule(msgspec.Struct, rename="camel"):
    """What to do for some system calls."""

    action: str
    name: str = ""
    names: list[str] = []
    args: list[dict[str, int | str]] | None = None
    errno_ret: int | None = None
    includes: _Condition | None = None
    excludes: _Condition | None = None


class _Family(msgspec.Struct, rename="camel"):
    """An architecture, with those whose programs it can also run."""

    architecture: str
    sub_architectures: list[str] | None = None


class Profile(msgspec.Struct, rename="camel"):
    """A seccomp profile in Docker's format."""

    default_action: str
    default_errno_ret: int | None = None
    architectures: list[str] = []
    arch_map: list[_Family] = []
    syscalls: list[_Rule] = []


def read_profile(path: Path) -> Profile:
    """Read a profile's file. Raises ValueError."""
    try:
        return msgspec.json.decode(read_user_text(path), type=Profile)
    except OSError as error:
        raise ValueError(f"cannot read the seccomp profile {path} ({error.strerror})") from None
    except ValueError as error:
        raise ValueError(f"{path} is not a seccomp profile in Docker's format ({error})") from None


def for_runc(profile: Profile, capabilities: Collection[str]) -> dict[str, Any]:
    """Return a profile for runc, with the rules for this machine and these capabilities."""
    machine = os.uname().machine
    arch, native = _MACHINES.get(machine, (machine, f"SCMP_ARCH_{machine.upper()}"))
    families = [family for family in profile.arch_map if family.architecture == native]
    names = [native, *(families[0].sub_architectures or ())] if families else []
    rules = [rule for rule in profile.syscalls if _applies(rule, arch, capabilities)]
    return {
        "defaultAction": profile.default_action,
        "defaultErrnoRet": profile.default_errno_ret,
        "architectures": profile.architectures or names,
        "syscalls": [
            {
                "names": rule.names or [rule.name],
                "action": rule.action,
                "errnoRet": rule.errno_ret,
                "args": rule.args,
            }
            for rule in rules
        ],
    }


def _applies(rule: _Rule, arch: str, capabilities: Collection[str]) -> bool:
    def tests(condition: _Condition | None) -> list[bool]:
        if condition is None:
            return []
        results = [name.removeprefix("CAP_") in capabilities for name in condition.caps]
        if condition.arches:
            results.append(arch in condition.arches)
        if condition.min_kernel:
            results.append(_version(os.uname().release) >= _version(condition.min_kernel))
        return results

    return all(tests(rule.includes)) and not any(tests(rule.excludes))


def _version(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)[:2]))
