"""What stays of a job's sandbox, what goes, and when."""

import asyncio
import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from runrig._internal.agent.api.queue_api import QueueApi
from runrig._internal.agent.identity import FormerIds
from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.disk import gc
from runrig._internal.agent.isolators.disk.log_cap import LogCap
from runrig._internal.agent.isolators.disk.trash import Trash
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.isolators.job_output.isolator import JobOutputIsolator
from runrig._internal.agent.isolators.job_output.removal import OutputRemover
from runrig._internal.agent.isolators.job_output.scratch import ScratchCollector
from runrig._internal.agent.isolators.pipeline import Pipeline
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volumes import DirectoryVolumes
from runrig._internal.auth.acls import ANYONE, Acls
from runrig._internal.base.errors import Refusal
from runrig._internal.jobs.agent_api import REMOVE_OUTPUT_PATH
from runrig._internal.net.http_server.guard import Guard
from runrig._internal.net.http_server.messages import HttpRequest
from runrig._internal.net.http_server.routes import Router
from runrig._internal.resources import NOTHING
from runrig._internal.supervisor.linux import kernel
from runrig.wire import mesos
from tests.support.waiting import eventually

KEY, QUEUE, INNER = "12-18c3f", "jobs-0a1b2c3d", "/mnt/mesos/sandbox"
LOGS = {"stdout", "stderr"}
NO_OUTPUT = mesos.JobOutput(False, 0, 0, 0)


def files_in(directory):
    """All but directories."""
    walk = os.walk(directory)  # It passes over what is being deleted meanwhile.
    paths = (Path(top, name) for top, inner, names in walk for name in (*inner, *names))
    found = (path for path in paths if path.is_symlink() or (path.exists() and not path.is_dir()))
    return {str(path.relative_to(directory)) for path in found}


def shell(script, directory):
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True)


async def until(condition):
    await asyncio.to_thread(eventually, condition)


class Agent:
    """The isolators that look after sandboxes, for one run of an agent."""

    def __init__(self, work_dir, **flags):
        self.sandboxes = Sandboxes(work_dir, DirectoryVolumes(work_dir))
        config, trash = DiskConfig(**flags), Trash(work_dir / "trash")
        scratch = ScratchCollector(config, self.sandboxes, work_dir / "scratch", INNER)
        self.outputs = JobOutputIsolator(scratch, trash, INNER, lambda _: False)
        others = gc.SandboxCollector(config, self.sandboxes), LogCap(8192, self.sandboxes)
        self.pipeline = Pipeline([trash, scratch, self.outputs, *others])
        self._router = Router("slave(1)", Guard())
        remover = OutputRemover(self.sandboxes, scratch, trash)
        QueueApi(None, remover, None, None, False).add_routes(self._router)

    def start(self, script, task="12.0.1", key=KEY, **job):
        return self.start_in(f"{self.sandboxes.jobs_root}/{key}/{task}", script, key=key, **job)

    def start_in(self, sandbox, script, **job):
        self.sandboxes.create(sandbox, None)
        self.sandboxes.make_directory(sandbox, "out", None)
        info = mesos.JobInfo(**job) if job else None
        launch = Launch(
            id=sandbox, kind="task", sandbox=sandbox, account=None, resources=NOTHING, job=info
        )
        self.pipeline.prepare(launch, lambda error: None)
        shell(script, sandbox)
        return launch

    async def end(self, launch):
        ended = asyncio.Event()
        self.pipeline.destroy(launch, lambda _: ended.set())
        await ended.wait()
        return launch.output

    async def remove(self, *jobs, caller=ANYONE):
        request = HttpRequest(
            b"POST", REMOVE_OUTPUT_PATH.encode(), {}, json.dumps({"jobs": jobs}).encode()
        )
        reply = await self._router.forwarded(request, caller.principal, caller.is_operator)
        return json.loads(reply.body)["pending"]


@contextlib.asynccontextmanager
async def running(work_dir, **flags):
    agent = Agent(work_dir, **flags)
    await agent.pipeline.recover([], None)
    try:
        yield agent
    finally:
        await agent.pipeline.close()


@pytest.fixture
def on_agent(tmp_path, monkeypatch):
    """Calls a coroutine function with an agent whose disk is half full."""
    monkeypatch.setattr(gc, "fullness", lambda _: 0.5)

    def run(scenario, **flags):
        async def main():
            async with running(tmp_path, **flags) as agent:
                return await scenario(agent)

        return asyncio.run(main())

    return run


def of_the_release(work_dir, task, framework=QUEUE, agent_id="old"):
    return f"{work_dir}/slaves/{agent_id}/frameworks/{framework}/executors/{task}/runs/c"


@pytest.mark.parametrize("many", [1, 300])
def test_output_is_counted_at_any_depth_and_tmpdir_goes(on_agent, tmp_path, many):
    async def scenario(agent):
        launch = agent.start(
            "echo log > stdout; echo e > stderr; mkdir -p out/a/b tmp/c; touch tmp/c/d left;"
            f"for i in $(seq {many}); do echo 42 > out/a/b/$i; done"
        )
        assert Path(launch.sandbox, "tmp").stat().st_mode & 0o777 == 0o700
        assert await agent.end(launch) == mesos.JobOutput(True, 6 + 3 * many, 6, 2 + many)
        assert set(os.listdir(launch.sandbox)) == {*LOGS, "out", "left"}
        await until(lambda: not os.listdir(tmp_path / "trash"))

    on_agent(scenario)


@pytest.mark.parametrize(
    "script",
    ["true", "touch tmp/a", "mkdir -p .runrig/script; touch .runrig/script/a .runrig/done"],
)
def test_a_task_that_wrote_nothing_leaves_nothing(on_agent, tmp_path, script):
    async def scenario(agent):
        assert await agent.end(agent.start(script)) == NO_OUTPUT
        await until(lambda: not files_in(tmp_path))
        assert not os.listdir(tmp_path / "jobs")

    on_agent(scenario)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo log > stdout", set()),
        ("mkdir out/a; echo 1 > out/a/r; mkfifo out/p", {"r", "a", "out", "12.0.1", KEY, "jobs"}),
        ("echo 1 > model; ln -s ../model out/r", {"the disk"}),
    ],
)
def test_results_are_on_the_disk_before_the_end_is_told(on_agent, monkeypatch, script, expected):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(Path(f"/dev/fd/{fd}").resolve().name))
    monkeypatch.setattr(kernel, "sync_file_system", lambda _: synced.add("the disk"))

    async def scenario(agent):
        await agent.end(agent.start(script))
        assert synced == expected

    on_agent(scenario)


@pytest.mark.parametrize("many", [1, 300])
@pytest.mark.parametrize("change", ["", "echo > work/src/1", "rm work/src/1", "touch beside"])
def test_the_copy_of_an_upload_stays_only_if_the_task_has_written(on_agent, many, change):
    async def scenario(agent):
        launch = agent.start(f"mkdir -p work/src; cd work/src; touch $(seq {many})", upload="u")
        agent.outputs.unpacked.prepare(launch)
        await asyncio.sleep(0.02)  # Files' times move in ticks.
        shell(change, launch.sandbox)
        assert await agent.end(launch) == mesos.JobOutput(bool(change), 0, 0, 0)
        assert os.path.exists(launch.sandbox) == bool(change)

    on_agent(scenario)


def test_a_sandbox_that_names_the_users_own_files_stays(on_agent):
    async def scenario(agent):
        script = "mkdir .runrig; touch .runrig/places.json .runrig/done"
        launch = agent.start(script, stdout_path="/a", results_path="/b")
        assert await agent.end(launch) == mesos.JobOutput(True, 0, None, None)
        await until(lambda: files_in(launch.sandbox) == {*LOGS, ".runrig/places.json"})

    on_agent(scenario, gc_delay=0)


def test_a_log_that_the_task_deleted_is_not_taken_for_an_empty_one(on_agent):
    async def scenario(agent):
        assert await agent.end(agent.start("rm stdout")) == mesos.JobOutput(True, 0, None, 0)

    on_agent(scenario)


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("echo > out/r", {"out/r"}),
        ("ln -s ../work/a/1 out/r", {"out/r", "work/a/1"}),
        ("ln -s $PWD/work/a out/r", {"out/r", "work/a/1", "work/a/2"}),
        (f"ln -s {INNER}/work/b/3 out/r", {"out/r", "work/b/3"}),
        ("ln -s work/a l; ln -s ../l/../b/3 out/r", {"out/r", "l", "work/b/3"}),
        (
            "ln -s ../a/2 work/b/l; ln -s ../work/b out/r",
            {"out/r", "work/b/l", "work/b/3", "work/a/2"},
        ),
        ("rmdir out; ln -s work/b out", {"out", "work/b/3"}),
        ("ln -s ../tmp/t out/r", {"out/r", "tmp/t"}),
        ("ln -s .. out/r", {"out/r", "work/a/1", "work/a/2", "work/b/3"}),
        ("ln -s r out/r; ln -s /etc out/s; ln -s ../../x out/t", {"out/r", "out/s", "out/t"}),
    ],
)
def test_scratch_goes_but_not_what_a_result_links_to(on_agent, tmp_path, script, kept):
    async def scenario(agent):
        files = "mkdir -p work/a work/b; touch work/a/1 work/a/2 work/b/3 tmp/t tmp/u"
        launch = agent.start(f"{files}; {script}")
        await agent.end(launch)
        await until(lambda: not os.listdir(tmp_path / "scratch"))
        assert files_in(launch.sandbox) == LOGS | kept

    on_agent(scenario, gc_delay=0, gc_non_executor_container_sandboxes=True)


def test_a_result_may_link_by_the_real_path_of_a_disk_of_jobs(on_agent, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "jobs").symlink_to("disk")

    async def scenario(agent):
        launch = agent.start("touch model left; ln -s $(pwd -P)/model out/r")
        await agent.end(launch)
        await until(lambda: not os.listdir(tmp_path / "scratch"))
        assert files_in(launch.sandbox) == {*LOGS, "out/r", "model"}

    on_agent(scenario, gc_delay=0)


def test_a_crowded_sandbox_is_not_listed_on_the_event_loop(on_agent):
    async def scenario(agent):
        waiting = agent.outputs.destroy(launch := agent.start("touch $(seq 300)"))
        assert launch.output is None
        await waiting
        assert launch.output.has_sandbox

    on_agent(scenario)


def test_a_short_disk_costs_scratch_and_frameworks_sandboxes_but_no_output(
    on_agent, tmp_path, monkeypatch
):
    script = "echo log > stdout; echo 42 > out/r; touch left"

    async def first_run(agent):
        launches = [
            agent.start(script),
            agent.start_in(of_the_release(tmp_path, "3.0.1"), script),
            agent.start_in(of_the_release(tmp_path, "t", "jobs-of-mine"), script),
        ]
        for launch in launches:
            await agent.end(launch)
        return [launch.sandbox for launch in launches]

    async def second_run(agent):
        await until(lambda: not os.path.exists(frameworks))
        await until(lambda: files_in(new) == files_in(old) == {*LOGS, "out/r"})

    new, old, frameworks = on_agent(first_run)
    assert all("left" in files_in(sandbox) for sandbox in (new, old, frameworks))
    monkeypatch.setattr(gc, "fullness", lambda _: 0.95)
    on_agent(second_run, disk_watch_interval=0.05)


def test_a_tmpdir_that_a_crash_left_goes_at_the_next_start(on_agent):
    async def crash(agent):
        return agent.start("touch tmp/a left").sandbox

    async def restart(agent):
        await until(lambda: files_in(sandbox) == {*LOGS, "left"})

    sandbox = on_agent(crash)
    on_agent(restart)


def test_a_task_id_that_comes_again_overwrites_nothing(on_agent, tmp_path):
    async def scenario(agent):
        for number in range(3):
            await agent.end(agent.start(f"echo {number} > stdout"))

    on_agent(scenario)
    logs = {
        path.name: (path / "stdout").read_text() for path in (tmp_path / "jobs" / KEY).iterdir()
    }
    assert logs == {"12.0.1~1": "0\n", "12.0.1~2": "1\n", "12.0.1": "2\n"}


def test_only_the_logs_of_services_and_frameworks_are_capped(on_agent, tmp_path):
    async def scenario(agent):
        script = "head -c 100000 /dev/urandom > stdout"
        launches = [
            agent.start(script),
            agent.start_in(of_the_release(tmp_path, "3.0.1"), script),
            agent.start(script, "12.1.1", is_service=True),
            agent.start_in(of_the_release(tmp_path, "t", "other"), script),
        ]
        for launch in launches:
            await agent.end(launch)
        return [os.stat(f"{launch.sandbox}/stdout").st_blocks * 512 for launch in launches]

    assert [size >= 100_000 for size in on_agent(scenario)] == [True, True, False, False]


@pytest.mark.parametrize("has_trash", [True, False])
def test_removal_takes_one_jobs_output_and_waits_for_its_tasks(on_agent, tmp_path, has_trash):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/file").touch()
    script = f"echo log > stdout; ln -s {tmp_path}/mine out/link; touch left"
    old = [("12.0.1", QUEUE, "a"), ("12.1.1", QUEUE, "b")]
    others = [("120.0.1", QUEUE, "a"), ("12.0.1", "jobs-ffffffff", "a"), ("12.0.1", "other", "a")]

    async def scenario(agent):
        if not has_trash:
            (tmp_path / "trash").rmdir()
        doomed = [agent.start_in(of_the_release(tmp_path, *each), script) for each in old]
        spared = [agent.start_in(of_the_release(tmp_path, *each), script) for each in others]
        doomed.append(agent.start(script))
        spared.append(agent.start(script, key="12-fffff"))
        job = {"key": KEY, "id": 12, "framework_ids": [QUEUE]}
        for launch in doomed:
            assert await agent.remove(job, {"key": "9-a", "id": 9}) == [KEY]
            assert all(os.path.exists(f"{each.sandbox}/stdout") for each in doomed)
            await agent.end(launch)
        assert await agent.remove(job) == await agent.remove(job) == []
        assert not any(os.path.exists(each.sandbox) for each in doomed)
        assert all(os.path.exists(f"{each.sandbox}/stdout") for each in spared)
        await until(lambda: not (has_trash and os.listdir(tmp_path / "trash")))

    on_agent(scenario)
    assert os.listdir(tmp_path / "slaves") == ["a"]
    assert os.listdir(tmp_path / "scratch") == ["12-fffff+12.0.1"]
    assert os.listdir(tmp_path / "mine") == ["file"]


def test_removal_enters_no_mount(on_agent, tmp_path, mount):
    (data := tmp_path / "data").mkdir()
    (data / "file").touch()

    async def scenario(agent):
        await agent.end(launch := agent.start("echo log > stdout; mkdir out/inner"))
        mount("--bind", data, f"{launch.sandbox}/out/inner")
        (tmp_path / "trash").rmdir()
        assert await agent.remove({"key": KEY, "id": 12}) == [KEY]

    on_agent(scenario)
    assert os.listdir(data) == ["file"]


def test_the_trash_is_emptied_after_a_restart(on_agent, tmp_path):
    shell("mkdir -p trash/a/b; touch trash/a/b/c", tmp_path)
    on_agent(lambda _: until(lambda: not os.listdir(tmp_path / "trash")))


@pytest.mark.parametrize(
    "job",
    [
        {"key": "..", "id": 1},
        {"key": "1-a/../..", "id": 1},
        {"key": "1-a\n", "id": 1},
        {"key": "1-a"},
        {"key": "1-a", "id": 1, "framework_ids": ["marathon"]},
        {"key": "1-a", "id": 1, "framework_ids": [f"{QUEUE}/.."]},
    ],
)
def test_a_malformed_order_is_refused(on_agent, job):
    with pytest.raises(Refusal, match="not valid"):
        on_agent(lambda agent: agent.remove(job))


def test_only_an_operator_may_order_a_removal(on_agent):
    with pytest.raises(Refusal, match="Only the job queue or an operator"):
        on_agent(lambda agent: agent.remove({"key": KEY, "id": 12}, caller=Acls().caller("bob")))


def test_a_jobs_sandbox_is_found_by_each_of_its_names(tmp_path):
    sandboxes = Sandboxes(tmp_path, DirectoryVolumes(tmp_path))
    new, old = f"{tmp_path}/jobs/{KEY}/12.0.1", of_the_release(tmp_path, "3.0.1")
    for sandbox in (new, old, of_the_release(tmp_path, "t", "other")):
        sandboxes.create(sandbox, None)

    def found(path):
        place = sandboxes.locate(path, "present", lambda *ids: {(QUEUE, "12.0.1"): new}.get(ids))
        return str(place.path) if place and place.path.exists() else None

    latest = "/frameworks/{}/executors/{}/runs/latest/stdout".format
    for name in (f"{new}/stdout", f"/jobs/{KEY}/12.0.1/stdout", latest(QUEUE, "12.0.1")):
        assert found(name) == f"{new}/stdout"
    assert found(latest(QUEUE, "3.0.1")) == f"{old}/stdout"
    for name in (latest("other", "t"), "/jobs/", f"/jobs/{KEY}", "/jobs/../slaves"):
        assert found(name) is None


def test_former_ids_outlast_the_store_and_the_sandboxes(tmp_path):
    (tmp_path / "slaves/first").mkdir(parents=True)
    ids = FormerIds(tmp_path, tmp_path / "slaves")
    assert ids.recover("second") == ("first", "second")
    ids.record("third")
    (tmp_path / "slaves/first").rmdir()
    assert set(FormerIds(tmp_path, tmp_path / "slaves").recover(None)) == {
        "first",
        "second",
        "third",
    }
