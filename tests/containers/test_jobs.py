"""Jobs in images, through the command line."""

import grp
import pwd
import tarfile

from tests.cli.jobs.user import User, sh
from tests.containers.registry import layer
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
    calling = user.ok("run", f"--image={image}", *sh('echo "${RUNRIG_MASTER#*:} $RUNRIG_TOKEN"'))
    assert calling.startswith(f"{cluster.master.port} 2.0.1~")

    options = f"--image={image}", f"--send={tmp_path}/sent", f"--mount={tmp_path}/mounted:/in:ro"
    job = user.submit(*options, *sh("cat note /in/note > $RUNRIG_OUT/both && ! touch /in/more"))
    user.ok("wait", job)
    user.ok("get", job, tmp_path / "results")
    assert (tmp_path / "results/0/both").read_text() == "sent\nmounted\n"
    follower = f"--image={image}", f"--after-each={job}"
    assert user.ok("run", *follower, *sh("cat $RUNRIG_IN/both")) == "sent\nmounted\n"


def test_a_job_runs_one_digest_on_all_agents_and_after_a_restart(cluster, registry, base, tmp_path):
    cluster.start_master()
    first = cluster.start_agent("cpus:2;mem:2048", hostname="first")
    user = User(cluster)
    image = registry.push("moved:1", base, layer(("version", b"1\n")))
    digest = registry.descriptors["moved:1"]["digest"]
    wait = "cat /version; until test -e /shared/go; do sleep 0.05; done"
    options = f"--image={image}", f"--mount={tmp_path}:/shared"
    old = user.submit(*options, "--array=1-2", "--cpus=2", *sh(wait))
    user.until(f"{old}.1", "running")

    registry.push("moved:1", base, layer(("version", b"2\n")))
    cluster.master.restart()
    cluster.wait_registered(first)
    cluster.start_agent("cpus:2;mem:2048", hostname="second")
    user.until(f"{old}.2", "running")
    (tmp_path / "go").touch()
    gang = user.submit(*options, "--nodes=2", *sh("cat /version"))
    user.ok("wait", old, gang)
    logs = [
        user.ok("logs", task).strip() for task in (f"{old}.1", f"{old}.2", f"{gang}.0", f"{gang}.1")
    ]
    assert logs == ["1", "1", "2", "2"]
    assert f"image {digest}" in user.ok("status", old)

    missing = user.run("run", f"--image={image}x", "--", "true")
    assert (missing.returncode, "manifest unknown" in missing.stderr) == (125, True)


def test_a_job_has_its_user_and_a_directory_to_write_to(cluster, registry, base):
    cluster.start_master()
    cluster.start_agent("cpus:8;mem:2048")
    nobody = pwd.getpwnam("nobody")
    others = f"taken:x:{nobody.pw_uid}:1::/:/bin/sh\nnobody:x:9:9::/:/bin/sh".encode()
    files = layer(
        ("store/passwd", others),
        ("etc/passwd", tarfile.SYMTYPE, "/store/passwd"),
        ("app/code", b"code"),
        ("closed", tarfile.DIRTYPE, "", {"mode": 0o700}),
        ("closed/app/code", b"hidden"),
    )
    usual = registry.push("homely:usual", base, files, WorkingDir="/app", Env=["USER=builder"])
    closed = registry.push("homely:closed", base, files, WorkingDir="/closed/app")
    script = "touch made && echo $USER $(id -un) $(id -gn) $(id -u nobody) $PWD $(cat code)"
    specs = [
        {"image": usual},
        {"image": closed},
        {"image": usual, "cwd": "/new/place", "env": {"USER": "mine"}},
        {"image": usual, "mount": ["/usr:tools:ro"]},
    ]
    jobs = [spec | {"command": ["sh", "-c", f"({script}) 2>/dev/null"]} for spec in specs]
    answer = cluster.master.request("POST", "/jobs/submit", {"jobs": jobs, "user": "nobody"})
    assert answer.status == 200, answer
    user = User(cluster)
    user.ok("wait", *"1234")
    known = f"nobody {grp.getgrgid(nobody.pw_gid).gr_name} {nobody.pw_uid}"
    assert [user.ok("logs", job).strip() for job in "1234"] == [
        f"nobody {known} /app code",
        f"nobody {known} /mnt/mesos/sandbox",
        f"mine {known} /new/place",
        f"nobody {known} /mnt/mesos/sandbox",
    ]
