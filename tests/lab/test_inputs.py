"""$RUNRIG_IN, between agents that share no directory."""

import shutil
import signal

import pytest

from tests.cli.jobs.user import sh
from tests.support.local_users import needs_root
from tests.support.waiting import eventually

pytestmark = [needs_root, pytest.mark.xdist_group("lab")]
FIRST, SECOND = "--on=host=agent1.localhost", "--on=host=agent2.localhost"


def test_results_reach_the_next_stages_on_another_agent(lab, scratch):
    user = lab.nobody
    write = "[ {index} = 3 ] || (umask 077; echo {index} > $RUNRIG_OUT/n)"
    first = user.submit(FIRST, "--array=1-3", *sh(write))
    spoil = "cat $RUNRIG_IN/* > $RUNRIG_OUT/n; echo spoilt > $RUNRIG_IN/n"
    options = "--name=second", "--array=1-3", f"--results={scratch}/second"
    user.submit(SECOND, *options, f"--after-each={first}", *sh(spoil))
    show = "cd $RUNRIG_IN; stat -c '%U %a' sh/1/n; find sh -empty; grep -r . | sort"
    shown = user.ok("run", FIRST, f"--results-of={first}", "--results-of=second", *sh(show))
    assert shown.split() == [
        *("nobody", "600", "sh/3"),
        *("second/1/n:1", "second/2/n:2", "sh/1/n:1", "sh/2/n:2"),
    ]
    assert not list(lab.cluster.root.glob("*/jobs/*/*/runrig-in"))

    assert "belongs to 'nobody'" in lab.www_data.fails("submit", f"--results-of={first}", *sh(":"))
    assert "its own user's" in lab.operator.fails("submit", f"--results-of={first}", *sh(":"))

    (sandbox,) = lab.cluster.root.glob(f"*/jobs/*/{first}.2.1")
    shutil.rmtree(sandbox)
    failed = user.run("run", SECOND, f"--results-of={first}", *sh("echo started"))
    assert (failed.returncode, failed.stdout) == (125, "")
    assert f"the results of task {first}.2 on agent1.localhost are gone" in failed.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_agent_that_restarts_while_it_copies_costs_no_attempt(lab, number):
    user, (holder, reader) = lab.nobody, lab.cluster.agents
    first = user.submit(FIRST, *sh("echo whole > $RUNRIG_OUT/n"))
    user.ok("wait", first)
    holder.pause()
    try:
        job = user.submit(SECOND, "--no-requeue", f"--after-each={first}", *sh("cat $RUNRIG_IN/n"))
        eventually(lambda: list(lab.cluster.root.glob(f"*/jobs/{job}-*/*/tmp/runrig-in.draft")))
        reader.process.send_signal(number)
        reader.process.wait()
    finally:
        holder.resume()
    reader.start()
    user.ok("wait", job)
    assert user.ok("logs", job).split() == ["whole"]
