"""`runrig run`: submit a job, print its output, and exit as it does."""

import argparse
import contextlib
import signal
import time
from typing import Any, Self

from runrig._internal.cli import streams
from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.cli.connection import UNREACHABLE, add_master_option, master_of
from runrig._internal.cli.jobs.following import LogFollower
from runrig._internal.cli.jobs.phrases import killed_text, summary, title
from runrig._internal.cli.jobs.progress import ProgressBar, progress
from runrig._internal.cli.jobs.session import queue_at
from runrig._internal.cli.jobs.submit import (
    add_job_options,
    given_spec,
    parse_with_command,
    uploaded,
)
from runrig._internal.cli.output import note
from runrig._internal.jobs.client.queue import Document, QueueClient
from runrig._internal.jobs.client.specs import Spec
from runrig._internal.jobs.options.readers import STDIN
from runrig._internal.net.errors import ClientError, Unreachable

OUR_ERROR, SIGNALLED = 125, 128

_SECONDS_BEFORE_EXPLAINING = 5.0


def main(arguments: list[str]) -> int:
    options = parse_with_command(_parser(), arguments)
    streams.fill_closed()
    if options.stdin and STDIN in (options.each, getattr(options, "script", None)):
        raise CommandError("--stdin passes stdin on to the task, so - cannot read it too")
    spec = given_spec(options, has_input=bool(options.tty or options.stdin))
    if options.tty:
        from runrig._internal.cli.run.terminal import with_terminal

        spec = with_terminal(spec)
    try:
        with contextlib.ExitStack() as stack:
            master = master_of(options)
            if options.local:
                from runrig._internal.cli.run import throwaway

                if master is not None:
                    raise CommandError("give --local or --master, not both")
                spec = throwaway.with_whole_environment(spec)
                master = stack.enter_context(throwaway.cluster(spec))
            return _run(stack.enter_context(queue_at(master)), spec, options)
    except CommandError as error:
        if error.exit_code == UNREACHABLE:
            error.exit_code = OUR_ERROR
        raise


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="runrig run",
        usage="runrig run [--local] [--tty | --stdin] [OPTIONS] -- CMD [ARG]...\n"
        "       runrig run [--local] [--tty | --stdin] [OPTIONS] SCRIPT [ARG]...",
        description="Submit a job, print its output, and exit as it does. Ctrl-C cancels it.",
        examples=[
            "--local -- echo hello",
            "--cpus 4 --mem 8G --time 1h30m -- python train.py > train.log",
            "--gpus 1 --tty -- bash",
            "--stdin -- sort < names.txt",
            "--time 10m job.sh input.dat",
            "--array 1-8 -- sh -c 'echo I am $RUNRIG_INDEX'",
        ],
    )
    parser.add_argument("--local", action="store_true", help="on a throwaway cluster, here")
    add_master_option(parser)
    add_job_options(parser, "run")
    return parser


def _run(queue: QueueClient, spec: Spec, options: argparse.Namespace) -> int:
    """Submit the job and see it to its end. Return our exit code."""
    queue.takes_defaults = not (options.local or options.no_defaults)  # They are for a cluster.
    spec = uploaded(queue, spec)
    depends_on_us = bool(options.local or options.tty or options.stdin)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(CancelOnSignal(queue, on_hangup=depends_on_us))
        (job,) = queue.submit([spec])
        if options.local and "results" not in spec:
            from runrig._internal.cli.run.throwaway import rescue_results

            stack.callback(rescue_results, queue, job)
        try:
            signals.cancel_for(job["id"])
            show = _attach if options.tty else _feed_and_follow if options.stdin else _follow
            job, attempt = show(queue, job)
        except (SecondSignal, BrokenPipeError) as error:
            queue.cancel([job["id"]], 0 if isinstance(error, SecondSignal) else None)
            for _ in queue.wait(job["id"]):
                pass
            if isinstance(error, BrokenPipeError):
                raise
        except Unreachable as error:
            error.add_note(f"job {job['id']} may go on; see `runrig status {job['id']}`")
            raise
    if job["killed_processes"]:
        note(f"runrig run: {title(job)}: {killed_text(job['killed_processes'])}")
    if signals.first:
        return SIGNALLED + signals.first
    return _exit_code(job, attempt)


def _attach(queue: QueueClient, job: Document) -> tuple[Document, Document | None]:
    """Join this terminal to the task's. The result is as `_follow`'s."""
    from runrig._internal.cli.run.terminal import attach

    return attach(queue, job, _Explainer(queue, ProgressBar(None)))


def _feed_and_follow(queue: QueueClient, job: Document) -> tuple[Document, Document | None]:
    """Follow the job while a thread passes our stdin on to it."""
    from runrig._internal.cli.run.stdin import StdinForwarder

    forwarder = StdinForwarder(queue, job["id"])
    forwarder.start()
    job, attempt = _follow(queue, job)
    if forwarder.problem:
        raise CommandError(f"{title(job)} did not get all of its input: {forwarder.problem}")
    return job, attempt


def _follow(queue: QueueClient, job: Document) -> tuple[Document, Document | None]:
    """Print the job's output. Return the job as it ended, and the attempt that ended last."""
    with progress(title(job), job["tasks"], "task") as bar:
        follower = LogFollower(queue, job, bar=bar)
        follower.follow(_Explainer(queue, bar))
    if follower.missing.exit_code and follower.job["state"] == "succeeded":
        raise CommandError(f"{title(job)} succeeded, but some of its output could not be read")
    return follower.job, follower.last_attempt


class _Explainer:
    """A callback for each poll, which says once why a job is slow to start."""

    def __init__(self, queue: QueueClient, bar: ProgressBar) -> None:
        self._queue, self._bar = queue, bar
        self._due: float | None = time.monotonic() + _SECONDS_BEFORE_EXPLAINING

    def __call__(self, job: Document) -> None:
        if self._due is None or time.monotonic() < self._due or job["state"] != "waiting":
            return
        self._due = None
        with contextlib.suppress(ClientError):
            why = self._queue.read("/why", job=job["id"], timeout=0)["text"]
            self._bar.clear()
            note(f"runrig: {why}")


def _exit_code(job: Document, attempt: Document | None) -> int:
    """Return the job's exit code, and say why it failed unless its command has done so itself."""
    if job["state"] == "succeeded":
        return 0
    speaks_for_itself = attempt and attempt["outcome"] in ("exited", "signalled")
    if not (job["tasks"] == 1 and job["state"] == "failed" and speaks_for_itself):
        note(f"runrig run: {summary(job)}")
    return int(job["exit_code"] or OUR_ERROR)


class SecondSignal(BaseException):
    """Raised on a second signal. The job is to be killed at once, and its output left unread."""


class CancelOnSignal:
    """A context in which the first signal cancels the job, which is then followed to its end.

    SIGHUP is how a lost connection to this machine shows, so it cancels only with `on_hangup`.
    """

    def __init__(self, queue: QueueClient, *, on_hangup: bool) -> None:
        self.first: int | None = None
        self._queue = queue
        self._job: str | None = None
        self._count = 0
        self._numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
        if on_hangup and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # `nohup`
            self._numbers.append(signal.SIGHUP)
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._usual = {number: signal.signal(number, self._handle) for number in self._numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def cancel_for(self, job: str) -> None:
        """Set the job to cancel. A signal that came while it was being submitted counts now."""
        self._job = job
        if self.first:
            self._queue.cancel([job])

    def _handle(self, number: int, _: object) -> None:
        self.first = self.first or number
        self._count += 1
        if self._count > (2 if self._job else 1):
            raise KeyboardInterrupt
        if self._count == 2:
            raise SecondSignal
        if self._job:
            self._queue.cancel([self._job])
