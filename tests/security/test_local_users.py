"""Servers on loopback without authentication, as an ordinary user of their machine meets them."""

import json
import pprint
import sys
import urllib.parse
from pathlib import Path

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core import authorization
from runrig._internal.net.link import connection
from tests.master.world import World
from tests.security.test_walk import (
    MARK,
    ask,
    ask_in_a_stream,
    calls_not_refused,
    is_refused,
    routes_of,
    valid_bodies,
)
from tests.support import server
from tests.support.builders import (
    default_executor,
    ident,
    launch_group,
    reserved,
    scalar,
    schedule,
    tagged,
    task_info,
    volume,
    with_id,
)
from tests.support.local_users import (
    acting_as,
    called_by,
    cluster_open_to_all,
    framework_run_by,
    needs_root,
)
from tests.support.transport import OPERATOR, SCHEDULER
from tests.support.waiting import FOREVER, eventually

pytestmark = [needs_root, pytest.mark.xdist_group("local-users")]
USER = "nobody"


@pytest.fixture(scope="module")
def site():
    """Root has a framework, containers and a job there, each with MARK in its name."""
    with cluster_open_to_all() as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "RUNRIG", (sys.executable, Path(__file__).with_name("route_spy.py")))
        cluster.start_master(
            log_dir=cluster.root / MARK,
            environment={"ROUTES_FILE": str(cluster.root / "master.routes")},
        )
        cluster.start_agent(environment={"ROUTES_FILE": str(cluster.root / "agent1.routes")})
        patch.undo()
        cluster.victim = cluster.framework(name=MARK, checkpoint=True, failover_timeout=FOREVER)
        cluster.victim.start(f"echo {MARK}; sleep 600", task_id=MARK, cpus=0.1)
        cluster.victim.send("SUPPRESS")
        cluster.victim.reconcile(MARK)  # Every offer has arrived before its answer.
        for offer in cluster.victim.held():
            cluster.victim.decline(offer)
        for kind in ("LAUNCH_NESTED_CONTAINER", "LAUNCH_CONTAINER"):
            cluster.agent.ok(kind, **valid_bodies(cluster, launched="old")[kind])
        submit(cluster.master, command=["sleep", "600"], name=MARK, cpus=0.1)
        eventually(lambda: list(cluster.tasks().values()) == ["TASK_RUNNING"] * 2)
        yield cluster


def submit(master, **job):
    answer = master.request("POST", "/jobs/submit", {"user": "root", "jobs": [job]})
    assert answer.status == 200, answer
    return answer.json()["jobs"][0]


@pytest.fixture
def own(site):
    """A framework that the user runs."""
    framework = framework_run_by(USER, site, principal="any-name").subscribe()
    yield framework
    site.master.call("TEARDOWN", framework_id=ident(framework.id))


def assert_untouched(site):
    assert site.tasks()[MARK] == "TASK_RUNNING"
    assert site.master.get("/jobs")["jobs"][0]["state"] == "running"


def test_no_call_obeys_them_or_shows_what_is_anothers(site):
    def send(each, path, call):
        with acting_as(USER):
            if call["type"] == "ATTACH_CONTAINER_INPUT":
                return ask_in_a_stream(site, each, call, ("", ""))
            return ask(each, "POST", path, call, None)

    wrong = calls_not_refused(site, send)
    assert not wrong, pprint.pformat(wrong)
    assert_untouched(site)


def test_no_route_obeys_them_or_shows_what_is_anothers(site):
    bodies = valid_bodies(site)
    form = {"slaveId": site.agent.id, "frameworkId": site.victim.id}
    form |= {"resources": json.dumps(bodies["RESERVE_RESOURCES"]["resources"])}
    form |= {"volumes": json.dumps(bodies["CREATE_VOLUMES"]["volumes"])}
    changes = {
        "/weights": bodies["UPDATE_WEIGHTS"]["weight_infos"],
        "/quota": bodies["SET_QUOTA"]["quota_request"],
        "/maintenance/schedule": schedule(site.agent),
        **dict.fromkeys(("/machine/down", "/machine/up"), bodies["STOP_MAINTENANCE"]["machines"]),
        "/jobs/cancel": {"user": "root", "jobs": ["1"]},
        "/jobs/retry": {"user": "root", "job": "1"},
        "/jobs/remove": {"user": "root", "jobs": ["1"]},
        "/internal/output": {
            "key": "1-a",
            "parts": [{"sandbox": bodies["LIST_FILES"]["path"], "name": "stdout"}],
        },
        **dict.fromkeys(
            (
                *("/reserve", "/unreserve", "/create-volumes", "/destroy-volumes", "/teardown"),
                *("/logging/toggle", "/internal/outputs/remove", "/internal/start-check"),
            ),
            urllib.parse.urlencode(form).encode(),
        ),
    }
    tunnel, wrong = f"/agents/{site.agent.id}", []
    ways = [*((each, "", each) for each in site.servers), (site.master, tunnel, site.agent)]
    for each, prefix, owner in ways:
        file = "/master/log" if owner is site.master else bodies["READ_FILE"]["path"]
        query = {"path": file, "offset": 0, "framework": site.victim.id, "agent": site.agent.id}
        query |= {"task": MARK, "job": 1, "user": "root", "level": 1, "duration": "1secs"}
        for path, method in routes_of(owner):
            if path in (OPERATOR, SCHEDULER, "/agents") or (
                prefix and method not in ("GET", "POST")
            ):
                continue
            body = None if method in ("GET", "HEAD") else changes.get(path)
            target = f"{prefix}{path}?{urllib.parse.urlencode(query)}"
            with acting_as(USER):
                status, text = ask(each, method, target, body, None)
            shows = status < 400 and MARK in text and not path.startswith("/metrics")
            if shows or (body is not None and not is_refused(status, text)):
                wrong.append((each.name, method, prefix + path, status, text[:300]))
    assert not wrong, pprint.pformat(wrong)
    assert_untouched(site)


def test_metrics_and_health_stay_open(site):
    for each, prefix in [
        (site.master, ""),
        (site.agent, ""),
        (site.master, f"/agents/{site.agent.id}"),
    ]:
        for path in ("/health", "/metrics", "/metrics/snapshot"):
            assert called_by(USER, each).request("GET", prefix + path).status == 200


def test_an_answer_that_was_made_for_root_is_not_reused_for_them(site):
    assert MARK in json.dumps(site.master.get("/ui/api/frameworks"))
    assert MARK not in json.dumps(called_by(USER, site.master).get("/ui/api/frameworks"))


def test_their_agent_cannot_join(site):
    upgrade = {"Connection": "upgrade", "Upgrade": connection.PROTOCOL}
    answer = called_by(USER, site.master).request("GET", connection.PATH, None, upgrade)
    assert (answer.status, b"register_agents" in answer.body) == (403, True)


def test_their_job_runs_as_them_and_is_theirs_to_read_and_cancel(site):
    theirs = called_by(USER, site.master)
    job = submit(theirs, command=["sh", "-c", "id -un; sleep 600"], cpus=0.1)
    assert [each["id"] for each in theirs.get("/jobs")["jobs"]] == [job["id"]]
    (sandbox,) = eventually(lambda: list(site.agent.work_dir.glob(f"jobs/{job['id']}-*/*")))
    read = f"/agents/{site.agent.id}/files/read"
    eventually(lambda: theirs.get(read, path=sandbox / "stdout", offset=0)["data"] == f"{USER}\n")
    assert len(theirs.ok("GET_TASKS")["tasks"]) == 1
    assert theirs.request("POST", "/jobs/cancel", {"jobs": [str(job["id"])]}).status == 200
    eventually(lambda: site.master.get("/jobs")["jobs"][-1]["state"] == "cancelled")


def test_their_framework_runs_tasks_only_as_them(site, own):
    own.run(f'test "$(id -un)" = {USER}')
    as_root = {"value": "true", "user": "root"}
    check = {"type": "COMMAND", "command": as_root}
    for fields in (
        {"command": as_root},
        {"health_check": check},
        {"command": None, "executor": {"executor_id": ident("e"), "command": as_root}},
    ):
        assert (
            own.status(own.launch(**fields), "TASK_ERROR")["reason"] == "REASON_TASK_UNAUTHORIZED"
        )
    offer = own.offer(cpus=1)
    member = task_info(offer.agent_id, as_root)
    own.accept(offer, launch_group(default_executor(own), member))
    assert "local user" in own.status(member["task_id"]["value"], "TASK_ERROR")["message"]
    assert own.master.call("TEARDOWN", framework_id=ident(own.id)).status == 200


def test_their_framework_changes_no_agent_and_takes_no_frameworks_volume(site, own):
    disk = reserved(scalar("disk", 8), principal="any-name")
    own.accept(own.offer(disk=8), with_id(tagged("RESERVE", resources=[disk]), "mine"))
    assert "reserve_resources" in own.operation_status("mine")["message"]
    assert site.operate("RESERVE_RESOURCES", resources=[disk]) == 202
    assert site.operate("CREATE_VOLUMES", volumes=[volume(disk)]) == 202
    task = own.launch(offer=own.offer(lambda offer: offer.volumes, cpus=1), extra=[volume(disk)])
    assert own.status(task, "TASK_ERROR")["reason"] == "REASON_TASK_UNAUTHORIZED"


def test_a_framework_has_its_callers_user(site):
    posing = framework_run_by(USER, site, user="root")
    assert "run_tasks for 'root'" in posing.connect().wait("ERROR")["message"]
    unnamed = framework_run_by(USER, site, user="").subscribe()
    assert site.frameworks()[unnamed.id]["framework_info"]["user"] == USER
    unnamed.send("TEARDOWN")


def test_roots_framework_is_not_theirs_though_it_runs_as_them(site):
    roots = site.framework(user=USER)
    thief = framework_run_by(USER, site, id=roots.info["id"])
    assert "another user's framework" in thief.connect().wait("ERROR")["message"]
    assert thief.master.call("TEARDOWN", framework_id=roots.info["id"]).status == 403
    thief.stream = roots.stream
    assert thief.call("TEARDOWN").status == 403
    roots.send("TEARDOWN")


def test_an_executor_speaks_only_for_itself(site, own):
    own.launch(None, executor={"executor_id": ident("own"), "command": {"value": "sleep 600"}})
    call = {"type": "SUBSCRIBE", "subscribe": {}}
    call |= {"framework_id": ident(own.id), "executor_id": ident("own")}

    def subscribe(user):
        return called_by(user, site.agent).open_stream("/api/v1/executor", call).status

    eventually(lambda: subscribe(USER) == 200)
    assert subscribe("daemon") == 403


def test_a_check_of_theirs_calls_as_them(site, own):
    check = {"type": "HTTP", "http": {"port": site.master.port, "path": "/flags"}}
    task = own.launch(check=check | {"delay_seconds": 0})
    seen = own.status(task, where=lambda it: it.get("check_status", {}).get("http"))
    assert seen["check_status"]["http"] == {"status_code": 403}


def test_insecure_gives_mesoss_trust(cluster):
    cluster.start_master(insecure=True)
    assert called_by(USER, cluster.master).request("GET", "/flags").status == 200
    framework_run_by(USER, cluster, user="root").subscribe()


def test_a_framework_stays_its_users_through_a_restart(cluster):
    cluster.start_master()
    own = framework_run_by(USER, cluster, failover_timeout=FOREVER).subscribe()
    roots = cluster.framework(user=USER, failover_timeout=FOREVER)
    cluster.master.restart()
    own.subscribe()
    thief = framework_run_by(USER, cluster, id=roots.info["id"])
    assert "another user's framework" in thief.connect().wait("ERROR")["message"]


def test_a_framework_from_an_earlier_release_is_theirs_if_all_of_it_runs_as_them():
    world = World()
    world.agent()
    model = world.framework("dev", user=USER)
    stored = world.cluster.frameworks[model.id]
    stored.local_user = None
    authorization.check_owner(USER, stored)
    with pytest.raises(Refusal, match="another user's"):
        authorization.check_owner("daemon", stored)
    model.launch(command={"value": "true", "user": "root"})
    with pytest.raises(Refusal, match="another user's"):
        authorization.check_owner(USER, stored)
