"""No task of a job runs twice at once because its agent is away, and none is paused needlessly."""

import contextlib
import itertools
import time

import pytest

from tests.cli.jobs.user import User, sh
from tests.cli.program import started
from tests.support.proxy import Proxy
from tests.support.server import Server
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE, eventually, settles
from tests.support.zookeeper import (
    SESSION_SECONDS,
    Ensemble,
    leads,
    running_zookeeper,
    shares_zookeeper,
)

PINGS = {"agent_ping_timeout": "1secs", "max_agent_ping_timeouts": 3}
LEASE_SECONDS = 5


class Ticker:
    """A job that writes its attempt's number ten times a second, until it is told to finish."""

    def __init__(self, user, folder, *options):
        self._user = user
        self._ticks, self._gate = folder / "ticks", folder / "gate"
        folder.mkdir(exist_ok=True)
        tick = f"echo $RUNRIG_ATTEMPT >> {self._ticks}"
        loop = f"for i in $(seq 3000); do {tick}; [ -e {self._gate} ] && break; sleep 0.1; done"
        self.job = user.submit(*options, *sh(loop))
        eventually(self.ticks)

    def ticks(self):
        return self._ticks.read_text().split() if self._ticks.exists() else []

    def order(self):
        """The attempts, in the order in which they took turns."""
        return [attempt for attempt, _ in itertools.groupby(self.ticks())]

    def goes_on(self, seconds=0):
        """Wait until it ticks after so long. A paused one would need a leader to resume it."""
        end = time.monotonic() + seconds
        eventually(lambda: time.monotonic() > end)
        count = len(self.ticks())
        eventually(lambda: len(self.ticks()) > count + 5, timeout=15)

    def stands_still(self):
        eventually(lambda: time.time() - self._ticks.stat().st_mtime > 1.5)

    def finish(self):
        self._gate.touch()

    def outcomes(self):
        return [attempt["outcome"] for attempt in self._user.tasks(self.job)[0]["attempts"]]


@pytest.mark.parametrize(("leave", "come_back"), [("pause", "resume"), ("kill", "start")])
def test_a_task_is_paused_before_it_is_replaced_and_goes_on_if_it_is_not(
    cluster, tmp_path, leave, come_back
):
    cluster.start("cpus:4;mem:8192", **PINGS)
    user, agent = User(cluster), cluster.agent
    replaced = Ticker(user, tmp_path / "replaced")
    stranded = Ticker(user, tmp_path / "stranded", "--cpus=2")
    once = Ticker(user, tmp_path / "once", "--no-requeue")
    cluster.start_agent("cpus:1.5;mem:8192")
    getattr(agent, leave)()
    eventually(lambda: "2" in replaced.ticks())
    stranded.stands_still()
    getattr(agent, come_back)()
    stranded.goes_on()
    once.goes_on()
    for ticker in (replaced, stranded, once):
        ticker.finish()
        user.until(ticker.job, "succeeded")
    assert (replaced.order(), replaced.outcomes()) == (["1", "2"], ["lost", "succeeded"])
    assert (stranded.order(), stranded.outcomes()) == (["1"], ["succeeded"])
    assert (once.order(), once.outcomes()) == (["1"], ["succeeded"])


def test_run_prints_once_what_a_lost_attempt_and_the_next_wrote_to_one_file(cluster, tmp_path):
    cluster.start("cpus:1;mem:4096", **PINGS)
    script = "echo attempt $RUNRIG_ATTEMPT; [ $RUNRIG_ATTEMPT = 2 ] || sleep 300"
    options = f"--master={User(cluster).master}", f"--output={tmp_path}/log"
    with started("run", *options, *sh(script)) as run:
        assert run.stdout.readline() == "attempt 1\n"
        cluster.start_agent("cpus:1;mem:4096")
        cluster.agent.kill()
        assert (run.stdout.read(), run.wait(DEADLINE)) == ("attempt 2\n", 0)


def test_a_success_that_is_reported_late_stands(cluster, tmp_path):
    cluster.start("cpus:1;mem:4096", **PINGS)
    user, mark = User(cluster), f"{tmp_path}/$RUNRIG_ATTEMPT"
    job = user.submit(*sh(f"touch {mark}; until [ -e {mark}.gate ]; do sleep 0.1; done"))
    eventually((tmp_path / "1").exists)
    cluster.start_agent("cpus:1;mem:4096")
    cluster.agent.kill()
    (tmp_path / "1.gate").touch()
    eventually((tmp_path / "2").exists)
    cluster.agent.start()
    user.until(job, "succeeded")
    outcomes = [attempt["outcome"] for attempt in user.tasks(job)[0]["attempts"]]
    assert outcomes == ["succeeded", "cancelled"]


def test_an_outage_of_a_lone_master_pauses_nothing_even_if_the_agent_restarts(cluster, tmp_path):
    cluster.start("cpus:1;mem:4096", **PINGS)
    ticker = Ticker(User(cluster), tmp_path)
    cluster.master.pause()
    ticker.goes_on(LEASE_SECONDS + 1)
    cluster.master.kill()
    cluster.agent.restart()
    ticker.goes_on(LEASE_SECONDS + 1)
    cluster.master.start()
    ticker.finish()
    settles(ticker.outcomes, ["succeeded"])


def test_an_outage_of_zookeeper_pauses_nothing(request, tmp_path_factory, tmp_path):
    with running_zookeeper(tmp_path_factory.mktemp("zookeeper")) as zookeeper:
        ensemble = Ensemble(tmp_path_factory.mktemp("cluster"), zookeeper.start().new_url())
        with contextlib.closing(ensemble) as request.node.cluster:
            ensemble.start_masters(2, **PINGS)
            ensemble.start_agent("cpus:1;mem:4096")
            ticker = Ticker(User(ensemble), tmp_path)
            zookeeper.kill()
            eventually(lambda: not any(map(leads, ensemble.masters)), SESSION_SECONDS * 10)
            ticker.goes_on(LEASE_SECONDS + 1)
            zookeeper.start()
            ticker.finish()
            ensemble.await_leader()
            user = User(ensemble)
            user.ok("wait", ticker.job)
            assert len(user.tasks(ticker.job)[0]["attempts"]) == 1


@shares_zookeeper
def test_an_agent_that_reaches_none_of_two_masters_has_its_tasks_paused(ensemble, tmp_path):
    proxies = []
    for name in ("master1", "master2"):  # Each is known to agents only by a proxy's address.
        flags = {"hostname": HOST, "zk": ensemble.url, "allocation_interval": "50ms"} | PINGS
        ensemble.masters.append(master := Server(ensemble, name, "master", flags))
        proxies.append(ensemble.cleanup.enter_context(Proxy(master.port)))
        master.spawn(advertise_port=proxies[-1].port)
    eventually(lambda: any("Standing by" in each.log.read_text() for each in ensemble.masters))
    leader = ensemble.await_leader()
    ensemble.start_agent("cpus:1;mem:4096")
    ticker = Ticker(User(ensemble), tmp_path)
    ensemble.start_agent("cpus:1;mem:4096", master=f"{HOST}:{leader.port}")
    with proxies[0].outage(), proxies[1].outage():
        eventually(lambda: "2" in ticker.ticks())
        ticker.goes_on()
    ensemble.wait_registered(ensemble.agent)
    ticker.finish()
    settles(ticker.outcomes, ["lost", "succeeded"])
    assert ticker.order() == ["1", "2"]
