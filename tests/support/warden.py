"""Ends all that a pytest process has started, however that process ends.

Each process that runs tests, be it pytest or an xdist worker, has a warden in another session.

- Processes are known by their RLIMIT_LOCKS, which Linux ignores. It is set to a random number,
  which outlasts setsid, an emptied environment, a change of user and runc. That needs no root.
- Cgroups are made beneath one that pytest has moved into, which the warden removes.
- Mounts, and the network namespaces that they pin, are in a mount namespace that ends with its last
  process.
"""

import contextlib
import os
import resource
import secrets
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from runrig._internal.agent.host.cgroup_membership import UNIFIED
from runrig._internal.agent.isolators.cgroups.hierarchies import own_cgroups
from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.linux.processes import is_alive, process_tree, read_proc

HIERARCHY = Path("/sys/fs/cgroup")
MOST_THREADS = 4096
_LOCKS = kernel.RLIMIT_NUMBERS["RLIMIT_LOCKS"]
_LEAF = "runrig-agents"  # Under v2, an agent that is in it uses the cgroup above.
_TIMEOUT_SECONDS = 30


def free_controllers():
    """Under v2, a cgroup that pytest shares with its shell can hand no controller down to agents.

    So pytest gets one as `runrig local` does. Call it before any worker starts.
    """
    if set(own_cgroups(HIERARCHY)) == {UNIFIED}:
        # A warden starts sooner without these.
        from runrig._internal.agent.isolators.cgroups import root, scope, v2
        from runrig._internal.agent.isolators.config import IsolationConfig

        scope.move_to_delegated_cgroup(IsolationConfig(), keep_session=False)
        root.own_cgroup(HIERARCHY, None, v2.CONTROLLERS)


@contextlib.contextmanager
def watched(*others):
    """The end of any of the processes `others` counts as the end of this one."""
    mark = _take_mark()
    homes = _writable_cgroups()
    places = {
        home: (home.parent if home.name == _LEAF else home) / f"runrig-tests-{mark:x}"
        for home in homes.values()
    }
    pidfds = [kernel.open_pidfd(pid) for pid in (os.getpid(), *others)]
    command = [sys.executable, "-P", __file__, ",".join(map(str, pidfds)), *places.values()]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        pass_fds=pidfds,
        start_new_session=True,
    ) as warden:
        for pidfd in pidfds:
            os.close(pidfd)
        for home, place in places.items():
            with contextlib.suppress(OSError):  # Then an agent can make no cgroup there either.
                _enter(place, home == homes.get(UNIFIED))
        _unshare_mounts()
        try:
            yield
        finally:
            for home in places:
                with contextlib.suppress(OSError):
                    (home / "cgroup.procs").write_text("0")
            complaint = warden.communicate(str(os.getpid()).encode())[1]
    assert warden.returncode == 0, complaint.decode()


def _take_mark():
    """Below the limit so far, since only root may raise one."""
    ceiling = resource.getrlimit(_LOCKS)[1]
    ceiling = 2**62 if ceiling == resource.RLIM_INFINITY else ceiling
    if ceiling < 2**40:
        raise RuntimeError("The tests need `ulimit -H -x` to be unlimited, to mark their processes")
    mark = ceiling - 1 - secrets.randbelow(ceiling // 2)
    resource.setrlimit(_LOCKS, (mark, mark))
    return mark


def _writable_cgroups():
    found = own_cgroups(HIERARCHY).items()
    return {name: Path(path) for name, path in found if os.access(f"{path}/cgroup.procs", os.W_OK)}


def _enter(place, is_unified):
    place.mkdir()
    if (place / "pids.max").exists():
        (place / "pids.max").write_text(str(MOST_THREADS))
    with contextlib.suppress(OSError):  # An agent uses only a cgroup that is delegated.
        os.setxattr(place, "user.delegate", b"1")
    if is_unified:
        (place := place / _LEAF).mkdir()
    elif (place / "cpuset.cpus").exists():  # It takes no process while these are empty.
        for name in ("cpuset.cpus", "cpuset.mems"):
            (place / name).write_text((place.parent / name).read_text())
    (place / "cgroup.procs").write_text("0")


def _unshare_mounts():
    with contextlib.suppress(OSError):  # Without the right to, no test can mount anything.
        kernel.unshare(kernel.NEW_MOUNTS)
        kernel.mount("", "/", kernel.SLAVE | kernel.RECURSIVE)


def mark_of(pid):
    """From /proc, which shows it for other users' processes too."""
    return read_proc(pid, "limits").partition(b"Max file locks")[2].split()[1:2]


def _kill_marked(spared):
    """With their descendants, which may have been given other limits. Return who was alive.

    Wardens are left to finish, since a test may run pytest.
    """
    mark, everyone = mark_of(os.getpid()), map(int, filter(str.isdecimal, os.listdir("/proc")))
    bearers = [pid for pid in everyone if pid not in spared and mark_of(pid) == mark]
    found = {pid for bearer in bearers for pid in process_tree(bearer) if is_alive(pid)}
    found = {pid for pid in found if not _is_warden(pid)}
    for pid in found:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    return found


def _is_warden(pid):
    return read_proc(pid, "cmdline").split(b"\0")[1:3] == [b"-P", os.fsencode(__file__)]


def _thaw(places):
    """Under v1, a frozen process does not die, and runc freezes a cgroup while it changes it."""
    for place in places:
        for directory, _, files in os.walk(place):
            if "freezer.state" in files:
                with contextlib.suppress(OSError):
                    Path(directory, "freezer.state").write_text("THAWED")


def _strayed_cgroups(places):
    """Where both versions are mounted, runc repeats each of its v1 cgroups at the top of v2."""
    top = own_cgroups(HIERARCHY, "/").get(UNIFIED)
    names = {name for place in places for _, names, _ in os.walk(place) for name in names}
    return {f"{top}/{name}" for name in names if top and name.startswith("runc-")}


def _remove_cgroups(places):
    """Return those that are left."""
    for place in places:
        for directory, _, _ in os.walk(place, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(directory)
    return list(filter(os.path.exists, places))


def _keep_watch(pidfds, places):
    """A pytest that ends in good order sends its pid, and is spared."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    assert mark_of(os.getpid()) not in ([], [b"unlimited"])
    ready = select.select([0, *pidfds], [], [])[0]
    spared = set(map(int, os.read(0, 32).split() if 0 in ready else ()))
    deadline, clean_looks = time.monotonic() + _TIMEOUT_SECONDS, 0
    while clean_looks < 2:  # A look misses the child of a process that forks and exits meanwhile.
        if not (left := _kill_marked(spared)):
            places |= _strayed_cgroups(places)
            left = _remove_cgroups(places)
        _thaw(places)
        if left and time.monotonic() > deadline:
            sys.exit(f"The tests have left these processes and cgroups behind: {left}")
        clean_looks = 0 if left else clean_looks + 1
        time.sleep(0.02)


if __name__ == "__main__":
    _keep_watch(list(map(int, sys.argv[1].split(","))), set(sys.argv[2:]))
