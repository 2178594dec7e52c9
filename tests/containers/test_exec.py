"""`runrig exec` in an image, and where no cgroup says whose its processes are."""

import subprocess
import sys
from urllib.request import urlopen

from runrig.jobs import Client
from tests.cli.jobs.user import User, sh
from tests.containers.rig import Rig, needs
from tests.support.processes import sleepers
from tests.support.server import RUNRIG
from tests.support.waiting import eventually


@needs("runc", "skopeo", "docker-registry", "busybox")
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


def test_without_cgroups_its_server_and_its_memory_are_still_the_tasks(cluster):
    Rig(cluster, launcher="posix")
    user = User(cluster)
    job = user.submit("--mem=128M", "--", "sleep", "600")
    user.until(job, "running")
    server = [sys.executable, "-um", "http.server", "--bind=127.0.0.1", "0"]
    command = [*RUNRIG, "exec", f"--master={user.master}", job, "--", *server]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as session:
        try:
            port = int(session.stdout.readline().partition(b" port ")[2].split()[0])
            with Client(user.master) as client, client.job(job).forward(port) as forward:
                assert urlopen(f"http://127.0.0.1:{forward.local_port}/").status == 200
        finally:
            session.kill()
    hog = "import time; held = b'x' * (200 << 20); time.sleep(60)"
    assert "Memory limit" in user.fails("exec", job, "--", sys.executable, "-c", hog, code=137)
