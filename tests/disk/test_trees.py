"""Measuring and removing what tasks have left."""

import os
import pwd
from pathlib import Path

import pytest

from runrig._internal.agent.storage import trees


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree/sub").mkdir(parents=True)
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume/data").write_bytes(os.urandom(2**20))
    return tmp_path / "tree"


def test_a_file_counts_once_and_links_and_holes_count_for_little(tree):
    (tree / "file").write_bytes(os.urandom(2**18))
    (tree / "sub/again").hardlink_to(tree / "file")
    (tree / "link").symlink_to(tree.parent / "volume")
    (tree / "holes").touch()
    os.truncate(tree / "holes", 2**30)
    size, problem = trees.measure(tree)
    assert problem is None
    assert 2**18 <= size < 2**18 + 2**15


def test_no_depth_is_too_great(tree):
    here = os.open(tree, os.O_RDONLY)
    for _ in range(3000):
        os.mkdir("deeper", dir_fd=here)
        outer, here = here, os.open("deeper", os.O_RDONLY, dir_fd=here)
        os.close(outer)
    os.close(here)
    assert trees.measure(tree).problem is None
    trees.remove(tree)
    assert not tree.exists()


def test_a_bind_mount_is_neither_counted_nor_entered_and_the_rest_goes(tree, mount):
    volume = tree.parent / "volume"
    for name in ("a", "z"):
        (tree / name).symlink_to(volume)
    mount("--bind", volume, tree / "sub")
    assert trees.measure(tree).size < 2**15
    for top in (tree, tree / "sub"):
        with pytest.raises(OSError, match=f"mounted there: '{tree}/sub'"):
            trees.remove(top)
    assert os.listdir(tree) == ["sub"]
    assert os.listdir(volume) == ["data"]


def test_a_directory_that_is_moved_out_does_not_lead_the_removal_after_it(tree):
    (tree / "sub/data/inner").mkdir(parents=True)
    (tree / "sub/data/inner/file").touch()

    def move_when_emptied():
        if (tree / "sub/data/inner").exists() and not (tree / "sub/data/inner/file").exists():
            (tree / "sub/data").rename(tree.parent / "volume/moved")
        return True

    with pytest.raises(OSError, match="moved meanwhile"):
        trees.remove(tree, move_when_emptied)
    assert (tree.parent / "volume/data").exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_ordinary_user_removes_directories_that_it_has_locked(tree):
    os.chmod(tree, 0o777)
    if not (pid := os.fork()):
        try:
            os.chdir(tree)
            if os.geteuid() == 0:
                os.setuid(pwd.getpwnam("nobody").pw_uid)
            os.makedirs("own/a/b")
            for path, mode in (("own/a/b", 0), ("own/a", 0o500), ("own", 0o100)):
                os.chmod(path, mode)
            trees.remove(Path("own"))
        finally:
            os._exit(0 if os.listdir() == ["sub"] and os.geteuid() else 1)
    assert os.waitpid(pid, 0)[1] == 0
