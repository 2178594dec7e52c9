"""The cache of images, on a directory of archives, with no cluster around it."""

import asyncio
import json
import subprocess

import pytest

from runrig._internal.agent.isolators.config import ImageGc, IsolationConfig, registry_logins
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.images.isolator import ImageIsolator
from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig._internal.agent.isolators.workspaces import Workspaces
from runrig._internal.base.errors import StartupError
from runrig._internal.flags.fields import flags_of
from runrig._internal.resources import NOTHING
from runrig.wire import mesos
from tests.containers.registry import layer
from tests.containers.rig import needs

pytestmark = [needs("runc", "skopeo", "docker-registry"), pytest.mark.xdist_group("images")]


def images_in(directory, **flags):
    config = IsolationConfig(docker_registry=str(directory), **flags)
    return ImageIsolator(
        config, Features(None, set()), Workspaces(directory / "workspaces"), directory
    )


def launch_of(name):
    container = mesos.ContainerInfo("DOCKER", docker=mesos.ContainerInfo.DockerInfo(name))
    return Launch(
        id=name, kind="task", sandbox="/", account=None, resources=NOTHING, container=container
    )


def test_an_archive_is_unpacked_and_removed_once_it_is_unused_and_the_disk_is_short(
    registry, tmp_path
):
    source = f"docker://{registry.push('saved', layer(('saved', b'')))}"
    command = ["skopeo", "copy", "--src-tls-verify=false", source, "docker-archive:saved.tar"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    async def scenario():
        images = images_in(tmp_path, image_gc_config=ImageGc(1.0, mesos.DurationInfo(10**7)))
        await images.recover({}, None)
        await images.prepare(launch := launch_of("saved"))
        await images.prune_images(())
        assert list(tmp_path.glob("images/layers/*/files/saved"))
        with pytest.raises(LaunchError, match=r"archive, .*/absent:latest\.tar"):
            await images.prepare(launch_of("absent"))
        with pytest.raises(StartupError, match="another agent uses"):
            await images_in(tmp_path).recover({}, None)
        images.destroy(launch)
        async with asyncio.timeout(40):
            while list(tmp_path.glob("images/layers/*")):
                await asyncio.sleep(0.01)
        await images.close()

    asyncio.run(scenario())


def test_a_newer_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/format").write_text("runrig images 3\n")
    with pytest.raises(StartupError, match="not a store of images in this release's format"):
        asyncio.run(images_in(tmp_path).recover({}, None))
    assert [path.name for path in (tmp_path / "images").iterdir()] == ["format"]


def test_a_containers_record_that_a_power_cut_has_emptied_does_not_stop_recovery(tmp_path):
    (tmp_path / "workspaces/ended").mkdir(parents=True)
    (tmp_path / "workspaces/ended/images").touch()

    async def scenario():
        images = images_in(tmp_path)
        await images.recover({"ended": (launch := launch_of("ended"))}, None)
        assert launch.writable_layer == str(tmp_path / "workspaces/ended/changes")
        await images.close()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "document",
    [
        '{"auths": {"hub": {"auth": "YTpi", "email": "a@b"}}, "detachKeys": "x"}',
        '{"auths": {"hub": {"username": "a", "password": "b"}}}',
        '\ufeff{"hub": {"auth": "YTpi"}}\r\n',
    ],
)
def test_each_form_of_dockers_config(document, tmp_path):
    (tmp_path / ".dockercfg").write_text(document)
    for given in (document, f"{tmp_path}/.dockercfg"):
        logins = flags_of(IsolationConfig)["docker_config"].parser.parse(given)
        assert json.loads(logins)["auths"]["hub"]["auth"] == "YTpi"


def test_a_config_that_keeps_its_logins_in_a_helper_is_refused():
    with pytest.raises(ValueError, match="credential helpers are not supported"):
        registry_logins(b'{"auths": {"hub": {}}, "credsStore": "desktop"}')
