"""Jobs in images, through the command line."""

from tests.cli.jobs.user import User, sh
from tests.containers.rig import needs

pytestmark = needs("runc", "skopeo", "docker-registry", "busybox")


def test_a_job_in_an_image_has_its_mount_what_was_sent_and_its_results(
    cluster, registry, image, tmp_path
):
    cluster.start_master()
    cluster.start_agent("cpus:2;mem:2048", docker_registry=f"http://{registry.address}")
    user = User(cluster)
    for name in ("sent", "mounted"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "note").write_text(f"{name}\n")
    fresh = '[ "$PWD" = "$MESOS_SANDBOX" -a ! -e /usr/bin/env ] && echo "$PATH"'
    assert "/nowhere" not in user.ok("run", f"--image={image}", *sh(fresh), PATH="/nowhere")

    options = f"--image={image}", f"--send={tmp_path}/sent", f"--mount={tmp_path}/mounted:/in:ro"
    job = user.submit(*options, *sh("cat note /in/note > $RUNRIG_OUT/both && ! touch /in/more"))
    user.ok("wait", job)
    user.ok("get", job, tmp_path / "results")
    assert (tmp_path / "results/0/both").read_text() == "sent\nmounted\n"
