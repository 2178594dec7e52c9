"""The table of subcommands, each of which is imported only when it is chosen."""

import contextlib
import gc
import importlib
import os
import signal
from collections.abc import Callable, Iterator


class Command:
    """A subcommand. `entry` is MODULE:FUNCTION within `cli`, or MODULE for its `main`."""

    def __init__(self, entry: str, summary: str, *, error_exit_code: int = 2) -> None:
        self._entry = entry
        self.summary = summary
        self.error_exit_code = error_exit_code

    def load(self) -> Callable[[list[str]], int]:
        """Import the function that takes the command's arguments and returns its exit code."""
        module, _, function = self._entry.partition(":")
        imported = importlib.import_module(f"runrig._internal.cli.{module}")
        main: Callable[[list[str]], int] = getattr(imported, function or "main")
        return main


COMMANDS = {
    "local": Command("servers.local", "Run a master, an agent and the job queue on this machine"),
    "login": Command("login", "Save your master and credential, for every shell and crontab"),
    "submit": Command("jobs.submit", "Queue a command, a script, or a file of jobs"),
    "run": Command("run.command", "Submit a job and follow it", error_exit_code=125),
    "status": Command("status:status", "Show agents and jobs, or one job's tasks"),
    "why": Command("status:why", "Say what a job waits for"),
    "logs": Command("jobs.output:logs", "Print a job's output"),
    "exec": Command("jobs.exec", "Run a command inside a running task", error_exit_code=125),
    "forward": Command("jobs.forward", "Join a local port to a running task's"),
    "wait": Command("jobs.control:wait", "Wait until jobs have ended"),
    "update": Command("jobs.changes:update", "Change a job's options, or extend its time"),
    "hold": Command("jobs.changes:hold", "Keep jobs from starting tasks"),
    "release": Command("jobs.changes:release", "Let held jobs start"),
    "requeue": Command("jobs.changes:requeue", "Restart running tasks, at no cost in retries"),
    "cancel": Command("jobs.control:cancel", "End jobs"),
    "retry": Command("jobs.control:retry", "Run again what did not succeed"),
    "get": Command("jobs.output:get", "Copy a job's results here"),
    "rm": Command("jobs.control:rm", "Remove ended jobs, with their logs and results"),
    "usage": Command("usage:usage", "Show CPU, memory and GPU hours, and what is left of budgets"),
    "top": Command("cluster.top", "Watch what each role holds"),
    "share": Command("cluster.share", "Show each role's and user's usage, share and rank"),
    "role": Command("cluster.role", "List and set roles' weights, guarantees and limits"),
    "volume": Command("cluster.volume", "List, create, resize and destroy persistent volumes"),
    "drain": Command("cluster.agents:drain", "Take agents out of service"),
    "undrain": Command("cluster.agents:undrain", "Put agents back into service"),
    "forget": Command("cluster.agents:forget", "Mark agents gone that are down for good"),
    "init": Command("cluster.init", "Make a new cluster's credentials and certificates"),
    "master": Command("servers.master", "Run a master"),
    "agent": Command("servers.agent", "Run an agent"),
    "backup": Command(
        "cluster.backups:backup", "Copy a cluster's registry and job queue to a file"
    ),
    "restore": Command(
        "cluster.backups:restore", "Put a backup into a work directory or ZooKeeper"
    ),
    "simulate": Command("simulate", "Try a policy on a trace of past jobs"),
    "emulate": Command("servers.emulate", "Pose as many agents, to test a master"),
    "completion": Command("completion", "Print the script for a shell's Tab key"),
}


@contextlib.contextmanager
def bulk_import() -> Iterator[None]:
    """Guard a large import, during which Ctrl-C exits at once and the collector is off.

    An extension module may lose a KeyboardInterrupt, or crash on it. What is imported lives for
    ever, so it is frozen, and the collector skips it from now on and at exit.
    """
    gc.disable()
    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, usual)
