"""Deciding which cgroups an agent will use at its start, and refusing flags that it cannot meet."""

import os
from collections.abc import Collection
from pathlib import Path

from runrig._internal.agent.host.cgroup_membership import UNIFIED
from runrig._internal.agent.isolators.cgroups import root
from runrig._internal.agent.isolators.cgroups.cgroup import Cgroup
from runrig._internal.agent.isolators.cgroups.hierarchies import is_delegated, own_cgroups
from runrig._internal.agent.isolators.cgroups.isolator import CgroupsIsolator
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.base import logs as logs
from runrig._internal.base.errors import StartupError

REMEDY = (
    "start it, and nothing else, in a delegated cgroup, as with"
    " `systemd-run [--user] --scope --property=Delegate=yes runrig agent ...`"
)


def parent_cgroup(
    config: IsolationConfig, wanted: Collection[str], named: Collection[str]
) -> Cgroup | None:
    """Return the cgroup in which to make the agent's root, or None if it will use none.

    It has those of the `wanted` controllers that can be had. If one that the flags have `named`
    cannot, this raises StartupError.
    """
    if config.launcher == "posix" and named:
        raise StartupError("--isolation names cgroups, which --launcher=posix rules out")
    if config.launcher == "posix" or not (wanted or config.launcher):
        return None
    own = root.own_cgroup(config.cgroups_hierarchy, config.cgroups_parent, wanted)
    if config.cgroups_parent:
        _check_parent(config, own, wanted)
    if own and not config.cgroups_parent and own.paths.get(UNIFIED, "").endswith(".service"):
        logs.notices.warning(
            "Under cgroups v2, systemd cannot restart this unit while it has tasks; "
            "give them a unit of their own with --cgroups_parent"
        )
    has_all = "cgroups/all" in (config.isolation or ())  # Which means all that there are.
    missing = [] if has_all else [name for name in named if not (own and name in own.paths)]
    if missing or (own is None and (named or config.launcher)):
        what = f"the {min(missing)} controller" if missing else "cgroups"
        raise StartupError(
            f"--isolation or --launcher asks for {what}, which this agent may not use under "
            f"{config.cgroups_hierarchy}; {REMEDY}"
        )
    return own


def _check_parent(config: IsolationConfig, own: Cgroup | None, wanted: Collection[str]) -> None:
    """Refuse a `--cgroups_parent` that cannot be used, and warn of one that can limit nothing."""
    hierarchy, parent = config.cgroups_hierarchy, config.cgroups_parent
    if own is None:
        is_there = any(map(os.path.isdir, own_cgroups(hierarchy, parent).values()))
        if is_there and not is_delegated(hierarchy, parent):
            raise StartupError(
                f"--cgroups_parent={parent} is systemd's; name a unit that has Delegate=yes"
            )
        raise StartupError(
            f"--cgroups_parent={parent} is no cgroup under {hierarchy} that this agent may use"
        )
    lacks_some = not set(wanted) <= own.paths.keys()
    if lacks_some and UNIFIED in own.paths and root.is_occupied(own.tracker):
        logs.notices.warning(
            "--cgroups_parent={} has a process of its own, so under cgroups v2 it can limit no "
            "task; have its unit move that to a child, as this release's runrig-tasks.service "
            "does",
            parent,
        )


def build_isolator(
    config: IsolationConfig, own: Cgroup, enforced: Collection[str], work_dir: Path
) -> CgroupsIsolator:
    """Make the agent's root beneath `own`, and the isolator that uses it."""
    counts_swap = "memory" in own.paths and (UNIFIED in own.paths or own.counts_swap())
    if config.cgroups_limit_swap and not counts_swap:
        raise StartupError("--cgroups_limit_swap needs a memory cgroup that counts swap")
    try:
        root.sweep(own)
        holder = own.child(root.root_name(config.cgroups_root, work_dir))
        return CgroupsIsolator(config, holder, enforced, work_dir)
    except OSError as error:
        raise StartupError(f"cannot make a cgroup ({error}); add --launcher=posix") from None


def cgroup_for_runc(config: IsolationConfig) -> Cgroup | None:
    """Return the agent's own cgroup, for runc, if the agent makes none. None if it is systemd's."""
    if not is_delegated(config.cgroups_hierarchy, None):
        return None
    own = own_cgroups(config.cgroups_hierarchy)
    return root.cgroup_at(own if set(own) == {UNIFIED} else {})
