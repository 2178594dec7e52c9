"""System calls that Python 3.11 or its portable builds, such as conda's, lack or make costly."""

import ctypes
import os
import resource

NEW_MOUNTS, NEW_IPC, NEW_USERS, NEW_PIDS, NEW_NETWORK = 1 << 17, 1 << 27, 1 << 28, 1 << 29, 1 << 30
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT = 1, 2, 4, 8, 32
RESTRICTIONS = NO_SUID | NO_DEVICES | NO_EXEC  # A mount keeps those of the one that it replaces.
BIND, RECURSIVE, PRIVATE, SLAVE = 1 << 12, 1 << 14, 1 << 18, 1 << 19
RLIMIT_NUMBERS = {name: getattr(resource, name) for name in dir(resource) if "RLIMIT_" in name}
RLIMIT_NUMBERS["RLIMIT_LOCKS"] = 10

_DETACH_WITHOUT_FOLLOWING = 2 | 8
_PR_SET_NAME, _PR_SET_NO_NEW_PRIVS = 15, 38
_SPLICE_F_NONBLOCK = 2
_SYS_PIDFD_OPEN, _SYS_MOUNT_SETATTR = 434, 442
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def fork() -> int:
    """Fork a process that has one thread, and so needs none of the repairs that `os.fork` makes."""
    return _check(_libc.fork())


def open_pidfd(pid: int) -> int:
    return _check(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def open_memory_file(name: bytes) -> int:
    return _check(_libc.memfd_create(name, _MFD_CLOEXEC))


def splice(pipe: int, file: int, most: int) -> int:
    """Move bytes from a pipe. Those that could not be written stay there."""
    return _check(_libc.splice(pipe, None, file, None, ctypes.c_size_t(most), _SPLICE_F_NONBLOCK))


def tee(pipe: int, other: int, most: int) -> int:
    """Copy bytes from a pipe to another, and leave them in the first."""
    return _check(_libc.tee(pipe, other, ctypes.c_size_t(most), _SPLICE_F_NONBLOCK))


def set_title(title: str) -> None:
    """Replace this process's name and its command line, which must be the longer."""
    _libc.prctl(_PR_SET_NAME, title.encode(), 0, 0, 0)
    with open("/proc/self/stat", "rb", 0) as file:
        start, end = map(int, file.readall().rpartition(b") ")[2].split()[45:47])
    if end - start > len(title):
        ctypes.memmove(start, title.encode().ljust(end - start, b"\0"), end - start)


def sync_file_system(descriptor: int) -> None:
    _check(_libc.syncfs(descriptor))


def unshare(namespaces: int) -> None:
    _check(_libc.unshare(namespaces))


def enter_namespace(path: str) -> None:
    with open(path, "rb", 0) as file:
        _check(_libc.setns(file.fileno(), 0))


def mount(source: str, target: str, flags: int, type: str = "", options: str = "") -> None:
    source_name, target_name, type_name, data = map(os.fsencode, (source, target, type, options))
    _check(_libc.mount(source_name, target_name, type_name, ctypes.c_ulong(flags), data or None))


def set_read_only_recursively(path: str) -> None:
    attributes = (ctypes.c_uint64 * 4)(READ_ONLY)  # To set, to clear, propagation, user namespace.
    number, here, flags = map(ctypes.c_long, (_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE))
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    _check(_libc.syscall(number, here, os.fsencode(path), flags, attributes, size))


def detach(path: str) -> None:
    """Unmount whatever is there."""
    while _libc.umount2(os.fsencode(path), _DETACH_WITHOUT_FOLLOWING) == 0:
        pass


def forgo_new_privileges() -> None:
    """Keep this process and its descendants from gaining rights through setuid programs."""
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
