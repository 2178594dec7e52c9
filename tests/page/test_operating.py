"""What an operator sees, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.page.prefix_proxy import PREFIX, prefix_proxy
from tests.support import lending
from tests.support.builders import duration, labels, reserved, scalar, volume
from tests.support.waiting import FOREVER

pytestmark = pytest.mark.xdist_group("browser")
OUTAGE = "net::ERR_", "status of 503"  # A master answers so while it starts.
HTML = '<img src=x onerror="document.title=1"><b>bold</b>'


def test_an_empty_cluster_says_what_to_do_and_the_page_outlasts_its_master(cluster, tab):
    master = cluster.start_master()
    tab.open(master.port)
    tab.shows(f"runrig agent --master=127.0.0.1:{master.port}")
    tab.check_looks()
    cluster.start_agent()
    tab.shows("0 of 4 allocated")
    tab.shows("runrig submit")
    assert not tab.errors

    master.kill()
    tab.shows("The connection to the master is lost")
    tab.shows("0 of 4 allocated")
    cluster.agent.kill()
    master.start()
    tab.shows("The master failed over")
    expect(tab.card("Needs attention")).to_contain_text(re.compile("1 agent lost.*agent1.local"))
    tab.check_looks()
    tab.tolerate(*OUTAGE)


def test_the_page_follows_a_deposed_master_to_the_new_leader(ensemble, tab):
    deposed = ensemble.start_masters(2)
    ensemble.start_agent()
    tab.open(deposed.port, "agents")
    tab.shows("agent1.localhost")

    deposed.kill()
    leader = ensemble.await_leader(other_than=deposed)
    deposed.spawn()
    expect(tab.page).to_have_url(f"http://localhost:{leader.port}/#/agents")
    tab.shows("agent1.localhost")
    tab.base = tab.base, f"http://localhost:{leader.port}/"
    tab.tolerate(*OUTAGE)


def test_a_preemption_is_watched_to_its_end(cluster, tab):
    lending.start(cluster, owner=1)
    guest, tasks = lending.borrow(cluster)
    tab.open(cluster.master.port, "roles")
    expect(tab.row("owner")).to_contain_text("lent 1")
    expect(tab.row("guest")).to_contain_text("borrowed 1")
    tab.check_looks()

    owner = lending.claim(cluster)
    tab.follow("Overview")
    tab.follow("1 task about to be preempted")
    expect(tab.row(tasks[-1])).to_contain_text(re.compile(r"in\s.*owner.*below its guarantee"))
    tab.check_looks()

    # The grace has let the test take its time. A new ask gets a short one.
    owner.send("REQUEST", requests=[])
    tab.shows("No task is being asked")
    short = {"role": "guest", "grace_seconds": 1}
    cluster.master.ok("UPDATE_QUOTA", quota_configs=[short])
    owner.send("REQUEST", requests=[lending.request()])
    expect(tab.card("Recent kills")).to_contain_text(re.compile(f"{tasks[-1]}.*killedowner"))
    tab.shows("No task is being asked")
    guest.status(tasks[-1], "TASK_KILLED")
    tab.follow(tasks[-1])
    tab.shows("Preempted to make room for role 'owner'")


def test_a_hoarder_is_named_and_its_frameworks_state_is_shown(cluster, tab):
    """As in ngageoint/scale#1516, where nothing said who held the cluster."""
    cluster.start(offer_hold="1secs")
    hoarder = cluster.framework(roles=["hoarder"], name="Magpie")
    hoarder.offer(cpus=4)
    tab.open(cluster.master.port)
    expect(tab.card("Needs attention")).to_contain_text(re.compile(r"Magpie is hoarding.*4\sCPUs"))
    tab.follow("Magpie")
    expect(tab.card("Offers held")).to_contain_text("agent1.localhost")

    worker = cluster.framework(roles=["worker", "idle"], name="Bee")
    worker.send("SUPPRESS", roles=["idle"])
    worker.start(cpus=1, refuse=FOREVER)
    worker.send("REQUEST", requests=[lending.request(cpus=64, role="worker")])
    tab.follow("Frameworks")
    expect(tab.row("Magpie")).to_contain_text("hoarding")
    expect(tab.row("Bee")).to_contain_text("idle suppressed")
    tab.check_looks()
    tab.follow("Bee")
    expect(tab.card("Filters")).to_contain_text(re.compile(r"agent1.*in\s(59\smin|1\sh)"))
    expect(tab.card("Demand")).to_contain_text("64 CPUs")
    tab.shows("The request is too big")
    tab.check_looks()


def test_an_agent_shows_its_volumes_sandboxes_and_drain(cluster, framework, tab):
    ended = framework.run("mkdir out; echo 42 > out/answer; ln -s out all; ln -s answer out/best")
    running = framework.start(cpus=2)
    disk = reserved(scalar("disk", 100))  # After the launches, since this rescinds offers.
    assert cluster.operate("RESERVE_RESOURCES", resources=[disk]) == 202
    assert cluster.operate("CREATE_VOLUMES", volumes=[volume(disk, "database")]) == 202
    tab.open(cluster.master.port, "agents")
    expect(tab.locator(".map a")).to_have_text("agent1.localhost 50%")
    tab.check_looks()
    assert cluster.operate("DEACTIVATE_AGENT") == 200
    tab.locator(".map a").click()
    tab.shows(re.compile("Draining.*run to their end"))
    assert cluster.operate("DRAIN_AGENT", deadline=duration(FOREVER)) == 200
    tab.shows(re.compile(r"Draining.*killed in\s(59\smin|1\sh)"))
    expect(tab.card("Reservations")).to_contain_text("100 MiB disk")
    expect(tab.card("Volumes")).to_contain_text("database")
    expect(tab.row(running)).to_contain_text("running")
    tab.check_looks()
    for name in ("Sandboxes", ended, "out/", "answer"):
        tab.follow(name, exact=True)
    tab.shows("42", within="pre")

    for name in (ended, "all"):
        tab.follow(name, exact=True)
    expect(tab.row("best")).to_contain_text("link")
    tab.check_looks()
    tab.follow("best")
    tab.shows("42", within="pre")
    tab.go("agents/unknown")
    expect(tab.locator("h1")).to_have_text("Not found")
    tab.tolerate("status of 400", "status of 404")


def test_behind_a_prefix_logs_follow_and_whatever_users_wrote_stays_text(cluster, tab, job):
    """As in mantl#692, where the browser had to reach each agent."""
    framework = cluster.start().framework(name=HTML)
    script = f"""
        printf '\\033[31m%s\\033[0m\\n10%%\\r99%%\\n' '{HTML}'
        {job.command}
        echo more; head -c 200000 /dev/urandom >> stderr; truncate -s 5G big; echo tail >> big
        sleep 600"""
    task = framework.start(script, name=HTML, labels=labels(**{HTML: HTML}))
    with prefix_proxy(cluster.master.port) as port:
        tab.open(port, f"frameworks/{framework.id}/tasks/{task}", PREFIX)
        expect(tab.locator("h1")).to_have_text(HTML)
        expect(tab.locator("pre")).to_have_text(f"{HTML}\n99%\n")
        expect(tab.locator("main img, main b")).to_have_count(0)
        assert tab.title() == f"{HTML} · Runrig"
        tab.check_looks()

        job.finish()
        tab.shows("more", within="pre")
        tab.follow("stderr")
        tab.shows("This is not text")
        tab.follow("All files")
        tab.follow("big")
        tab.shows("the last 64 KiB of 5 GiB")
        tab.shows("tail", within="pre")
        tab.follow("Start")
        tab.shows("64 KiB from 0 B of 5 GiB")
        tab.goto("about:blank")
    policy = cluster.master.request("GET", "/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
