"""Volumes that have a file system of their own."""

import contextlib
import errno
import itertools
import os
import subprocess
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from runrig._internal.agent.storage import loop_image
from runrig._internal.agent.storage.volumes import PersistentVolumes, VolumeError
from runrig._internal.base import syncing
from runrig._internal.resources import from_wire
from runrig.wire import mesos
from tests.agent.test_volumes import disk, offer_with, restart, sized
from tests.support.builders import tagged, with_id
from tests.support.waiting import DEADLINE, FOREVER, eventually

pytestmark = pytest.mark.kernel
MB = 2**20
BLOB = os.urandom(3 * MB)


def mounts_in(root):
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
    return [point for point in points if point.startswith(f"{root}/")]


def loops_of(root):
    found = []
    for file in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            found += [file] if file.read_text().startswith(f"{root}/") else []
    return found


def unmount_all(root):
    for point in mounts_in(root):
        subprocess.run(["umount", "--lazy", point], check=True)


@pytest.fixture(autouse=True)
def _with_loop_devices(as_root, tmp_path, cluster):
    if not os.path.exists("/dev/loop-control"):
        pytest.skip("needs loop devices")
    yield
    for server in cluster.servers:
        server.kill()
    unmount_all(tmp_path)
    unmount_all(cluster.root)


def total(megabytes):
    return from_wire((msgspec.convert(sized(megabytes), mesos.Resource),))


def kind(megabytes):
    return next(iter(total(megabytes)))


def capacity(directory):
    status = os.statvfs(directory)
    return status.f_blocks * status.f_frsize / MB


@pytest.fixture
def storage(tmp_path):
    """It has a volume of 32 MB, with 3 MB in it."""
    storage = PersistentVolumes(tmp_path, enforce=True)
    storage.create(kind(32))
    (storage.directory(kind(32)) / "blob").write_bytes(BLOB)
    return storage


def test_a_volume_fills_up_is_grown_takes_more_and_is_back_after_a_reboot(cluster):
    cluster.start_master()
    agent = cluster.start_agent(enforce_volume_size=True)
    owner = cluster.framework(checkpoint=True, failover_timeout=FOREVER)
    reserve, create = (
        tagged("RESERVE", resources=[disk(256)]),
        tagged("CREATE", volumes=[sized(16)]),
    )
    owner.accept(owner.offer(disk=1024), reserve, create)

    def run(command, size):
        owner.run(command, offer=offer_with(owner, size), extra=[sized(size)])

    write = f"head -c {20 * MB} /dev/zero > data/big"
    run(f'test -z "$(ls -A data)" && echo kept > data/note && ! {write} && grep space stderr', 16)
    grow = tagged("GROW_VOLUME", volume=sized(16), addition=disk(48))
    owner.accept(offer_with(owner, 16), with_id(grow, "grow"))
    assert owner.operation_status("grow")["state"] == "OPERATION_FINISHED"
    run(write, 64)

    agent.process.terminate()
    agent.process.wait(DEADLINE)
    assert mounts_in(cluster.root) == []
    restart(cluster, enforce_volume_size=False)
    run("grep kept data/note", 64)
    owner.accept(offer_with(owner, 64), tagged("DESTROY", volumes=[sized(64)]))
    eventually(lambda: not list(agent.work_dir.glob("volumes/*/dev/*")))
    eventually(lambda: not mounts_in(cluster.root) and not loops_of(cluster.root))


def test_a_resize_keeps_owners_modes_and_links(storage):
    data = storage.directory(kind(32))
    os.chown(data, 1234, 99)
    (data / "hard").hardlink_to(data / "blob")
    (data / "soft").symlink_to("/nowhere")
    os.chmod(data / "blob", 0o604)

    def facts():
        found = {path: path.lstat() for path in (data, *data.iterdir())}
        return {p: (s.st_uid, s.st_mode, s.st_nlink, s.st_mtime_ns) for p, s in found.items()}

    before = facts()
    storage.resize(kind(32), 12_000)
    assert facts() == before
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (data / "more").write_bytes(bytes(12 * MB))


@pytest.mark.parametrize(
    ("size", "cause"),
    [(2, "holds 3"), (7, "needs at least 8 MB"), (8, "No space left"), (2**33, "MB free")],
)
def test_a_resize_that_cannot_be_done_changes_nothing(storage, tmp_path, size, cause):
    data = storage.directory(kind(32))
    if size == 8:  # It would fit, but for the file system's own needs.
        (data / "more").write_bytes(BLOB)
    before = capacity(data)
    with pytest.raises(VolumeError, match=cause):
        storage.resize(kind(32), size * 1000)
    assert (capacity(data), (data / "blob").read_bytes()) == (before, BLOB)
    assert sorted(path.name for path in tmp_path.glob("volumes/images/dev/vol/*")) == [
        "image",
        "mount",
    ]


def crashed_at(step, work):
    """Run `work` in a process that dies after so many commands and syncs. Say whether it did."""
    if not (pid := os.fork()):
        steps = itertools.count(1)

        def fatal(original):
            return lambda *given: (original(*given), next(steps) == step and os._exit(9))[0]

        try:
            with (
                mock.patch.object(loop_image, "_run", fatal(loop_image._run)),
                mock.patch.object(syncing, "sync", fatal(syncing.sync)),
            ):
                work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, 9)
    return code == 9


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("target", [16, 64])
def test_a_crash_at_any_step_of_a_resize_leaves_the_recorded_size(storage, tmp_path, target):
    data = storage.directory(kind(32))
    before = capacity(data)
    for step in itertools.count(1):
        crashed = crashed_at(step, lambda: storage.resize(kind(32), target * 1000))
        assert crashed or 0.6 * target < capacity(data) < target
        if target == 64:  # A reboot.
            unmount_all(tmp_path)
        PersistentVolumes(tmp_path, enforce=True).mount_all(total(32), ())
        assert (capacity(data), (data / "blob").read_bytes()) == (before, BLOB)
        assert len(mounts_in(tmp_path)) == 1
        if not crashed:
            break
    assert step > 3
    storage.erase(kind(32))
    eventually(lambda: not loops_of(tmp_path))


def test_a_volume_that_the_store_has_lost_is_unmounted_and_comes_back_when_created(storage):
    storage.mount_all(from_wire((msgspec.convert(disk(64), mesos.Resource),)), ())
    assert not storage.directory(kind(32)).exists()
    storage.create(kind(48))
    assert (storage.directory(kind(48)) / "blob").read_bytes() == BLOB


def test_a_damaged_image_is_left_untouched_and_gives_no_directory(storage, tmp_path, caplog):
    storage.unmount_all(total(32), ())
    (image,) = tmp_path.glob("volumes/images/dev/vol/image")
    image.write_bytes(BLOB)
    storage.mount_all(total(32), ())
    assert "Cannot restore volume 'vol'" in caplog.text
    assert image.read_bytes() == BLOB
    assert not storage.directory(kind(32)).exists()
