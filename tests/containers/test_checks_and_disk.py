"""Fetching, checks, disk quotas and volumes for a task that has an image."""

from pathlib import Path

import pytest

from tests.conformance.test_checks import OFTEN, checked, health_check, healthy
from tests.containers.rig import as_user, in_image, needs, shared_rig
from tests.support.builders import reserved, scalar, tagged, volume

pytestmark = [
    needs("runc", "skopeo", "docker-registry", "busybox"),
    pytest.mark.xdist_group("images"),
]


@pytest.fixture(scope="module")
def rig(request, new_cluster, registry):
    flags = {"enforce_container_disk_quota": True, "container_disk_watch_interval": "100ms"}
    flags["docker_registry"] = f"http://{registry.address}"
    with shared_rig(request, new_cluster, **flags) as rig:
        yield rig


def test_a_task_is_checked_in_its_image_and_its_changes_count_as_disk(rig, image, tmp_path):
    (tmp_path / "page").write_text("fetched")
    port = rig.cluster.free_port()
    script = (
        f"touch /mark; busybox httpd -p 127.0.0.1:{port}; until test -e go; do sleep 0.1; done;"
        "head -c 12000000 /dev/urandom > /big; sleep 600"
    )
    task = rig.start(
        {"value": script, "uris": [{"value": f"{tmp_path}/page"}]},
        in_image(image),
        health_check=health_check("COMMAND", value="test -e /mark && grep fetched page"),
        check={"type": "HTTP", "http": {"port": port, "path": "/page"}} | OFTEN,
        extra=[scalar("disk", 10)],
    )
    served = checked("http", status_code=200)
    rig.framework.status(task, "TASK_RUNNING", lambda s: healthy(True)(s) and served(s))
    rig.restart_agent()
    Path(rig.cluster.sandbox(task), "go").touch()
    assert rig.end_of(task)["reason"] == "REASON_CONTAINER_LIMITATION_DISK"


def test_a_volume_with_an_absolute_path_belongs_to_its_tasks_user(rig, image):
    disk = reserved(scalar("disk", 8))
    reserve, create = tagged("RESERVE", resources=[disk]), tagged("CREATE", volumes=[volume(disk)])
    rig.framework.accept(rig.framework.offer(disk=8), reserve, create)
    offer = rig.framework.offer(lambda offer: offer.volumes, cpus=1)
    command = as_user("nobody", "touch /data/made && ls /data")
    wanted = [volume(disk, path="/data")]
    assert rig.output(command, in_image(image), offer=offer, extra=wanted) == "made"
