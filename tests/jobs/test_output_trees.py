"""Results, from a sandbox on this disk through their frames to a DIR/INDEX."""

import contextlib
import os
import resource
import socket
import stat
from pathlib import Path

import pytest

from runrig._internal.jobs.client.results.copies import ResultsCopy
from runrig._internal.jobs.client.results.manifests import ManifestDirectory
from runrig._internal.jobs.output import frames, trees
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.jobs.output.links import LinkResolver
from runrig._internal.jobs.output.sources import ExternalOutput, SandboxReader, read_external


class Scene:
    def __init__(self, root, cleanup):
        self.sandbox, self.got, self.secret = root / "sandbox", root / "got", root / "secret"
        self.out, self.copy = self.sandbox / "out", self.got / "7"
        for directory in (self.out, self.got, self.secret):
            directory.mkdir(parents=True)
        (self.secret / "file").write_text("secret")
        bounds = LinkResolver([str(self.sandbox)], {"/mnt/inner": str(self.sandbox)})
        self.source = SandboxReader(str(self.sandbox), bounds, None)
        self._top = os.open(self.got, os.O_RDONLY)
        self._records = cleanup.enter_context(contextlib.closing(ManifestDirectory(self._top)))
        cleanup.callback(os.close, self._top)

    def destination(self, key="1-a", overwrite=False):
        return ResultsCopy(self._top, str(self.got), self._records, key, 7, overwrite=overwrite)

    def frames(self):
        return frames.unpacked(map(frames.packed, self.source.results("out")))

    def get(self, source=None, *, key="1-a", overwrite=False, **fields):
        """The causes for which the copy is not whole."""
        attempt = {"number": 1, "started_at": 1, "ended_at": 2, "results_path": None}
        attempt |= {"log_bytes": None, "result_files": None} | fields
        destination = self.destination(key, overwrite)
        return list(map(str, destination.receive(attempt, source or self.frames(), bool)))

    def write(self, **files):
        for name, text in files.items():
            (self.out / name).write_text(text)

    def copied(self):
        files = (path for path in self.copy.rglob("*") if path.is_file())
        return {str(path.relative_to(self.copy)): path.read_text() for path in files}


@pytest.fixture
def scene(tmp_path):
    descriptors = len(os.listdir("/proc/self/fd"))
    with contextlib.ExitStack() as cleanup:
        yield Scene(tmp_path.resolve(), cleanup)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_any_name_mode_and_time_arrives_and_so_does_an_empty_directory(scene):
    names = [os.fsdecode(b"caf\xe9"), "a\nb", "x" * 255, "-rf", " ", "a\\b", "%41", ".runrig-get"]
    scene.write(**{name: ascii(name) for name in names}, tool="#!", empty="")
    (scene.out / "tool").chmod(0o4750)
    (scene.out / "hollow").mkdir(0o750)
    for name in ("tool", "hollow"):
        os.utime(scene.out / name, ns=(0, 1_234_567_890_123_456_789))
    assert scene.get(result_files=len(names) + 3) == []
    assert scene.copied() == {name: ascii(name) for name in names} | {"tool": "#!", "empty": ""}
    for name in ("tool", "hollow"):
        status = (scene.copy / name).stat()
        assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (0o750, 1234567890123456789)
    assert scene.destination().first_foreign_path() is None


def descended(path, names, make=False):
    here = os.open(path, os.O_RDONLY)
    for name in names:
        if make:
            os.mkdir(name, dir_fd=here)
        above, here = here, os.open(name, os.O_RDONLY, dir_fd=here)
        os.close(above)
    return here


def test_depth_is_bounded_neither_by_path_max_nor_by_open_files(scene):
    names = ["d" * 40] * 300
    bottom = descended(scene.out, names, make=True)
    Path(f"/proc/self/fd/{bottom}/leaf").write_text("deep")
    os.symlink("leaf", "link", dir_fd=bottom)
    os.close(bottom)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 100, limits[1]))
    try:
        assert scene.get(result_files=302) == scene.get(number=2) == []
        assert scene.destination().first_foreign_path() is None
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    bottom = descended(scene.copy, names)
    texts = [Path(f"/proc/self/fd/{bottom}/{name}").read_text() for name in ("leaf", "link")]
    os.close(bottom)
    assert texts == ["deep", "deep"]


def test_a_huge_sparse_file_stays_sparse(scene):
    with open(scene.out / "sparse", "wb") as file:
        os.pwrite(file.fileno(), b"middle", 2**36 + 5)
        file.truncate(2**37 + 1)
    assert sum(len(frame.data) for frame in scene.frames()) < 2 * trees.BLOCK_BYTES
    assert scene.get() == []
    with open(scene.copy / "sparse", "rb") as file:
        status = os.fstat(file.fileno())
        assert os.pread(file.fileno(), 8, 2**36 + 4) == b"\0middle\0"
    assert (status.st_size, status.st_blocks < 4096) == (2**37 + 1, True)
    assert scene.destination().first_foreign_path() is None


def test_links_within_the_sandbox_give_what_they_lead_to(scene):
    for directory in (scene.out / "v3", scene.sandbox / "work"):
        directory.mkdir()
        (directory / "model").write_text(directory.name)
    links = {"latest": "v3", "absolute": scene.out / "v3", "in_image": "/mnt/inner/out/v3"}
    links |= {"scratch": "../work", "again": "../work", "file": "latest/../../work/model"}
    for name, target in links.items():
        (scene.out / name).symlink_to(target)
    (scene.sandbox / "work/loop").symlink_to("../work")
    assert scene.get() == []
    scene.sandbox.rename(scene.sandbox.with_name("gone"))
    found = {name: (scene.copy / name / "model").read_text() for name in links.keys() - {"file"}}
    assert found == dict.fromkeys(["latest", "absolute", "in_image"], "v3") | {
        "scratch": "work",
        "again": "work",
    }
    assert (scene.copy / "scratch/loop/model").read_text() == "work"
    assert ((scene.copy / "file").is_symlink(), (scene.copy / "file").read_text()) == (
        False,
        "work",
    )


def test_other_links_are_kept_and_never_followed(scene):
    links = {"out": f"{scene.secret}/file", "up": "../../secret", "none": "x", "loop": "loop"}
    links |= {"parent": "..", "through": "up/file"}
    for name, target in links.items():
        (scene.out / name).symlink_to(target)
    assert not any(frame.kind == frames.DATA for frame in scene.frames())
    assert scene.get(result_files=6) == scene.get() == []
    assert {path.name: os.readlink(path) for path in scene.copy.iterdir()} == links


def test_a_link_that_is_swapped_in_during_the_read_leads_nowhere(scene):
    scene.write(first="1")
    (scene.out / "later").mkdir()
    source = scene.source.results("out")
    assert next(source).data == b"first"
    (scene.out / "later").rmdir()
    (scene.out / "later").symlink_to(scene.secret)
    assert b"secret" not in [frame.data for frame in source]
    scene.out.rename(scene.sandbox / "moved")
    scene.out.symlink_to(scene.secret)
    assert scene.get() == ["cannot read $RUNRIG_OUT (It is a link that leaves the sandbox)"]


def test_nothing_is_written_through_a_link(scene):
    (scene.out / "place").symlink_to(scene.secret)
    assert scene.get(ended_at=None) == []
    (scene.out / "place").unlink()
    (scene.out / "place").mkdir()
    (scene.out / "place/file").write_text("new")
    assert (scene.get(), scene.copied()) == ([], {"place/file": "new"})
    scene.copy.rename(scene.got / "moved")
    scene.copy.symlink_to(scene.secret)
    assert scene.destination().first_foreign_path() == str(scene.copy)
    assert (scene.get(overwrite=True), scene.copy.is_symlink()) == ([], False)
    assert [(path.name, path.read_text()) for path in scene.secret.iterdir()] == [
        ("file", "secret")
    ]


@pytest.mark.parametrize("name", [b"..", b"../x", b"/tmp/x", b""])
def test_a_name_that_would_leave_the_copy_is_refused(scene, name):
    kinds = [(frames.DIRECTORY, name), (frames.FILE, b"x"), (frames.CLOSE,), (frames.LEAVE,)]
    (failure,) = scene.get(iter([*(Frame(*each) for each in kinds), Frame(frames.END)]))
    assert "a name that no file can have" in failure
    assert list(scene.got.rglob("x")) == []


def test_what_cannot_be_copied_is_named_and_the_rest_arrives(scene, monkeypatch):
    scene.write(good="1")
    os.mkfifo(scene.out / "pipe")
    monkeypatch.chdir(scene.out)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    assert sorted(scene.get()) == [
        f"{kind} was not copied (It is a {kind}, not a regular file)" for kind in ("pipe", "socket")
    ]
    assert scene.copied() == {"good": "1"}


def test_a_file_that_shrinks_as_it_is_read_is_not_taken_for_whole(scene):
    scene.write(long="x" * 3 * trees.BLOCK_BYTES)

    def source():
        for frame in scene.frames():
            if frame.kind == frames.DATA:
                os.truncate(scene.out / "long", 10)
            yield frame

    assert scene.get(source()) == ["long was not copied (It was cut short while it was read)"]
    assert scene.copied() == {}


def test_results_that_have_gone_are_reported_and_their_earlier_copy_is_kept(scene):
    scene.write(a="1", b="2")
    assert scene.get(result_files=2) == []
    (scene.out / "a").unlink()
    for overwrite in (False, True):
        failures = scene.get(result_files=2, overwrite=overwrite)
        assert failures == ["only 1 of its 2 files and directories are left"]
    scene.out.rename(scene.sandbox / "moved")
    assert scene.get(number=2, overwrite=True) == ["its results are gone"]
    assert scene.copied() == {"a": "1", "b": "2"}


def edit_in_disguise(path):
    status = path.stat()
    path.write_text("9")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "name"),
    [(edit_in_disguise, "a"), (Path.touch, "notes"), (Path.mkdir, "plots"), (os.mkfifo, "pipe")],
)
def test_any_change_but_a_deletion_makes_a_stranger_which_overwrite_removes(scene, change, name):
    scene.write(a="1", b="2")
    scene.get()
    (scene.copy / "b").unlink()
    os.utime(scene.copy / "a")
    assert scene.destination().first_foreign_path() is None
    change(scene.copy / name)
    assert scene.destination().first_foreign_path().rstrip("/") == str(scene.copy / name)
    assert scene.get(overwrite=True) == []
    assert (sorted(os.listdir(scene.copy)), scene.copied()) == (["a", "b"], {"a": "1", "b": "2"})


def test_an_edit_that_is_made_after_the_check_is_spared_too(scene):
    scene.write(a="1")
    scene.get()
    edit_in_disguise(scene.copy / "a")
    for number in (1, 2):
        (failure,) = scene.get(number=number)
        assert ("has been changed since" in failure, scene.copied()) == (True, {"a": "9"})


def test_another_clusters_job_of_the_same_id_is_a_stranger(scene):
    scene.write(a="1")
    scene.get()
    assert scene.destination("1-b").first_foreign_path() == str(scene.copy / "a")


@pytest.mark.parametrize("earlier", [{"number": 1}, {"number": 2, "ended_at": None}])
def test_the_files_of_an_earlier_attempt_or_moment_go(scene, earlier):
    scene.write(old="1", both="1")
    (scene.out / "turns").mkdir()
    (scene.out / "turns/inner").touch()
    scene.get(**earlier)
    scene.out.rename(scene.sandbox / "moved")
    scene.out.mkdir()
    scene.write(new="2", both="2", turns="2")
    assert (scene.get(number=2), scene.copied()) == ([], {"new": "2", "both": "2", "turns": "2"})


def test_a_copy_can_be_interrupted_at_any_frame_and_then_finished(scene):
    scene.write(a="1", b="2")
    (scene.out / "c").mkdir()
    (scene.out / "c/link").symlink_to("none")
    whole = list(scene.frames())

    def interrupted(count):
        yield from whole[:count]
        raise KeyboardInterrupt

    for count in range(len(whole)):
        with pytest.raises(KeyboardInterrupt):
            scene.get(interrupted(count), number=count + 1)
        assert scene.destination().first_foreign_path() is None
        assert scene.copied().items() <= {"a": "1", "b": "2"}.items()
        assert (
            scene.get(iter([*whole[:count], Frame(frames.AGAIN), *whole]), number=count + 1) == []
        )
        assert scene.copied() == {"a": "1", "b": "2"}


@pytest.mark.parametrize("is_capped", [False, True])
def test_a_hole_at_a_logs_start_is_a_loss_only_under_the_cap(scene, is_capped):
    with open(scene.sandbox / "stdout", "wb") as log:
        os.pwrite(log.fileno(), b"\0end", 2**20)
    *pieces, end = scene.source.log("stdout", 0, is_capped=is_capped)
    assert (pieces[0].number, end.number) == (2**20 * is_capped, 2**20 + 4)
    assert b"".join(piece.data for piece in pieces) == bytes(2**20 * (not is_capped)) + b"\0end"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ('{"stdout": {"end": 10}}', b"first"),
        ('{"stdout": {}}', b"firstsecond"),
        ('{"stdout": {"end": "10"}}', b"firstsecond"),
        ("[", b"firstsecond"),
    ],
)
def test_an_attempt_that_ends_as_it_is_read_gets_no_byte_of_the_next(tmp_path, record, expected):
    log, places = tmp_path / "log", tmp_path / "places.json"
    log.write_bytes(b"otherfirstsecond")
    places.write_text(record)
    found = read_external(ExternalOutput("stdout", str(log), start=5, record=str(places)))
    assert b"".join(frame.data for frame in found if frame.kind == frames.DATA) == expected
