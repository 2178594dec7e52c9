"""What a user of the queue sees and does, in a real browser."""

import getpass
import re
import urllib.parse

import pytest
from playwright.sync_api import expect

from tests.cli.program import runrig, started
from tests.page.prefix_proxy import PREFIX, prefix_proxy
from tests.support import secure

pytestmark = pytest.mark.xdist_group("browser")


def submit(master, name, command, **options):
    job = {"name": name, "command": command, "mem": "128M"} | options
    answer = master.request("POST", "/jobs/submit", {"jobs": [job], "user": getpass.getuser()})
    assert answer.status == 200, answer
    return answer.json()["jobs"][0]["id"]


def test_a_failure_is_found_read_and_retried(cluster, tab, tmp_path):
    mended = tmp_path / "mended"
    script = f"[ {{index}} != 3 -o -e {mended} ] || {{ echo no such shard >&2; exit 7; }}"
    submit(cluster.start().master, "sweep", script, array="1-5")
    with prefix_proxy(cluster.master.port) as port:
        tab.open(port, prefix=PREFIX)
        tab.card("Needs attention").get_by_role("link", name="sweep").click()
        tab.shows(re.compile("1 of 5 tasks failed.*7"), within=".callout.bad")
        expect(tab.card("Output of task 3")).to_contain_text("no such shard")
        expect(tab.locator(".map .succeeded")).to_have_count(4)
        expect(tab.locator("tbody tr").first).to_contain_text(re.compile(r"Task 3failed.*of 128"))
        tab.check_looks()

        mended.touch()
        tab.press("Retry")
        expect(tab.locator(".map .succeeded")).to_have_count(5)
        tab.follow("Task 3")
        expect(tab.card("Output of attempt 2")).to_contain_text("It is empty")
        tab.follow("Attempt 1")
        expect(tab.card("Output of attempt 1")).to_contain_text("no such shard")
        tab.check_looks()
        tab.goto("about:blank")


def test_a_job_says_why_it_waits_and_starts_once_another_is_cancelled(cluster, tab, job):
    submit(cluster.start().master, "hog", job.command, cpus=4)
    job.pid()
    waiting = submit(cluster.master, "patient", "echo at last", cpus=2)
    tab.open(cluster.master.port, f"jobs/{waiting}")
    why = cluster.master.get("/jobs/why", job=waiting)["text"]
    assert "hog" in why or "room" in why
    tab.shows(re.compile(f"Why it waits{re.escape(why[:20])}"))
    tab.follow("Overview")
    expect(tab.card("Waiting work")).to_contain_text(why[:20])
    tab.check_looks()

    tab.follow("Jobs", exact=True)
    expect(tab.row("patient")).to_contain_text("1 waiting")
    tab.check_looks()
    tab.follow("hog")
    tab.press("Cancel")
    assert job.alive()
    tab.press("Yes, cancel")
    tab.shows("cancelled", within=".heading")
    assert not job.alive()
    tab.go(f"jobs/{waiting}")
    tab.shows("at last", within="pre")


def test_a_held_job_is_shown_as_held(cluster, tab):
    held = submit(cluster.start().master, "paused", "true", hold=True)
    tab.open(cluster.master.port, f"jobs/{held}")
    tab.shows("held", within=".heading .badge.warn")
    tab.follow("Jobs", exact=True)
    expect(tab.row("paused")).to_contain_text("held")


def test_a_secure_master_shows_nothing_until_its_reader_signs_in(cluster, tab):
    master = secure.start_secure_master(cluster)
    secure.framework_of(cluster, secure.ALICE, name="confidential", principal="alice").subscribe()
    tab.open(master.port, "frameworks")
    principal, secret = secure.BOB
    tab.get_by_label("Principal").fill(principal)
    tab.get_by_label("Secret").fill("a guess")
    tab.press("Sign in")
    tab.shows("no such principal and secret")
    assert "confidential" not in tab.content()
    tab.check_looks()

    tab.get_by_label("Secret").fill(secret)
    tab.press("Sign in")
    tab.shows("confidential")
    tab.reload()
    tab.shows(principal, within=".who")
    tab.press("Sign out")
    expect(tab.get_by_label("Secret")).to_be_visible()
    tab.tolerate("401")


def test_another_users_job_is_shown_in_outline(cluster, tab):
    rules = {"view_tasks": secure.NONE, "view_queue": secure.ANY}
    acls = {name: [{"principals": secure.ANY, "users": users}] for name, users in rules.items()}
    master = secure.start_secure_master(cluster, acls=acls)
    cluster.start_agent(switch_user=False)
    job = submit(master, "folding", "echo hush; exit 7")
    master.get("/jobs/wait", job=job, wait=30)
    tab.open(master.port, f"jobs/{job}")
    tab.get_by_label("Principal").fill(secure.BOB[0])
    tab.get_by_label("Secret").fill(secure.BOB[1])
    tab.press("Sign in")
    for view in (f"jobs/{job}", f"jobs/{job}/0"):
        tab.go(view)
        tab.shows("This job belongs to alice")
        expect(tab.card("Attempts")).to_contain_text("ended")
        expect(tab.get_by_role("button", name="Retry")).to_have_count(0)
        assert "hush" not in tab.content()
    tab.tolerate("401")


def test_the_link_that_runrig_local_prints_signs_its_user_in(tab, tmp_path):
    flags = ("--port=0", f"--work_dir={tmp_path}", "--resources=cpus:3;mem:512")
    with started("local", *flags) as local:
        link = next(found[0] for line in local.stderr if (found := re.search(r"http://\S+", line)))
        tab.base = urllib.parse.urldefrag(link).url
        tab.goto(link)
        tab.shows("0 of 3 allocated")
        assert tab.url == f"{tab.base}#/"

        done = runrig(
            "submit",
            f"--master={local.stdout.readline().strip()}",
            "--mem=128M",
            "--",
            "echo",
            "hi",
        )
        tab.go(f"jobs/{done.stdout.strip()}")
        tab.shows("hi", within="pre")
        with tab.expect_download() as download:
            tab.press("Download")
        assert download.value.path().read_text() == "hi\n"
        tab.goto("about:blank")
