"""`runrig exec`: running a command inside a job's task."""

import argparse
import contextlib
import errno
import os
import queue
import select
import signal
import threading
from collections.abc import Iterator

from runrig._internal.cli import streams
from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.cli.connection import master_of
from runrig._internal.cli.jobs.session import job_parser, queue_at
from runrig._internal.cli.output import add_json_option, note, print_json
from runrig._internal.jobs import exec_protocol
from runrig._internal.jobs.client import tunnel
from runrig._internal.jobs.client.exec_session import ExecSession, Exit, Sink

_SLICE_BYTES = 256 * 2**10
_SIGNALLED = 128
_NO_COMMAND = "give the command after --, as in `runrig exec JOB -- bash`"


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    command = arguments[split + 1 :]
    if not command and {"-h", "--help"}.isdisjoint(arguments):
        raise CommandError(_NO_COMMAND)  # At once, lest the command's options be taken for ours.
    options, stray = _parser().parse_known_args(arguments[:split])
    if stray:
        raise CommandError(_NO_COMMAND)
    options.command = command
    if options.tty and options.json:
        raise CommandError("give --tty or --json, not both")
    streams.fill_closed()
    try:
        return _run(options)
    except CommandError as error:
        error.exit_code = None  # The others might be the command's.
        raise


def _parser() -> ArgumentParser:
    parser = job_parser(
        "exec",
        "Run a command inside a running task, as its user and within its limits, and exit as the"
        " command does.",
        ["train -- nvidia-smi", "train -- bash", "sweep.7 -- tar c checkpoints > checkpoints.tar"],
    )
    parser.usage = "runrig exec [OPTIONS] JOB -- CMD [ARG]..."
    parser.add_argument(
        "--env",
        metavar="NAME[=VALUE]",
        action="append",
        default=[],
        help="set a variable beside the task's; NAME alone takes its value from here",
    )
    parser.add_argument(
        "--tty",
        action=argparse.BooleanOptionalAction,
        help="give the command a terminal; default: if stdin, stdout and stderr all are one",
    )
    add_json_option(parser)
    return parser


def _run(options: argparse.Namespace) -> int:
    has_terminal = options.tty
    if has_terminal is None:
        has_terminal = not options.json and all(map(os.isatty, (0, 1, 2))) and _may_read_stdin()
    window = (streams.window_size() or streams.USUAL_WINDOW) if has_terminal else None
    variables = _variables((["TERM"] if window and "TERM" in os.environ else []) + options.env)
    stdout, stderr = bytearray(), bytearray()
    with queue_at(master_of(options)) as client:
        task = tunnel.running_task(client, options.job)
        try:
            session = ExecSession(client.transport, task, options.command, variables, window)
        except ValueError as error:
            raise CommandError(str(error)) from None
        sinks = (stdout.extend, stderr.extend) if options.json else (_writer(1), _writer(2))
        with contextlib.closing(session):
            end = _attend(session, has_terminal, *sinks)
    if options.json:
        print_json(
            {
                "job": task.job["id"],
                "index": task.number,
                "host": task.attempt["host"],
                "exit_code": end.code,
                "cause": end.cause,
                "stdout": stdout.decode(errors="replace"),
                "stderr": stderr.decode(errors="replace"),
            }
        )
    elif end.cause:
        note(f"runrig exec: {end.cause}")
    return end.code


def _variables(given: list[str]) -> dict[str, str]:
    variables = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not (equals or name in os.environ):
            raise CommandError(f"--env: {name!r} is not set here; write NAME=VALUE")
        variables[name] = value if equals else os.environ[name]
    return variables


def _attend(session: ExecSession, has_terminal: bool, stdout: Sink, stderr: Sink) -> Exit:
    """Join the command to our streams and signals, until it has ended."""
    with contextlib.ExitStack() as stack:
        if has_terminal and _may_read_stdin():
            stack.enter_context(streams.raw_terminal())
        stack.enter_context(_passing_signals(session, has_terminal))
        try:
            return session.communicate(_stdin(), stdout, stderr)
        except _Abandoned as abandoned:
            return Exit(_SIGNALLED + abandoned.number, None)


class _Abandoned(BaseException):
    """Raised by a signal that ends the command without waiting for it."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def _passing_signals(session: ExecSession, has_terminal: bool) -> Iterator[None]:
    """Pass our signals on to the command, and our terminal's size.

    SIGHUP, and a second SIGINT or SIGTERM, kill it. So does a first SIGTERM with a terminal, since
    a shell there would ignore it.
    """
    caught: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # A handler may take no lock.
    fatal = {signal.SIGHUP, *([signal.SIGTERM] if has_terminal else [])}

    def on_signal(number: int, _: object) -> None:
        if number in fatal:
            raise _Abandoned(number)
        if number in (signal.SIGINT, signal.SIGTERM):
            fatal.add(signal.Signals(number))
        caught.put(number)

    def pass_on() -> None:
        while number := caught.get():
            if number != signal.SIGWINCH:
                session.send_signal(number)
            elif has_terminal and (window := streams.window_size()):
                session.resize(window)

    with contextlib.ExitStack() as stack:
        for number in {*exec_protocol.SIGNALS.values(), signal.SIGWINCH} - {signal.SIGKILL}:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, on_signal))
        caught.put(signal.SIGWINCH)  # It may have changed while we connected.
        threading.Thread(target=pass_on, daemon=True).start()
        stack.callback(caught.put, None)
        yield


def _may_read_stdin() -> bool:
    """Return whether reading stdin would not stop us, as it does in a terminal's background."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return True


def _stdin() -> Iterator[bytes]:
    """Yield our stdin. A failure is not its end, lest the command take a part for the whole."""
    is_terminal = os.isatty(0)
    while _may_read_stdin():
        select.select([0], [], [])
        try:
            data = os.read(0, _SLICE_BYTES) if _may_read_stdin() else b""
        except BlockingIOError:  # Another reader of the same pipe was quicker.
            continue
        except OSError as error:
            if error.errno == errno.EBADF:  # nohup leaves it open for writing only.
                return
            raise CommandError(f"cannot read stdin ({error.strerror})") from None
        if not data:
            if is_terminal and not os.isatty(0):
                raise CommandError("the terminal has been closed")
            return
        yield data


def _writer(descriptor: int) -> Sink:
    """Return a function that writes all of its data to our stdout or stderr, unbuffered."""

    def write(data: bytes) -> None:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except BrokenPipeError:
                raise
            except OSError as error:
                raise CommandError(f"cannot write ({error.strerror})") from None

    return write
