"""An array outlives each of the processes that run it."""

import psutil

from tests.cli.jobs.user import User, sh
from tests.cli.program import started
from tests.support.waiting import DEADLINE, eventually, settles
from tests.support.workloads import running
from tests.support.zookeeper import shares_zookeeper

TASKS = 2000
SLOTS = "cpus:16;mem:16384"
LONG_ENOUGH = 300


class Sweep:
    """Its last task waits for `finish`, so that every fault meets an unfinished job."""

    def __init__(self, cluster, folder):
        self._cluster, self._done, self._gate = cluster, folder / "done", folder / "gate"
        self._done.touch()
        wait = f"[ {{index}} != {TASKS} ] || until [ -e {self._gate} ]; do sleep 0.1; done"
        script = f"{wait}; echo {{index}} >> {self._done}"
        self.job = User(cluster).submit(f"--array=1-{TASKS}", *sh(script))

    def _indexes(self):
        return sorted(map(int, self._done.read_text().split()))

    def reach(self, count):
        eventually(lambda: len(self._indexes()) >= count, LONG_ENOUGH)

    def finish(self):
        self.reach(TASKS - 1)
        self._gate.touch()
        User(self._cluster).ok("wait", self.job)
        assert self._indexes() == list(range(1, TASKS + 1))


def queue_processes(master):
    return psutil.Process(master.process.pid).children()


def test_an_array_survives_sigkill_of_the_queue_the_master_and_the_agent(cluster, tmp_path):
    cluster.start(SLOTS)
    User(cluster).ok("status")
    assert not queue_processes(cluster.master) and not cluster.frameworks()
    sweep = Sweep(cluster, tmp_path)
    sweep.reach(300)
    (queue,) = queue_processes(cluster.master)
    queue.kill()

    sweep.reach(700)
    (queue,) = queue_processes(cluster.master)
    cluster.master.kill()
    eventually(lambda: not running(queue.pid))
    cluster.master.start()

    sweep.reach(1200)
    cluster.agent.restart()
    sweep.finish()
    assert len(cluster.frameworks()) == 1
    (row,) = cluster.master.get("/jobs/usage")["rows"]
    assert row["name"] == "default" and row["cpu_hours"] > 0


@shares_zookeeper
def test_an_array_an_upload_and_a_waiting_command_survive_a_fail_over(ensemble, tmp_path):
    ensemble.start_masters(2)
    ensemble.start_agent(SLOTS, launcher="posix")  # Cheaper, and this agent is never killed.
    sweep = Sweep(ensemble, tmp_path)
    (sent := tmp_path / "sent").mkdir()
    (sent / "note").write_text("from the old leader\n")
    options = f"--master={ensemble.url}", f"--after={sweep.job}", f"--send={sent}"
    with started("run", *options, "--", "cat", "note") as later:
        settles(lambda: len(User(ensemble).jobs()), 2)
        sweep.reach(700)
        old = ensemble.master
        old.kill()
        ensemble.await_leader(other_than=old)
        sweep.finish()
        output, notes = later.communicate(timeout=DEADLINE)
    assert (later.returncode, output) == (0, "from the old leader\n"), notes
