"""What the page says of a hung queue, and of output that is not in a sandbox."""

import psutil
import pytest
from playwright.sync_api import expect

from tests.availability.sending import ended
from tests.page.test_jobs import submit

pytestmark = pytest.mark.xdist_group("browser")


def test_a_banner_stands_while_the_queue_hangs(cluster, tab):
    master = cluster.start().master
    submit(master, "any", "true")
    tab.open(master.port, "agents")
    (queue,) = psutil.Process(master.process.pid).children()
    queue.suspend()
    tab.shows("The job queue has not answered for", within=".banner.bad")
    tab.check_looks()
    queue.resume()
    expect(tab.locator(".banner")).to_have_count(0)


def test_a_log_that_is_empty_or_elsewhere_is_not_an_error(cluster, tab, tmp_path):
    master = cluster.start().master
    silent = ended(master, submit(master, "silent", "exit 1"))
    away = ended(master, submit(master, "away", "echo hello", output=str(tmp_path / "log")))
    tab.open(master.port, f"jobs/{silent['id']}")
    expect(tab.card("Output")).to_contain_text("It is empty")
    tab.go(f"jobs/{away['id']}")
    expect(tab.card("Output")).to_contain_text(f"It is written to {tmp_path / 'log'}")
    tab.check_looks()


def test_an_agent_that_takes_no_jobs_says_why(cluster, tab):
    def with_a_problem(route):
        document = route.fetch().json()
        for agent in document.get("rows", [document]):
            assert agent["problem"] is None
            agent["problem"] = "its disk is full"
        route.fulfill(json=document)

    master = cluster.start().master
    tab.route(lambda url: url.partition("?")[0].endswith(("/agents", "/agent")), with_a_problem)
    tab.open(master.port, "agents")
    expect(tab.row("agent1")).to_contain_text("Takes no jobs: its disk is full")
    tab.row("agent1").get_by_role("link").click()
    tab.shows("Takes no jobsIts disk is full", within=".callout.bad")
    tab.unroute_all(behavior="wait")
