"""The order of the pipeline, and what is refused before any container starts."""

import asyncio
import json

import pytest

from runrig._internal.agent.isolators.cgroups import limits
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.factory import build_pipeline
from runrig._internal.agent.isolators.features import parse_isolation
from runrig._internal.agent.isolators.interface import Isolator, Launch, LaunchError
from runrig._internal.agent.isolators.pipeline import Pipeline
from runrig._internal.base.errors import Refusal, StartupError
from runrig._internal.resources import NOTHING, from_wire
from runrig._internal.validation.container import check_container
from runrig.wire import codec, mesos
from tests.containers.rig import in_docker, in_image, mounted, on_host


def launch_of(kind="task", mem=0, **fields):
    resources = from_wire((mesos.Resource("mem", "SCALAR", scalar=mesos.Value.Scalar(mem)),))
    return Launch(id="c", kind=kind, sandbox="/", account=None, resources=resources, **fields)


class Noting(Isolator):
    def __init__(self, name, notes, step=lambda: None):
        self._name, self._notes, self._step = name, notes, step

    def prepare(self, launch):
        self._notes.append(f"+{self._name}")
        return self._step()

    def destroy(self, launch):
        self._notes.append(f"-{self._name}")


def test_a_plain_task_passes_both_ways_without_an_event_loop():
    pipeline = Pipeline([Noting("a", notes := []), Noting("b", notes)])
    pipeline.prepare(launch := launch_of(), notes.append)
    pipeline.destroy(launch, notes.append)
    assert notes == ["+a", "+b", None, "-b", "-a", None]


@pytest.mark.parametrize("fails", [False, True])
def test_only_what_has_begun_is_undone_after_a_failure_or_a_kill(fails):
    async def step():
        if not fails:
            await asyncio.Event().wait()
        raise LaunchError("no")

    async def scenario():
        pipeline = Pipeline([Noting("a", notes), Noting("b", notes, step), Noting("c", notes)])
        answered = asyncio.get_running_loop().create_future()
        pipeline.prepare(launch := launch_of(), answered.set_result)
        if fails:
            assert str(await answered) == "no"
        pipeline.destroy(launch, notes.append)
        await pipeline.close()
        assert answered.done() == fails

    notes = []
    asyncio.run(scenario())
    assert notes == ["+a", "+b", "-b", "-a", None]


@pytest.mark.parametrize(
    ("kind", "mem", "limit", "megabytes"),
    [
        ("task", 100, {}, 132),
        ("executor", 100, {}, 100),
        ("executor", 1, {}, 64),
        ("task", 100, {"mem": 200.0}, 232),
        ("task", 100, {"mem": float("inf")}, None),
    ],
)
def test_memory_limits(kind, mem, limit, megabytes):
    assert limits.memory_limits(launch_of(kind, mem, limits=limit))[1] == (
        megabytes and megabytes << 20
    )


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        ({"type": "DOCKER"}, "docker.image is needed"),
        (on_host(docker={"image": "a"}), "needs the type DOCKER"),
        (in_docker("a", "name=x"), "must not have 'name'"),
        (in_docker("a", network="USER"), "must name one network"),
        (in_docker("a", port_mappings=[{"host_port": 1, "container_port": 1}]), "BRIDGE or USER"),
        (in_image("a", hostname="two words"), "hostname must be"),
        (on_host(volumes=[mounted("x", csi_volume={"plugin_name": "p"})]), "CSI_VOLUME is not"),
        (
            on_host(volumes=[mounted("x", secret={"type": "REFERENCE"})]),
            "REFERENCE secrets are not",
        ),
        (on_host(volumes=[mounted("../x", host_path={"path": "/a"})]), "container_path must not"),
        (on_host(volumes=[mounted("/", host_path={"path": "/a"})]), "cannot be the root"),
        (on_host(volumes=[mounted("x", sandbox_path={"path": "a/../.."})]), "path must not"),
        (on_host(volumes=[mounted("x", sandbox_path={"path": "/etc"})]), "must be relative"),
        (on_host(volumes=[{"container_path": "x", "mode": "RW"}]), "one of host_path, image and"),
        (on_host(network_infos=[{"name": "a"}] * 2), "names a network twice"),
        (on_host(network_infos=[{"ip_addresses": [{"ip_address": "1;X=y"}]}]), "not an IP address"),
        (on_host(linux_info={"shm_size": 1}), "needs ipc_mode to be PRIVATE"),
        (on_host(rlimit_info={"rlimits": [{"type": "RLMT_CPU", "soft": 1}]}), "soft at most hard"),
    ],
)
def test_containers_that_are_refused(container, expected):
    with pytest.raises(Refusal, match=expected):
        check_container(
            codec.decode(mesos.ContainerInfo, json.dumps(container).encode()), "container"
        )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"isolation": {"cgroups/mem"}, "launcher": None}, "asks for the memory controller"),
        ({"isolation": {"cgroups/cpu"}}, "--launcher=posix rules out"),
        ({"isolation": {"docker/runtime"}}, "names docker/runtime, but runc is not installed"),
        ({"launcher": None, "cgroups_parent": "/absent"}, "=/absent is no cgroup under"),
        ({"nvidia_gpu_devices": (0, 1)}, "as many as --resources has: 0"),
        ({"seccomp_profile_name": "strict.json"}, "has no --seccomp_config_dir"),
    ],
)
def test_an_agent_that_lacks_what_was_asked_for_does_not_start(
    flags, expected, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    config = IsolationConfig(**{"launcher": "posix", "cgroups_hierarchy": tmp_path} | flags)
    with pytest.raises(StartupError, match=expected):
        build_pipeline(config, tmp_path, NOTHING, [])


def test_isolators_as_people_type_them():
    assert parse_isolation("Cgroups/CPU, cgroups/mem,\r\n") == {"cgroups/cpu", "cgroups/mem"}
    with pytest.raises(ValueError, match=r"'cgroups/memory' is not an isolator.*cgroups/mem"):
        parse_isolation("cgroups/memory")
