"""What `--send` takes from a repository, and how it gets there."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from runrig._internal.jobs.client import queue as queue_module
from runrig._internal.jobs.client.archive import DirectoryArchive
from runrig._internal.jobs.client.queue import QueueClient
from runrig._internal.jobs.client.specs import OptionError
from runrig._internal.jobs.client.transport import OptionRefused
from runrig._internal.net.errors import Refused
from tests.cli.jobs.test_options import members, write


def git(directory, line):
    settings = "-c user.name=a -c user.email=a@example.org -c protocol.file.allow=always"
    command = ["git", "-C", directory, *settings.split(), *line.split()]
    subprocess.run(command, check=True, capture_output=True)


def repository(directory, *tracked):
    write(directory, dict.fromkeys(tracked, "x"))
    git(directory, "init --template=")
    git(directory, "add .")
    git(directory, "commit -m first")
    return directory


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    write(tmp_path, {"config/git/ignore": ".env\n"})
    project = repository(tmp_path / "project", "a.py", "src/tracked.csv")
    write(project, {".gitignore": "*.csv\nbuild/\n", ".git/info/exclude": "*.key\n"})
    write(project, dict.fromkeys([".env", "src/.env", "src/a.key", "src/b.csv", "src/new"], ""))
    return project


def test_tracked_files_always_go_and_ignored_ones_never(project):
    assert sorted(members(project)) == [".gitignore", "a.py", "src/new", "src/tracked.csv"]
    assert sorted(members(project / "src")) == ["new", "tracked.csv"]


def test_odd_names_go_and_deleted_files_do_not(project):
    names = ["-rf", 'a "b"\n', "caf\udce9", "é/*"]
    write(project / "src", dict.fromkeys(names, ""))
    (project / "src/tracked.csv").unlink()
    assert sorted(members(project / "src")) == sorted([*names, "new"])


def test_a_link_in_a_tracked_directorys_place_is_not_followed(project, tmp_path):
    (project / "src").rename(tmp_path / "outside")
    (project / "src").symlink_to(tmp_path / "outside")
    assert sorted(members(project)) == [".gitignore", "a.py"]


def test_submodules_and_nested_repositories_are_listed_by_their_own_rules(project, tmp_path):
    git(project, f"submodule add {repository(tmp_path / 'library', 'l.csv')} src/lib")
    repository(project / "src/nested", "n.py")
    write(project / "src", {"lib/.env": "", "nested/.git/info/exclude": "own", "nested/own": ""})
    assert sorted(members(project / "src")) == ["lib/l.csv", "nested/n.py", "new", "tracked.csv"]


def test_a_worktree_has_its_repositorys_rules(project, tmp_path):
    git(project, f"worktree add {tmp_path / 'tree'}")
    write(tmp_path / "tree", {"b.key": "", "b.py": ""})
    assert sorted(members(tmp_path / "tree")) == ["a.py", "b.py", "src/tracked.csv"]


def test_a_repository_inside_a_plain_directory_keeps_its_secrets(project, tmp_path):
    write(tmp_path, {".gitignore": ".gitignore\nconfig/\nnew\n"})
    assert sorted(members(tmp_path)) == ["project/a.py", "project/src/tracked.csv"]


def test_an_ignored_directory_that_is_named_goes_without_its_secrets(project):
    write(project / "build", {"app": "", "lib/b.so": "", ".env": "", "b.key": ""})
    assert sorted(members(project / "build")) == ["app", "lib/b.so"]
    assert "asked for by name" in DirectoryArchive(str(project / "build")).left_out[0]


def test_a_directory_of_nothing_but_ignored_files_is_refused(project):
    write(project, {"data/a.csv": ""})
    with pytest.raises(OptionError, match="nothing would be sent"):
        DirectoryArchive(str(project / "data"))


def test_the_repositorys_config_runs_no_program(project, tmp_path):
    write(tmp_path, {"monitor": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
    (tmp_path / "monitor").chmod(0o755)
    git(project, f"config core.fsmonitor {tmp_path}/monitor")
    assert "a.py" in members(project)
    assert not (tmp_path / "ran").exists()


def test_nothing_is_sent_if_git_is_missing_or_refuses(project, monkeypatch):
    (project / ".git/index").write_text("broken")
    with pytest.raises(OptionError, match=r"cannot tell what git ignores.*index"):
        DirectoryArchive(str(project))
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(OptionError, match="cannot run git"):
        DirectoryArchive(str(project))


def test_links_that_loop_are_left_out_by_name(tmp_path):
    for name, target in {"a": "b", "b": "a", "self": "self", "dangling": "later"}.items():
        Path(tmp_path, name).symlink_to(target)
    assert list(members(tmp_path)) == ["dangling"]
    assert [line.split()[0] for line in DirectoryArchive(str(tmp_path)).left_out] == [
        "a",
        "b",
        "self",
    ]


class ForgetfulMaster:
    """Stands for a transport. It loses its uploads ahead of the requests with these numbers."""

    def __init__(self, losses):
        self._losses, self._count, self._uploads = losses, 0, {}
        self.received = None

    def request(self, target, body, headers):
        self._count += 1
        if self._count in self._losses:
            self._uploads.clear()
        if target == "/jobs/submit":
            self.received = self._uploads.get(json.loads(body)["jobs"][0]["send"])
            if self.received is None:
                raise OptionRefused("the master does not have it; send it again", 400, "0/send")
            return b'{"jobs": []}'
        query = dict(pair.split("=") for pair in target.partition("?")[2].split("&"))
        if "id" in query and query["id"] not in self._uploads:
            raise Refused("no upload is under way; send it again", status=404)
        upload_id = query.get("id", str(self._count))
        self._uploads[upload_id] = self._uploads.get(upload_id, b"") + body
        return json.dumps({"id": upload_id}).encode()


@pytest.mark.parametrize("losses", [{2}, {3, 5}, {4}, {4, 6}])
def test_an_upload_that_the_master_loses_is_sent_again(monkeypatch, losses):
    monkeypatch.setattr(queue_module, "_PIECE_BYTES", 2)
    queue, steps = QueueClient("127.0.0.1:1"), []
    queue.transport = master = ForgetfulMaster(losses)
    queue.submit([{"command": ["true"], "send": queue.upload(b"abcde", steps.append)}])
    assert (master.received, sum(steps)) == (b"abcde", 5)


def test_an_upload_is_not_sent_for_ever(monkeypatch):
    monkeypatch.setattr(queue_module, "_PIECE_BYTES", 2)
    queue = QueueClient("127.0.0.1:1")
    queue.transport = ForgetfulMaster(range(1000))
    with pytest.raises(Refused, match="no upload is under way"):
        queue.upload(b"abcde", int)
