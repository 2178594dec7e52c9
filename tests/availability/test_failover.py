"""Three masters on a real ZooKeeper, with tasks running."""

import contextlib
import json
import threading

from runrig.client import Operator, Scheduler
from runrig.wire import mesos
from runrig.wire.master import Call
from tests.availability.quotas import limits, set_limit
from tests.cli.program import runrig, started
from tests.support.builders import quota, reserved, scalar, tagged, volume
from tests.support.resources import volumes
from tests.support.transport import HOST, OPERATOR, SCHEDULER, send
from tests.support.waiting import DEADLINE, FOREVER, eventually, settles
from tests.support.workloads import Job
from tests.support.zookeeper import leads, shares_zookeeper

pytestmark = shares_zookeeper

DISK = reserved(scalar("disk", 100))
VOLUME = volume(DISK)


class Scene:
    """One agent finds the leader through ZooKeeper, and one through a list. Each runs a task."""

    def __init__(self, ensemble, tmp_path):
        self.ensemble = ensemble
        ensemble.start_masters(3)
        ensemble.start_agent()
        ensemble.start_agent(master=ensemble.addresses)
        set_limit(ensemble.master, "dev", 9)
        assert ensemble.operate("RESERVE_RESOURCES", resources=[DISK]) == 202
        assert ensemble.operate("CREATE_VOLUMES", volumes=[VOLUME]) == 202
        self.framework = framework = ensemble.framework(failover_timeout=FOREVER, checkpoint=True)
        self.jobs = {}
        for agent, extra in zip(ensemble.agents, ([VOLUME], []), strict=True):
            job = Job(tmp_path)
            offer = framework.offer(agent=agent, cpus=4, disk=1024)
            self.jobs[framework.start(job.command, offer=offer, extra=extra)] = job
        self.pids = [job.pid() for job in self.jobs.values()]

    def check_that_nothing_is_lost(self):
        ensemble, framework = self.ensemble, self.framework
        settles(ensemble.tasks, dict.fromkeys(self.jobs, "TASK_RUNNING"))
        assert [job.pid() for job in self.jobs.values()] == self.pids
        assert limits(ensemble.master) == {"dev": 9}
        assert volumes(ensemble.total()).keys() == {"vol"}
        framework.master = ensemble.master
        framework.subscribe()
        for task_id, job in self.jobs.items():
            job.finish()
            framework.status(task_id, "TASK_FINISHED")
        framework.offer(lambda offer: offer.volumes)


def redirect(master, method="GET", path="/redirect", body=None):
    response = master.request(method, path, body)
    return response.status, response.headers.get("Location")


@contextlib.contextmanager
def subscriptions(masters):
    """A list that gains the leader's port whenever a scheduler of `runrig.client` subscribes."""
    ports = []
    info = mesos.FrameworkInfo("root", "follower", role="idle", failover_timeout=FOREVER)

    def follow():
        for event in scheduler.events():
            if event.subscribed:
                scheduler.suppress()
                ports.append(event.subscribed.master_info.port)

    with Scheduler(info, masters) as scheduler:
        (thread := threading.Thread(target=follow)).start()
        try:
            eventually(lambda: ports)
            yield ports
        finally:
            scheduler.close()
            thread.join()


def test_the_leader_is_killed(ensemble, tmp_path):
    scene, old = Scene(ensemble, tmp_path), ensemble.master
    with started("emulate", f"--master={ensemble.url}", "--count=300"):
        settles(lambda: len(old.get("/slaves")["slaves"]), 302)
        old.kill()
        # A command waits for the election.
        result = runrig("role", "list", "--json", f"--master={ensemble.addresses}")
        assert (result.returncode, "dev" in result.stdout) == (0, True), result.stderr
        new = ensemble.await_leader()
        settles(lambda: sum(agent["active"] for agent in new.get("/slaves")["slaves"]), 302)
    scene.check_that_nothing_is_lost()

    old.spawn()
    eventually(lambda: not leads(old) and old.log.read_text().count("Standing by"))
    settles(lambda: redirect(old), (307, f"//localhost:{new.port}"))


def test_the_leader_is_paused_past_its_session_and_resumed(ensemble, tmp_path):
    scene, old = Scene(ensemble, tmp_path), ensemble.master
    # This agent knows of no other master, so its link to the old leader stays open.
    loyal = ensemble.start_agent(master=f"{HOST}:{old.port}")
    offer = scene.framework.offer(agent=loyal)
    with (
        subscriptions(ensemble.url) as by_zookeeper,
        subscriptions(ensemble.addresses) as by_list,
        Operator(ensemble.addresses) as operator,
    ):
        operator.agents()
        old.pause()
        launch = threading.Thread(target=try_to_launch, args=(scene.framework, offer, tmp_path))
        launch.start()
        change = tagged("UPDATE_QUOTA", quota_configs=[quota("late", limits={"cpus": 1})])
        late = send(old.port, "POST", OPERATOR, change, None)

        port = operator.call(Call("GET_MASTER")).get_master.master_info.port
        new = ensemble.await_leader(other_than=old)
        assert port == new.port
        settles(lambda: (by_zookeeper, by_list), ([old.port, new.port],) * 2)
    settles(ensemble.tasks, dict.fromkeys(scene.jobs, "TASK_RUNNING"))

    old.resume()
    launch.join()
    with contextlib.closing(late), contextlib.suppress(ConnectionError):
        assert late.getresponse().status in (307, 503)
    eventually(lambda: scene.framework.stream.ended)
    settles(lambda: redirect(old), (307, f"//localhost:{new.port}"))
    ensemble.wait_registered(loyal)
    scene.check_that_nothing_is_lost()
    assert not (tmp_path / "launched").exists()

    # It can lead again, and has what was written meanwhile.
    set_limit(new, "dev", 6)
    for other in set(ensemble.masters) - {old}:
        other.process.terminate()
        assert other.process.wait(DEADLINE) == 0
    assert limits(ensemble.await_leader()) == {"dev": 6}
    assert "Traceback" not in old.log.read_text()


def try_to_launch(framework, offer, folder):
    with contextlib.suppress(AssertionError, OSError):
        framework.launch(f"touch {folder}/launched", offer=offer)


def test_standbys_redirect_all_but_what_is_about_themselves(ensemble, zookeeper):
    credentials = "masters:pass@word"
    ensemble.url = zookeeper.new_url(credentials)
    leader = ensemble.start_masters(2)
    (standby,) = set(ensemble.masters) - {leader}
    there = f"//localhost:{leader.port}"
    assert redirect(standby) == redirect(standby, path="/master/redirect") == (307, there)
    for path in ("/", "/state?jsonp=f", "/master/tasks", "/jobs"):
        assert redirect(standby, path=path) == (307, there + path)
    for path in (OPERATOR, SCHEDULER):
        assert redirect(standby, "POST", path, tagged("SUBSCRIBE")) == (307, there + path)
    assert standby.request("GET", "/health").status == 200
    assert standby.get("/metrics/snapshot")["master/elected"] == 0

    public_url = ensemble.url.replace(f"{credentials}@", "")
    assert standby.get("/flags")["flags"]["zk"] == public_url
    agent = ensemble.start_agent(master=ensemble.url)
    assert agent.get("/flags")["flags"]["master"] == public_url
    assert not any("pass@word" in server.log.read_text() for server in ensemble.servers)

    # What Mesos's clients rely on. They need no password for it.
    path = public_url.partition(zookeeper.address)[2]
    with zookeeper.client() as client:
        first, second, other = sorted(client.get_children(path))
        info = json.loads(client.get(f"{path}/{first}")[0])
    assert (first[:10], second[:10], other) == ("json.info_", "json.info_", "log_replicas")
    assert info["pid"] == f"master@{HOST}:{leader.port}"
    assert info["address"] == {"hostname": "localhost", "ip": HOST, "port": leader.port}
    with Operator(public_url) as operator:
        assert [one.agent_info.id.value for one in operator.agents().agents] == [agent.id]
