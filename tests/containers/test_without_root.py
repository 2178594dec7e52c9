"""What an agent can do as an ordinary user."""

import contextlib
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

import runrig
from tests.cli.jobs.user import User, sh
from tests.containers.registry import layer
from tests.containers.rig import (
    RESOURCES,
    Rig,
    in_docker,
    in_image,
    mounted,
    needs,
    secret,
    servers_apart,
)
from tests.support import server
from tests.support.builders import scalars

pytestmark = [
    needs("runc", "skopeo", "docker-registry", "busybox", "setpriv"),
    pytest.mark.xdist_group("rootless"),
]
SHOW = 'echo "[$CUDA_VISIBLE_DEVICES]"'
AS_NOBODY = (
    "setpriv",
    "--reuid=nobody",
    "--regid=nogroup",
    "--clear-groups",
    "env",
    "HOME=/tmp",
    "XDG_CONFIG_HOME=/nonexistent",
    "RUNRIG_ETC_DIR=/nonexistent",
)


def script_that_opens(*needed):
    """Python and the project may be in root's home. Show them, and nothing else that is there."""
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 1}
    places = [shlex.quote(str(path)) for path in needed]
    return "\n".join(
        [
            *(f"exec {number}< {place}" for number, place in enumerate(places, 3)),
            *(
                f"mount -t tmpfs open {shlex.quote(str(path))}"
                for path in sorted(closed, reverse=True)
            ),
            *(
                f"mkdir -p {place}; mount -c --bind /proc/self/fd/{number} {place}"
                for number, place in enumerate(places, 3)
            ),
        ]
    )


@pytest.fixture(scope="module")
def rig(request, new_cluster):
    needed = {Path(sys.base_prefix), Path(sys.prefix), Path(runrig.__file__).parent}
    needed |= {Path(pytest.__file__).parents[1]}
    spawn = server.Server.spawn

    def spawn_as_owner(self, **flags):
        shutil.chown(self.work_dir, "nobody")
        spawn(self, **flags)

    with contextlib.ExitStack() as stack:
        stack.enter_context(servers_apart(script_that_opens(*sorted(needed)), *AS_NOBODY))
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(
            server.Server, "spawn", spawn_as_owner
        )
        cluster = request.node.cluster = stack.enter_context(new_cluster())
        rig = Rig(cluster, f"{RESOURCES};gpus:4", switch_user=False)
        yield stack.enter_context(contextlib.closing(rig))


def test_it_says_what_it_cannot_enforce(rig):
    assert "no cgroups, limiting nothing; images without root" in rig.agent.log.read_text()


def test_an_image_with_volumes_and_a_check(rig, registry, base):
    name = registry.push("rootless", base, layer(("bin/.wh.wget", b"")), User="app")
    check = {"type": "COMMAND", "command": {"value": "touch /checked"}, "delay_seconds": 0}
    volumes = [
        mounted("/key", secret=secret("hush")),
        mounted("/host", "RO", host_path={"path": "/usr"}),
    ]
    script = "until test -e /checked; do sleep 0.05; done; "
    script += "test -d /host/bin -a ! -e /bin/wget && cat /key"
    assert rig.output(script, in_image(name, volumes=volumes), health_check=check) == "hush"
    assert not list((rig.agent.work_dir / "workspaces").iterdir())


def test_layers_and_read_only_submounts(rig, registry, base):
    closed = {"mode": 0, "uid": 5, "pax_headers": {"SCHILY.xattr.user.overlay.opaque": "y"}}
    lower = layer(("a/old", b""), ("d/f", b"linked", {"mode": 0}))
    upper = layer(
        *((".wh.a", b""), ("a/new", b"")),
        *(("d", tarfile.DIRTYPE, "", closed), ("d/g", tarfile.LNKTYPE, "d/f")),
        ("bin", tarfile.DIRTYPE, "", closed),
    )
    volumes = [mounted("/host", "RO", host_path={"path": "/dev"})]
    script = "echo /a/* /d/*; cat /d/g; grep -q ' /host/shm [^ ]* ro,' /proc/self/mounts"
    container = in_image(registry.push("unrooted", base, lower, upper), volumes=volumes)
    assert rig.output(script, container) == "/a/new /d/f /d/g\nlinked"


def test_a_job_in_an_image_is_root_there_and_can_write(rig, registry, base):
    name = registry.push("nameless", base, layer(("etc/.wh.passwd", b"")), WorkingDir="/bin")
    user, script = User(rig.cluster), "touch made && echo $USER $(id -un) $PWD"
    assert user.ok("run", f"--image={name}", *sh(script)).strip() == "root root /bin"


def test_what_needs_root_is_refused_by_name(rig, image):
    assert rig.output("echo $$", in_docker(image)) == "1"
    assert "does not run as root" in rig.run("true", in_docker(image, network="BRIDGE")).failure


def test_counted_gpus_are_distinct_for_tasks_and_the_tasks_of_groups(rig):
    first = rig.start(f"{SHOW}; sleep 600", extra=scalars(gpus=2))
    rig.framework.offer(gpus=2)
    member = (
        f"{SHOW}; touch ../$$.ready; until test $(ls ../*.ready | wc -l) = 2; do sleep 0.1; done"
    )
    group, tasks = rig.launch_group(*[(member, {"extra": scalars(gpus=1)})] * 2)
    seen = [rig.said(first), *(rig.member_output(group, task) for task in tasks)]
    assert seen == ["[0,1]", "[2]", "[3]"]
    rig.stop(first)
    assert (
        rig.output(SHOW, offer=rig.framework.offer(gpus=4, cpus=1), extra=scalars(gpus=4))
        == "[0,1,2,3]"
    )
