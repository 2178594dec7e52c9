"""A task calls its cluster through a fail-over, whichever way its agent finds the leader."""

import shlex

from tests.cli.jobs.user import User, sh
from tests.support.server import RUNRIG
from tests.support.waiting import eventually
from tests.support.zookeeper import shares_zookeeper

pytestmark = shares_zookeeper


def test_a_task_on_an_agent_that_knows_only_zookeeper_submits_to_the_next_leader(
    ensemble, tmp_path
):
    ensemble.start_masters(2)
    ensemble.start_agent()
    user = User(ensemble)
    user.master = ensemble.addresses
    script = f"""echo "$RUNRIG_MASTER" > {tmp_path}/masters
        until [ -e {tmp_path}/go ]; do sleep 0.05; done
        {shlex.join(map(str, RUNRIG))} run --mem 64M -- echo child"""
    driver = user.submit("--mem=64M", *sh(script))
    eventually((tmp_path / "masters").exists)
    ensemble.master.kill()
    (tmp_path / "go").touch()
    user.ok("wait", driver)
    assert user.ok("logs", driver) == "child\n"
    masters = (tmp_path / "masters").read_text()
    assert (masters.count(","), "zk" in masters) == (1, False)
