"""`runrig exec` in an image."""

from tests.cli.jobs.user import User, sh
from tests.containers.rig import needs
from tests.support.processes import sleepers
from tests.support.waiting import eventually

pytestmark = needs("runc", "skopeo", "docker-registry", "busybox")


def test_it_is_in_the_container_and_leaves_nothing_there(cluster, image):
    user = User(cluster.start("cpus:2;mem:2048"))
    facts = 'echo "$(id; pwd; hostname; umask; ls /bin; echo $TMPDIR)"'
    wait = "until test -e /tmp/go; do sleep 0.1; done"
    job = user.submit(f"--image={image}", *sh(f"{facts}; {wait}"))
    user.until(job, "running")
    assert user.ok("exec", job, *sh(facts)) == eventually(lambda: user.ok("logs", job))
    assert "Cannot run 'bash'" in user.fails("exec", job, "--", "bash", code=127)

    detach = "(busybox setsid sh -c 'echo; exec sleep 71003 > /dev/null 2>&1' &) | cat"
    user.ok("exec", job, *sh(detach))
    assert sleepers(71003) == 0
    assert user.run("exec", job, *sh(f"{detach}; touch /tmp/go; sleep 71003")).returncode == 137
    user.until(job, "succeeded")
    assert (sleepers(71003), user.tasks(job)[0]["attempts"][0]["killed_processes"]) == (0, 0)
