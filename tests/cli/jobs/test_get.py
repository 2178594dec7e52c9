"""`get` copies all, says when it could not, and mixes nothing."""

import csv
import os
import resource
import shutil
from pathlib import Path

import pytest

from runrig._internal.jobs.client.queue import QueueClient
from runrig._internal.jobs.output import frames
from runrig.jobs import Client, Refused
from tests.cli.jobs.user import SHARED, sh
from tests.cli.program import runrig

pytestmark = SHARED


@pytest.fixture
def client(user):
    with Client(user.master) as client:
        yield client


def ended(client, script, **options):
    job = client.submit(["sh", "-c", f'cd "$RUNRIG_OUT"; {script}'], **options)
    job.wait()
    return job


def tree(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def table(directory="got"):
    with open(f"{directory}/tasks.csv", newline="") as file:
        return list(csv.DictReader(file))


def sandbox_of(cluster, attempt):
    (agent,) = [agent for agent in cluster.agents if agent.id == attempt["agent_id"]]
    return Path(f"{agent.work_dir}{attempt['sandbox']}")


def test_odd_names_links_and_deep_directories_arrive(user, client):
    script = r"""
        echo 1 > "$(printf 'caf\351')"; mkdir v3; echo 2 > v3/model; ln -s v3 latest
        deep=$(printf 'd/%.0s' $(seq 110)); mkdir -p $deep; echo 3 > $deep/leaf
    """
    job = ended(client, script)
    name, deep = os.fsdecode(b"caf\xe9"), "d/" * 110 + "leaf"
    files = [name, deep, "latest", "v3/model"]
    assert user.json("get", job.id, "got")["tasks"] == [{"index": 0, "files": files}]
    texts = [Path("got/0", path).read_text() for path in (name, "latest/model", deep)]
    assert texts == ["1\n", "2\n", "3\n"]


def test_the_table_keeps_text_as_text_and_numbers_as_numbers(user, client):
    values = ["-0.5", "=1+2", 'a,b="c"', "-2+3", "line\rbreak"]
    job = ended(client, "[ {index} != 2 ]", grid={"state": ["x"], "v": values})
    user.ok("get", f"{job.id}.2", "got")
    user.ok("get", f"{job.id}.1", "got")
    outcomes = [(row["index"], row["state"], row["exit_code"]) for row in table()]
    assert outcomes == [("1", "succeeded", "0"), ("2", "failed", "1")]
    job.get("got")
    assert [row["v"] for row in table()] == ["-0.5", "'=1+2", values[2], "'-2+3", values[4]]
    assert (table()[0]["item"], table()[0]["grid:state"]) == ("state=x,v=-0.5", "x")

    Path("got/tasks.csv").write_text("mine")
    assert "got/tasks.csv was not copied from job" in user.fails("get", job.id, "got")
    user.ok("get", f"{job.id}.3", "got", "--overwrite")
    assert len(table()) == 5


def test_a_mixture_is_refused_before_anything_changes(user, client):
    old, new = (ended(client, f"echo {name} > {name}", array="1-2") for name in ("old", "new"))
    Path("got").mkdir()
    Path("got/notes").write_text("of no concern")
    old.get("got")
    old.get("got")
    Path("got/tasks.csv").unlink()
    shutil.rmtree("got/1")
    before = tree("got")
    assert "got/2/old was not copied from job" in user.fails("get", new.id, "got")
    with pytest.raises(Refused, match="--overwrite"):
        new.get("got")
    assert tree("got") == before
    new.get("got", overwrite=True)
    assert tree("got/1") == tree("got/2") == {"new": b"new\n"}
    assert Path("got/notes").exists()


def test_a_retry_replaces_the_files_of_the_attempt_before(client):
    job = ended(client, "touch from$RUNRIG_ATTEMPT; [ $RUNRIG_ATTEMPT = 2 ]")
    job.get("got")
    job.retry()
    job.wait()
    job.get("got")
    assert (os.listdir("got/0"), table()[0]["attempt"]) == (["from2"], "2")


def test_what_is_missing_fails_the_copy_after_the_rest_has_arrived(user, client, shared_cluster):
    job = ended(client, "echo 1 > a; echo 2 > b; [ {index} != 3 ] || mkfifo pipe", array="1-4")
    first, second, *_ = (sandbox_of(shared_cluster, t["attempts"][0]) for t in user.tasks(job.id))
    shutil.rmtree(first)
    (second / "out/a").unlink()
    result = user.run("get", job.id, "got")
    causes = [line.rpartition(".localhost: ")[2] for line in result.stderr.splitlines()]
    assert (result.returncode, causes) == (
        2,
        [
            "its results are gone",
            "only 1 of its 2 files and directories are left",
            "pipe was not copied (It is a pipe, not a regular file)",
        ],
    )
    assert [row["copied"] for row in table()] == ["not all"] * 3 + ["all"]
    with pytest.raises(Refused, match=r"task 1 .* gone; .* task 3 "):
        job.get("again")
    assert tree("again/4") == tree("again/3") == tree("got/4") == {"a": b"1\n", "b": b"2\n"}


def test_a_file_that_cannot_be_written_here_fails_the_copy(client):
    job = ended(client, "yes | head -c 99999 > large; echo 1 > small")
    limit = (resource.RLIMIT_FSIZE, (9999, 9999))
    result = runrig("get", job.id, "got", preexec_fn=lambda: resource.setrlimit(*limit))
    assert (result.returncode, "cannot write got/0/large (File too" in result.stderr) == (2, True)
    assert tree("got/0") == {"small": b"1\n"}


def test_a_task_that_wrote_nothing_is_delivered_whole(user):
    user.ok("run", "--name=silent", "--array=1-2", "--", "true")
    assert (user.ok("logs", "silent"), user.ok("get", "silent", "got")) == ("", "")
    assert [row["copied"] for row in table()] == ["all", "all"]


def test_results_in_the_users_directory_are_copied_and_never_harmed(user, client):
    job = ended(client, "echo {index} > r; ln -s r link", array="1-2", results="kept")
    job.get("got")
    assert tree("got/2") == {"r": b"2\n", "link": b"2\n"}
    before = os.lstat("kept/2/link")
    assert user.ok("get", job.id, "kept", "--overwrite") == "copied 4 files of 2 tasks to kept\n"
    assert (os.lstat("kept/2/link").st_ino, len(table("kept"))) == (before.st_ino, 2)
    assert "would overlap" in user.fails("get", job.id, "kept/1/inside")
    assert not Path("kept/1/inside").exists()

    other = user.submit("--array=1", *sh("echo other > $RUNRIG_OUT/r"))
    user.until(other, "succeeded")
    user.ok("get", other, "kept", "--overwrite")
    shutil.rmtree("kept/2")
    with pytest.raises(Refused, match=r"another job's results.*kept/2 \(No such file"):
        job.get("again")


def test_an_agent_without_the_output_route_serves_what_its_files_can(client, monkeypatch):
    monkeypatch.setattr(frames, "ROUTE", "/internal/unknown")
    job = ended(client, "seq 99999; mkdir d; seq 99999 > d/r; ln -s d latest")
    numbers = "".join(f"{number}\n" for number in range(1, 100000))
    assert job.tasks()[0].stdout().split() == numbers.split()
    with pytest.raises(Refused, match=r"latest was not copied .*upgrade the agent"):
        job.get("got")
    assert tree("got/0") == {"d/r": numbers.encode()}


def test_a_task_whose_record_is_missing_is_a_failure(client, monkeypatch):
    job = ended(client, "echo 1 | tee r", array="1-2")
    tasks = QueueClient.tasks

    def without_the_first_record(*arguments):
        first, second = tasks(*arguments)
        return [first | {"attempts": [], "attempt": None, "record_missing": True}, second]

    monkeypatch.setattr(QueueClient, "tasks", without_the_first_record)
    for read in (job.tasks()[0].stdout, lambda: job.get("got")):
        with pytest.raises(Refused, match="its record is missing"):
            read()
    assert tree("got/2") == {"r": b"1\n"}
