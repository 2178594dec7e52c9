"""Filling $RUNRIG_IN: whole or not at all, whatever becomes of the master and the other agent."""

import asyncio
import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from runrig._internal.agent.isolators.disk.free_space import FreeSpace, Space
from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig._internal.agent.isolators.job_inputs import download, draft, isolator
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.jobs.output.links import LinkResolver
from runrig._internal.jobs.output.sources import SandboxReader
from runrig._internal.net.address import Address
from runrig._internal.net.errors import Refused, Unreachable
from runrig._internal.resources import NOTHING
from runrig.wire import mesos
from tests.disk.test_job_output import files_in, running, shell

ONE, ALL = mesos.JobInput("5.0"), mesos.JobInput("5", by_index=True)
AWAY, GONE = "REASON_AGENT_DISCONNECTED", "REASON_TASK_INVALID"


class Source:
    """Job 5 and its agent, in the place of the job client. Each of `faults` spoils one answer."""

    def __init__(self, root):
        self.root, self.tasks, self.faults, self.asked = root, [], [], []
        self.transport = SimpleNamespace(stream=self._stream, request=self._health, abort=list)
        self.fetcher = isolator.InputFetcher(SimpleNamespace(address=Address("m", 1), masters=None))
        self.listing_faults = []

    def ran(self, script):
        sandbox = self.root / f"5.{len(self.tasks)}.1"
        (sandbox / "out").mkdir(parents=True)
        shell(script, sandbox / "out")
        attempt = {"number": 1, "agent_id": "a", "host": "ash", "sandbox": str(sandbox)}
        attempt |= {"outcome": "succeeded", "stdout_path": None, "results_path": None}
        attempt["result_files"] = len(list((sandbox / "out").rglob("*")))
        task = {"index": len(self.tasks), "attempt": 1, "attempts": [attempt]}
        self.tasks.append(task | {"state": "succeeded", "record_missing": False})
        return sandbox / "out"

    def read(self, route, wait, timeout, limit, job, state, first):
        if self.listing_faults:
            raise self.listing_faults.pop(0)
        tasks = self.tasks[first:] if job == "5" else [self.tasks[int(job[2:])]]
        tasks = [task for task in tasks if task["state"] == state]
        view = {"id": "5", "key": "5-0", "kind": "array"}
        return {"job": view, "tasks": tasks[:limit], "total": len(tasks)}

    def _health(self, route, timeout):
        raise Refused("No agent has that id", status=404)

    def _stream(self, route, body):
        sandboxes = [part["sandbox"] for part in json.loads(body)["parts"]]
        self.asked.append([Path(each).name for each in sandboxes])
        readers = (SandboxReader(each, LinkResolver([each], {}), None) for each in sandboxes)
        answer = [frame for reader in readers for frame in reader.results("out")]
        yield from map(frames.packed, self.faults.pop(0)(answer) if self.faults else answer)

    async def fill(self, *inputs, name="6.0.1"):
        (self.root / name / "tmp").mkdir(parents=True)
        job, sandbox = mesos.JobInfo("6-0", inputs=inputs), str(self.root / name)
        launch = Launch(id=name, kind="task", sandbox=sandbox, account=None, resources=NOTHING)
        launch.job, launch.environment = job, {"RUNRIG_TOKEN": "secret"}
        await self.fetcher.prepare(launch)
        assert os.listdir(self.root / name / "tmp") == []
        assert not draft.is_unfinished(sandbox)
        return self.root / name / "runrig-in"

    def filled(self, *inputs):
        return asyncio.run(self.fill(*inputs))

    def failure(self, *inputs, name="6.0.1"):
        with pytest.raises(LaunchError) as caught:
            asyncio.run(self.fill(*inputs, name=name))
        assert not (self.root / name / "runrig-in").exists()
        return caught.value


@pytest.fixture
def source(tmp_path, monkeypatch):
    source = Source(tmp_path)
    monkeypatch.setattr(isolator, "QueueClient", lambda masters: source)
    monkeypatch.setattr(isolator, "_FIRST_DELAY", 0.001)
    monkeypatch.setattr(isolator, "_LONGEST_DELAY", 0.001)
    return source


def raising(error):
    def fault(answer):
        raise error

    return fault


def test_the_copy_has_the_files_with_their_modes_times_holes_and_links(source):
    deep = "/".join("d" * 40)
    source.ran(
        f"mkdir -p {deep}; echo deep > {deep}/f; echo run > tool; chmod 751 tool; chmod 550 d;"
        " touch -d @1000 tool; truncate -s 9M sparse; echo end >> sparse; touch $(printf '\\377');"
        " echo kept > ../scratch; ln -s ../scratch near; ln -s /etc/passwd far"
    )
    copy = source.filled(ONE)
    tool, sparse = (copy / "tool").stat(), (copy / "sparse").stat()
    assert (tool.st_mode & 0o777, tool.st_mtime) == (0o751, 1000)
    assert (copy / "d").stat().st_mode & 0o777 == 0o750
    assert sparse.st_size == 9 * 2**20 + 4 > 8 * sparse.st_blocks * 512
    assert [(copy / name).read_text() for name in (f"{deep}/f", "near")] == ["deep\n", "kept\n"]
    assert os.readlink(copy / "far") == "/etc/passwd"
    assert b"\xff" in os.listdir(bytes(copy))


def test_a_pipe_among_the_results_is_left_out(source):
    source.ran("mkdir d; mkfifo p d/p; touch a")
    copy = source.filled(ONE)
    assert sorted(each.name for each in copy.rglob("*")) == ["a", "d"]


def test_a_whole_job_comes_page_by_page_and_a_silent_task_gives_an_empty_directory(
    source, monkeypatch
):
    monkeypatch.setattr(download, "MAX_PAGE", 2)
    for script in ("touch a", "true", "touch c", "touch d", "touch e"):
        source.ran(script)
    copy = source.filled(mesos.JobInput("5", "all", True), mesos.JobInput("5.1", "one"))
    assert files_in(copy) == {"all/0/a", "all/2/c", "all/3/d", "all/4/e"}
    assert os.listdir(copy / "all/1") == os.listdir(copy / "one") == []


@pytest.mark.parametrize("cut", range(12))
def test_a_broken_transfer_goes_on_with_the_task_that_it_had_reached(source, cut):
    for _ in range(2):
        source.ran("mkdir d; echo whole > d/f")  # Six frames.
    source.faults = [lambda answer: answer[:cut]]
    copy = source.filled(ALL)
    assert [(copy / name).read_text() for name in sorted(files_in(copy))] == ["whole\n"] * 2
    assert source.asked[1] == ["5.0.1", "5.1.1"][cut // 6 :]


def test_a_restarting_master_and_a_busy_reader_are_waited_for(source):
    source.ran("touch a")
    source.listing_faults = [Unreachable("refused"), Refused("Who?", status=401)]
    source.faults = [lambda answer: [frames.problem("busy", may_pass=True), Frame(frames.END)]]
    assert files_in(source.filled(ONE)) == {"a"}


def test_only_the_first_task_waits_for_an_absent_agent(source, monkeypatch):
    monkeypatch.setattr(isolator, "SOURCE_TIMEOUT", 0.05)
    source.ran("touch a")
    source.faults = [raising(Unreachable("It is disconnected", status=503))] * 10_000
    first = source.failure(ONE)
    assert (first.reason, first.machine_fault) == (AWAY, False)
    assert "task 5.0 on ash: It is disconnected" in str(first)
    source.asked.clear()
    assert source.failure(ONE, name="6.1.1").reason == AWAY
    assert len(source.asked) == 1


def test_what_a_failed_task_left_is_not_given(source):
    source.ran("touch half")
    source.tasks[0]["state"] = "failed"
    assert os.listdir(source.filled(ALL)) == []
    assert "task 5.0 has not succeeded" in str(source.failure(ONE, name="6.1.1"))


def test_an_agent_that_has_left_is_given_up(source, monkeypatch):
    monkeypatch.setattr(isolator, "SOURCE_TIMEOUT", 0)
    source.ran("touch a")
    source.faults = [raising(Refused("No agent has that id", status=404))]
    failure = source.failure(ONE)
    assert failure.reason == GONE
    assert "its agent has left the cluster" in str(failure)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("rm -r ../out", "the results of task 5.0 on ash are gone"),
        ("rm a", "only 1 of its 2 files and directories are left"),
        ("rm -r ../out; touch ../out", "cannot read $RUNRIG_OUT"),
    ],
)
def test_damaged_results_fail_the_launch(source, damage, cause):
    shell(damage, source.ran("touch a b"))
    failure = source.failure(ONE)
    assert (failure.reason, failure.machine_fault) == (GONE, False)
    assert cause in str(failure)


@pytest.mark.parametrize(
    "entries",
    [
        [Frame(frames.FILE, b"../../../../escaped"), Frame(frames.CLOSE)],
        [Frame(frames.DIRECTORY, b"..")],
        [Frame(frames.LEAVE)],
        [Frame(frames.LINK, b"a\0../../../../escaped"), Frame(frames.FILE, b"a")],
        [Frame(frames.LINK, b"a\0../../../.."), Frame(frames.DIRECTORY, b"a")],
        [Frame(frames.FILE, b"a")],
    ],
)
def test_a_malformed_answer_writes_nothing_outside(source, entries):
    source.ran("touch a")
    source.faults = [lambda answer: [*entries, Frame(frames.END, number=1)]]
    assert source.failure(ONE).reason == GONE
    assert files_in(source.root) == {"5.0.1/out/a"}


@pytest.mark.parametrize("tasks", [1, 10])
def test_inputs_that_would_fill_the_disk_go_to_another_agent(source, monkeypatch, tasks):
    for _ in range(tasks):
        source.ran(f"touch $(seq {100 // tasks})")
    monkeypatch.setattr(FreeSpace, "available", lambda self: Space(-1, -1))
    assert source.failure(ALL).machine_fault


def test_a_cancelled_launch_breaks_off_its_transfer(source):
    source.ran("touch a")
    has_begun, is_aborted = threading.Event(), threading.Event()

    def hang(answer):
        has_begun.set()
        assert is_aborted.wait(30)
        return answer[:1]

    async def scenario():
        filling = asyncio.create_task(source.fill(ONE))
        await asyncio.to_thread(has_begun.wait)
        filling.cancel()
        await asyncio.wait([filling])
        return filling.cancelled()

    source.faults, source.transport.abort = [hang], is_aborted.set
    assert asyncio.run(scenario())
    assert files_in(source.root / "6.0.1") == set()
    assert draft.is_unfinished(str(source.root / "6.0.1"))


@pytest.mark.parametrize(
    ("script", "left"),
    [
        ("true", set()),
        ("touch out/r", {"out/r", "stdout", "stderr"}),
        ("ln -s ../runrig-in/a out/r", {"out/r", "runrig-in/a", "stdout", "stderr"}),
    ],
)
def test_inputs_go_when_the_task_ends_unless_its_results_link_to_them(tmp_path, script, left):
    async def scenario():
        async with running(tmp_path) as agent:
            launch = agent.start(f"mkdir runrig-in; touch runrig-in/a runrig-in/b; {script}")
            return (await agent.end(launch)).has_sandbox, files_in(launch.sandbox)

    assert asyncio.run(scenario()) == (bool(left), left)
