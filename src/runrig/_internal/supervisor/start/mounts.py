"""Putting a container's root and volumes together for runc, in a mount namespace of its own.

So the machine's mounts never change, and nothing is left to unmount. runc could mount the volumes,
but it would open and create, as root, paths that a task's owner chose.
"""

from __future__ import annotations

import errno
import os
import stat

from runrig._internal.base.mounts import read_mounts
from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.linux.kernel import BIND, RECURSIVE, SLAVE, mount
from runrig._internal.supervisor.linux.privileges import acting_as, doing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from runrig._internal.supervisor.messages import Account, Bind, RootFileSystem


def arrange(
    workspace: str, root: RootFileSystem, account: Account | None, check: Callable[[], None]
) -> None:
    """Mount the root at `rootfs` in the workspace, and the source of the Nth bind at `pins/N`.

    It is called in the sandbox, which is what the source "." stands for. `check` is called as the
    task's user, under its root and in its working directory.
    """
    with doing("make a mount namespace"):
        kernel.unshare(kernel.NEW_MOUNTS)
        sandbox = f"/proc/self/fd/{os.open('.', os.O_PATH)}"
        binds = [
            bind.replace(source=sandbox) if bind.source == "." else bind for bind in root.binds
        ]
        _stop_propagation(workspace, only_there=any(bind.bidirectional for bind in binds))
        os.chdir(workspace)
        os.mkdir("rootfs")
        os.mkdir("pins")
    umask = os.umask(0o022)
    if root.layers:
        with doing("mount the image, which needs overlayfs to work on the work directory"):
            _mount_image(root.layers, "rootfs", root.rootless)
            _make_way_for_runc()
    else:
        with doing("mount the root"):
            mount("/", "rootfs", BIND | RECURSIVE)
            mount("", "rootfs", SLAVE | RECURSIVE)
    with doing("mount a tmpfs"):
        mount("tmpfs", "pins", 0, "tmpfs", "mode=700")
    pins = []
    for index, bind in enumerate(binds):
        with doing(f"open the source of the volume at {bind.target[:200]!r}"):
            _pin(f"pins/{index}", bind, account, root)
            pins.append(os.open(f"pins/{index}", os.O_PATH))
    _attach_within_root(pins, root, account, check)
    os.umask(umask)


def _stop_propagation(workspace: str, only_there: bool) -> None:
    """Keep our mounts from reaching the machine: everywhere, or only on the workspace's mount."""
    if not only_there:
        mount("", "/", SLAVE | RECURSIVE)
        return
    while True:
        try:
            mount("", workspace, SLAVE)
            return
        except OSError as error:
            if error.errno != errno.EINVAL or workspace == "/":  # Or else it is no mount point.
                raise
        workspace = os.path.dirname(workspace)


def _mount_image(layers: tuple[str, ...], target: str, rootless: bool) -> None:
    """Mount an image's layers as an overlay.

    All options must fit in a page, and their paths may have no comma or colon.
    """
    changes = f"changes/{os.path.basename(target)}"
    os.makedirs(f"{changes}/work")
    os.mkdir(f"{changes}/upper")
    here, workspace = f"/proc/self/fd/{os.open(changes, os.O_PATH)}", os.getcwd()
    store = os.path.dirname(os.path.dirname(layers[0]))
    lower = ":".join(os.path.relpath(layer, store) for layer in layers)
    options = f"lowerdir={lower},upperdir={here}/upper,workdir={here}/work"
    os.chdir(store)
    mount("overlay", f"{workspace}/{target}", 0, "overlay", options + ",userxattr" * rootless)
    os.chdir(workspace)


def _make_way_for_runc() -> None:
    """Remove links where runc mounts as root, since it would follow one into a volume."""
    for path in ("rootfs/dev", "rootfs/proc", "rootfs/sys"):
        if os.path.islink(path):
            os.unlink(path)


def _pin(pin: str, bind: Bind, account: Account | None, root: RootFileSystem) -> None:
    """Mount a bind's source at `pin`, where no task can swap it for another."""
    source = bind.source
    if isinstance(source, bytes):
        with open(os.open(pin, os.O_WRONLY | os.O_CREAT, 0o400), "wb") as file:
            file.write(source)
        os.chown(pin, *root.owner)
        mount(pin, pin, BIND)
    elif source is None:
        os.mkdir(pin)
        flags = kernel.NO_SUID | kernel.NO_DEVICES | kernel.NO_EXEC * bind.no_exec
        mount("tmpfs", pin, flags, "tmpfs", bind.options)
    elif isinstance(source, tuple):
        os.mkdir(pin)
        _mount_image(source, pin, root.rootless)
    else:
        with acting_as(account if bind.chosen_by_task else None):
            if bind.create and not os.path.exists(source):
                os.makedirs(source, exist_ok=True)
            opened = os.open(source, os.O_PATH)
        _make(pin, _is_directory(opened), None)
        mount(f"/proc/self/fd/{opened}", pin, BIND | RECURSIVE)
        if not bind.bidirectional:
            mount("", pin, SLAVE | RECURSIVE)
    if bind.read_only:
        if not bind.bidirectional:  # What the machine mounts there later would be writable.
            mount("", pin, kernel.PRIVATE | RECURSIVE)
        make_read_only(pin)


def _attach_within_root(
    pins: list[int], root: RootFileSystem, account: Account | None, check: Callable[[], None]
) -> None:
    """Mount each pin at its target, and enter the working directory to run `check`.

    This is done under chroot, where no link leads out. From /proc a descriptor still has a name.
    """
    outside, proc = os.open("/", os.O_PATH), os.open("/proc", os.O_PATH)
    os.chroot("rootfs")
    os.chdir(proc)
    own_device = os.stat("/").st_dev if root.layers else None
    for name, content in root.user_tables.items():  # While only the image is there.
        with doing(f"write the image's /etc/{name}"):
            _replace(_reach("/etc", True, own_device, account), name, content)
    for pin, bind in zip(pins, root.binds, strict=True):
        if not bind.is_left_to_runc:
            with doing(f"mount the volume at {bind.target[:200]!r}"):
                if os.path.realpath(bind.target) == "/":
                    raise OSError(errno.EINVAL, "It leads to the root")
                target = _reach(bind.target, _is_directory(pin), own_device, account)
                mount(f"self/fd/{pin}", f"self/fd/{target}", BIND | RECURSIVE)
    directory = root.working_directory
    with doing(f"enter the working directory {directory[:200]!r}"):
        if root.layers:
            reached = _reach(directory, True, own_device, account)
            if account and root.owns_directory and os.fstat(reached).st_dev == own_device:
                _hand_over(os.path.realpath(directory), account)
        with acting_as(account):
            os.chdir(directory)
            check()
    os.chdir(outside)
    os.chroot(".")


def _replace(directory: int, name: str, content: bytes) -> None:
    if os.access(name, os.F_OK, dir_fd=directory, follow_symlinks=False):
        os.unlink(name, dir_fd=directory)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(name, flags, 0o644, dir_fd=directory), "wb") as file:
        file.write(content)


def _hand_over(directory: str, account: Account) -> None:
    """Give a directory of the image to the user, if they can read it but not write to it.

    Only this container sees the change, and its user learns nothing that it could not read.
    """
    with acting_as(account):
        may_read = os.access(directory, os.R_OK | os.X_OK, effective_ids=True)
        may_write = os.access(directory, os.W_OK, effective_ids=True)
    if may_read and not may_write:
        os.chown(directory, *account[:2])
        os.chmod(directory, stat.S_IMODE(os.stat(directory).st_mode) | 0o700)


def _reach(path: str, is_directory: bool, own_device: int | None, account: Account | None) -> int:
    """Open a path, creating what is missing: as root in the image, and elsewhere as the user."""
    names = [name for name in os.path.realpath(path).split("/") if name]
    if names[:1] == ["proc"]:
        raise OSError(errno.EINVAL, "It leads into /proc")
    descriptor = os.open("/", os.O_PATH)
    for depth, name in enumerate(names, 1):
        if not os.access(name, os.F_OK, dir_fd=descriptor, follow_symlinks=False):
            with acting_as(None if os.fstat(descriptor).st_dev == own_device else account):
                _make(name, is_directory or depth < len(names), descriptor)
        descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
    return descriptor


def _make(name: str, is_directory: bool, parent: int | None) -> None:
    if is_directory:
        os.mkdir(name, dir_fd=parent)
    else:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent))


def _is_directory(descriptor: int) -> bool:
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def make_read_only(path: str) -> None:
    """Make a mount read-only, with all the mounts beneath it."""
    try:
        kernel.set_read_only_recursively(path)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # Before Linux 5.12, or under seccomp.
            raise
        _remount_each(os.path.realpath(path))


def _remount_each(top: str) -> None:
    """Remount each one by its path. A mount that another covers is out of the task's reach too."""
    points = {mount.point for mount in read_mounts()}
    for point in sorted(each for each in points if f"{each}/".startswith(f"{top}/")):
        try:
            kept = os.statvfs(point).f_flag & kernel.RESTRICTIONS
            kernel.mount("", point, kernel.BIND | kernel.REMOUNT | kernel.READ_ONLY | kept)
        except OSError as error:
            if point == top or error.errno not in (errno.ENOENT, errno.EINVAL):
                raise
