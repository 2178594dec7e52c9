"""The task's side of `handover.py`: a script that needs only the standard library."""

import marshal
import os
import signal
import socket
import sys

SOCKET_NAME = "handover"
OUR_ERROR, NOT_EXECUTABLE, NOT_FOUND = 125, 126, 127
_SHELL_HINT = "; no shell reads the command, so write its words apart, or use sh -c"


def _become(private: str) -> int:
    """Returns only if the command cannot be started."""
    os.chdir(private)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(SOCKET_NAME)
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 2)
        with connection.makefile("rb") as order:
            command, directory, environment = marshal.load(order)
    for standard, descriptor in enumerate(descriptors, 1):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    environment |= {
        name: value for name, value in os.environb.items() if name.startswith(b"MESOS_")
    }
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.chdir(directory)
    except OSError as error:
        _complain("cannot run in", directory, error)
        return OUR_ERROR
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        _complain("cannot run", command[0], error, _SHELL_HINT if b" " in command[0] else "")
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE


def _complain(problem: str, subject: bytes, error: OSError, hint: str = "") -> None:
    line = f"runrig run: {problem} {os.fsdecode(subject)!r} ({error.strerror}){hint}"
    print(line, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(_become(sys.argv[1]))
