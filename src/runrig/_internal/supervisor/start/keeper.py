"""The process that stands for a runc container, so that the supervisor sees a plain task.

It has runc start the container, takes over as the parent of its command, passes signals on, and
ends as that command did.
"""

from __future__ import annotations

import os
import resource
import signal
import time
from contextlib import suppress

from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.linux.privileges import StartFailure, acting_as, doing
from runrig._internal.supervisor.linux.processes import send_signal
from runrig._internal.supervisor.start import job_setup
from runrig._internal.supervisor.start.mounts import arrange

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from runrig._internal.supervisor.messages import RuncCommand, StartContainer

_SIGNALS = signal.valid_signals()


def keep(order: StartContainer, runc_command: RuncCommand, connection: int) -> NoReturn:
    """Run a container under runc, and close `connection` once its command has started."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    workspace, arguments, is_job = runc_command.workspace, runc_command.arguments, bool(order.job)
    if is_job:
        os.umask(0o022)  # For runc's own files. It gives the command the job's.
    if os.geteuid() != 0:
        with doing("have a user namespace, which containers need unless the agent is root"):
            _become_root_of_a_namespace(runc_command.user_namespace)
    if runc_command.file_system:
        check = (lambda: job_setup.check_program(order)) if is_job else (lambda: None)
        arrange(workspace, runc_command.file_system, order.account, check)
    if runc_command.checked_in:
        _check_program_within(order, *runc_command.checked_in)
    init = _start_init(f"{workspace}/pins/pid", runc_command.init) if runc_command.init else None
    with doing("run runc"):
        runc = os.posix_spawn(arguments[0], arguments, {}, setsigmask=())
    if order.terminal:  # Then runc stays, to carry input and output, and it passes signals on.
        _await_pid_file(runc, workspace)
        os.close(connection)
        wait_status = os.waitpid(runc, 0)[1]
    else:
        os.waitpid(runc, 0)
        command = _read_command_pid(workspace)
        os.close(connection)
        wait_status = _forward_signals(command, passes_sigterm=bool(order.exec))
    if init and not is_job:  # The supervisor first lets what a job has left there finish.
        send_signal(init, signal.SIGKILL)
    end_with(wait_status)


def _become_root_of_a_namespace(existing: str | None) -> None:
    if existing:
        kernel.enter_namespace(existing)
        return
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    kernel.unshare(kernel.NEW_USERS)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "wb", 0) as file:
            file.write(text.encode())


def _check_program_within(order: StartContainer, root: str, directory: str) -> None:
    """Raise `StartFailure` if the program cannot run in a container. runc gives no exit code."""
    outside, here = os.open("/", os.O_PATH), os.open(".", os.O_PATH)
    with doing("enter the task's container"):
        os.chroot(root)
    with doing(f"enter the working directory {directory[:200]!r}"), acting_as(order.account):
        os.chdir(directory)
        job_setup.check_program(order)
    os.chdir(outside)
    os.chroot(".")
    os.chdir(here)


def _start_init(pin: str, sleep: str) -> int:
    """Make a pid namespace at `pin`, with `sleep` as its process 1. Return that one's pid.

    Process 1 ignores SIGTERM and must reap orphans, so the command had better be another.
    """
    answer, write_end = os.pipe()
    if not (helper := os.fork()):  # After unshare, all its children are in the new namespace.
        try:
            kernel.unshare(kernel.NEW_PIDS)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So the kernel reaps for it.
            os.closerange(0, 3)
            init = os.posix_spawn(sleep, ["sleep", str(2**31 - 1)], {}, setsigmask=())
            os.close(os.open(pin, os.O_CREAT))
            kernel.mount("/proc/self/ns/pid_for_children", pin, kernel.BIND)
            os.write(write_end, b"%d" % init)
        finally:
            os._exit(0)
    os.close(write_end)
    os.waitpid(helper, 0)
    with open(answer, "rb", 0) as file:
        if not (pid := file.read(32)):
            raise StartFailure("Cannot make a pid namespace")
    return int(pid)


def _await_pid_file(runc: int, workspace: str) -> None:
    peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while not (os.path.exists(f"{workspace}/pid") or os.waitid(os.P_PID, runc, peek)):
        time.sleep(0.005)
    _read_command_pid(workspace)


def _read_command_pid(workspace: str) -> int:
    """Return the pid of the container's command, or raise `StartFailure` with runc's last error."""
    with suppress(FileNotFoundError), open(f"{workspace}/pid", "rb") as file:
        return int(file.read())
    cause = "runc was killed"
    with suppress(OSError, IndexError), open(f"{workspace}/log", errors="replace") as log:
        message = [line for line in log if "level=error" in line][-1].partition("msg=")[2]
        cause = message.strip().removeprefix('"').removesuffix('"').replace('\\"', '"')
    raise StartFailure(f"Cannot start the container: {cause}")


def _forward_signals(command: int, passes_sigterm: bool) -> int:
    """Pass signals on to the command's group until the command ends. Return its wait status.

    Unless it `passes_sigterm`, that is left out, since each process gets its own.
    """
    kept = {signal.SIGCHLD} if passes_sigterm else {signal.SIGCHLD, signal.SIGTERM}
    if signal.SIGTERM in kept & signal.sigpending():  # It came too early for the command to get it.
        send_signal(command, signal.SIGTERM)
    while True:
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            if reaped[0] == command:
                return reaped[1]
        number = signal.sigwait(_SIGNALS)
        if number not in kept:
            send_signal(-command, number)


def end_with(wait_status: int) -> NoReturn:
    """Exit with the same code, or die of the same signal."""
    if os.WIFSIGNALED(wait_status):
        number = os.WTERMSIG(wait_status)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os._exit(os.WEXITSTATUS(wait_status))
