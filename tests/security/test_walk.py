"""Every route and call of both servers, as a stranger and as a principal without rights.

Routes come from the routers and calls from the schema, so whatever is added is tried too. To let
one through, it must be named here.
"""

import contextlib
import http.client
import json
import pprint
import sys
import urllib.parse
from pathlib import Path

import pytest

from runrig._internal.auth.acls.actions import OBJECT_FIELD
from runrig._internal.queue.routes import Routes
from runrig.wire import agent, master, recordio, scheduler
from runrig.wire._fields import fields_of
from tests.support import server
from tests.support.builders import ident, quota, reserved, scalar, schedule, tagged
from tests.support.secure import (
    ALICE,
    ANY,
    BOB,
    created_by,
    credentials,
    only,
    secret_file,
    start_secure_master,
)
from tests.support.transport import HOST, JSON, OPERATOR, SCHEDULER, basic, send
from tests.support.waiting import DEADLINE, eventually, settles

MARK = "classified"  # In the name of all that BOB must not see.
PUBLIC = ("/health", "/version", "/redirect", "/ui/app.js", "/ui/app.css", "/ui/icon.svg")
PUBLIC += ("/", "/ui/licences.txt", "/jobs/snapshots")  # A snapshot's id is its secret.
FILTERED_READS = ("/state", "/state-summary", "/frameworks", "/slaves", "/tasks", "/roles")
FILTERED_READS += ("/maintenance/status", "/sign-in")
FILTERED_GETS = ("/weights", "/quota", "/maintenance/schedule", "/jobs", "/jobs/usage")
ACLS = {"permissive": False} | {
    action: [{"principals": only("alice"), field: ANY}] for action, field in OBJECT_FIELD.items()
}


def call_types(call):
    return [name for name in fields_of(call)["type"].type.numbers if name != "UNKNOWN"]


@pytest.fixture(scope="module")
def site(new_cluster):
    with new_cluster() as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "RUNRIG", (sys.executable, Path(__file__).with_name("route_spy.py")))
        start_secure_master(
            cluster,
            authenticate_agents=True,
            acls=ACLS,
            log_dir=cluster.root / MARK,
            environment={"ROUTES_FILE": str(cluster.root / "master.routes")},
        )
        cluster.start_agent(
            f"cpus:2;cpus({MARK}):1;mem:256;disk({MARK}):64",
            auth=ALICE,
            switch_user=False,
            acls=ACLS,
            credential=secret_file(cluster.root / "agent.credential", " ".join(ALICE)),
            http_credentials=credentials(cluster),
            environment={"ROUTES_FILE": str(cluster.root / "agent1.routes")},
            **{
                f"authenticate_http_{kind}": True for kind in ("readonly", "readwrite", "executors")
            },
        )
        cluster.victim = cluster.framework([MARK], name=MARK)
        cluster.victim.start(f"echo {MARK}; sleep 600", task_id=MARK)
        cluster.master.ok("UPDATE_QUOTA", quota_configs=[quota(MARK, limits={"cpus": 9})])
        cluster.master.ok("UPDATE_WEIGHTS", weight_infos=[{"role": MARK, "weight": 2}])
        window = {
            "machine_ids": [{"hostname": MARK}],
            "unavailability": {"start": {"nanoseconds": 2**62}},
        }
        cluster.master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": [window]})
        for kind in ("LAUNCH_NESTED_CONTAINER", "LAUNCH_CONTAINER"):
            cluster.agent.ok(kind, **valid_bodies(cluster, launched="old")[kind])
        job = {"command": ["true"], "name": MARK, "cpus": 100}
        assert (
            cluster.master.request("POST", "/jobs/submit", {"jobs": [job], "force": True}).status
            == 200
        )
        yield cluster


def routes_of(server):
    lines = (server.cluster.root / f"{server.name}.routes").read_text().splitlines()
    routes = {(path, method) for path, methods in map(json.loads, lines) for method in methods}
    assert ("/state", "GET") in routes
    assert (("/internal/copies/news", "POST") in routes) == (server.command == "master")
    if ("/jobs", "POST") in routes:  # The queue has a table of its own.
        routes.remove(("/jobs", "POST"))
        table = Routes(None, None, None)._handlers
        routes |= {(f"/jobs/{name}".rstrip("/"), method) for name, (method, _) in table.items()}
    return sorted(routes)


def ask(server, method, path, body, auth, headers=None):
    """The status and the body, or of a stream its first record."""
    headers = {"Authorization": auth and basic(auth)} | (headers or {})
    with contextlib.closing(send(server.port, method, path, body, headers)) as connection:
        answer = connection.getresponse()
        streams = (
            answer.status == 200 and isinstance(body, dict) and body.get("type") == "SUBSCRIBE"
        )
        return answer.status, (
            answer.read(int(answer.readline())) if streams else answer.read()
        ).decode()


def ask_in_a_stream(site, server, call, auth):
    """A call of the agent's, for which its master gives a tunnel."""
    headers = {"Authorization": basic(auth)}
    with contextlib.closing(http.client.HTTPConnection(HOST, server.port, DEADLINE)) as connection:
        if server is site.master:
            upgrade = {"Connection": "upgrade", "Upgrade": "runrig-tunnel"}
            connection.request("GET", f"/agents/{site.agent.id}", None, headers | upgrade)
            with connection.getresponse() as answer:
                assert answer.status == 101
        headers |= {"Content-Type": "application/recordio", "Message-Content-Type": JSON}
        connection.request("POST", OPERATOR, recordio.frame(json.dumps(call).encode()), headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


@pytest.mark.parametrize("auth", [None, ("alice", "guess"), ("", "")])
def test_no_route_answers_a_stranger(site, auth):
    for each in site.servers:
        for path, method in routes_of(each):
            status, text = ask(each, method, path, None, auth)
            assert status == 401 or (path in PUBLIC and MARK not in text), (each.name, method, path)


@pytest.mark.parametrize("auth", [None, ("alice", "guess")])
def test_no_call_answers_a_stranger(site, auth):
    apis = [(site.master, OPERATOR, master), (site.agent, OPERATOR, agent)]
    for each, path, api in [*apis, (site.master, SCHEDULER, scheduler)]:
        for kind in call_types(api.Call):
            assert ask(each, "POST", path, {"type": kind}, auth)[0] == 401, (each.name, kind)


def valid_bodies(site, launched="new"):
    """What would be obeyed, or at least understood, if ALICE sent it."""
    here, machines = {"agent_id": ident(site.agent.id)}, [{"hostname": MARK}]
    cpus = reserved(scalar("cpus", 1), principal="bob")
    disk = reserved(scalar("disk", 8), MARK, "STATIC")
    vol = created_by("bob", disk)
    sandbox = site.sandbox(MARK)
    root = {"container_id": ident(Path(sandbox).name)}
    nested = {"container_id": ident("old") | {"parent": root["container_id"]}}
    to_nest = {"container_id": nested["container_id"] | ident(launched)}
    command = {"command": {"value": "sleep 600"}}
    framework = {"framework_id": ident(site.victim.id)}
    return {
        "SET_LOGGING_LEVEL": {"level": 1, "duration": {"nanoseconds": 10**9}},
        "LIST_FILES": {"path": sandbox},
        "READ_FILE": {"path": f"{sandbox}/stdout", "offset": 0},
        "UPDATE_WEIGHTS": {"weight_infos": [{"role": "dev", "weight": 3}]},
        "RESERVE_RESOURCES": here | {"resources": [cpus]},
        "UNRESERVE_RESOURCES": here | {"resources": [cpus]},
        "CREATE_VOLUMES": here | {"volumes": [vol]},
        "DESTROY_VOLUMES": here | {"volumes": [vol]},
        "GROW_VOLUME": here | {"volume": vol, "addition": disk},
        "SHRINK_VOLUME": here | {"volume": vol, "subtract": {"value": 1}},
        "UPDATE_MAINTENANCE_SCHEDULE": {"schedule": schedule(site.agent)},
        "START_MAINTENANCE": {"machines": machines},
        "STOP_MAINTENANCE": {"machines": machines},
        **dict.fromkeys(("DRAIN_AGENT", "DEACTIVATE_AGENT", "REACTIVATE_AGENT"), here),
        "MARK_AGENT_GONE": here,
        "UPDATE_QUOTA": {"quota_configs": [quota("dev", limits={"cpus": 1})]},
        "UPDATE_ROLES": {"weight_infos": [{"role": "dev", "weight": 2}]},
        "SET_QUOTA": {"quota_request": {"role": "dev", "guarantee": [scalar("cpus", 1)]}},
        "REMOVE_QUOTA": {"role": MARK},
        "TEARDOWN": framework,
        "EXPLAIN": framework | {"request": {"resources": [scalar("cpus", 1)]}},
        "LAUNCH_NESTED_CONTAINER": to_nest | command,
        "LAUNCH_NESTED_CONTAINER_SESSION": to_nest | command,
        "LAUNCH_CONTAINER": {
            "container_id": ident(launched),
            "resources": [scalar("cpus", 1), scalar("mem", 32)],
        }
        | command,
        **{f"{verb}_NESTED_CONTAINER": nested for verb in ("WAIT", "KILL", "REMOVE")},
        **{
            f"{verb}_CONTAINER": {"container_id": ident("old")}
            for verb in ("WAIT", "KILL", "REMOVE")
        },
        "ATTACH_CONTAINER_INPUT": {"type": "CONTAINER_ID"} | root,
        "ATTACH_CONTAINER_OUTPUT": root,
        "PRUNE_IMAGES": {},
    }


def is_refused(status, text):
    hidden = status in (400, 404) and ("no framework has" in text or "there is no job" in text)
    return status in (403, 501) or hidden


def calls_not_refused(site, send):
    """Make every call in every way. `send(server, path, call)` returns a status and a text."""
    bodies, through_the_master = valid_bodies(site), f"/agents/{site.agent.id}{OPERATOR}"
    ways = [(site.master, OPERATOR, master), (site.agent, OPERATOR, agent)]
    wrong = []
    for each, path, api in [*ways, (site.master, through_the_master, agent)]:
        for kind in call_types(api.Call):
            body = bodies.get(kind)
            if api is master and kind in ("LIST_FILES", "READ_FILE"):
                body = body | {"path": "/master/log"}
            call = {"type": kind} | ({} if body is None else {kind.lower(): body})
            status, text = send(each, path, call)
            reads = (kind.startswith("GET_") and kind != "GET_FLAGS") or kind == "SUBSCRIBE"
            # As in Mesos, no ACL governs GET_METRICS.
            shows = MARK in text and status == 200 and kind != "GET_METRICS"
            if shows or not ((reads and status == 200) or is_refused(status, text)):
                wrong.append((each.name, path, kind, status, text[:200]))
    return wrong


def test_no_call_obeys_or_informs_a_principal_without_rights(site):
    def send(each, path, call):
        if call["type"] == "ATTACH_CONTAINER_INPUT":
            return ask_in_a_stream(site, each, call, BOB)
        return ask(each, "POST", path, call, BOB)

    wrong = calls_not_refused(site, send)
    assert not wrong, pprint.pformat(wrong)
    assert site.tasks() == {MARK: "TASK_RUNNING"}


def test_no_call_obeys_the_task_of_a_principal_with_all_rights(site, tmp_path):
    script = f"echo $RUNRIG_TOKEN > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/token; sleep 600"
    job = {"command": ["sh", "-c", script], "cpus": 0.1, "mem": "32M"}
    (job,) = site.master.request("POST", "/jobs/submit", {"jobs": [job]}).json()["jobs"]
    eventually((tmp_path / "token").exists)
    token = {"Authorization": f"Bearer {(tmp_path / 'token').read_text().strip()}"}

    def send(each, path, call):
        if each is site.agent:  # Only a master takes the token.
            assert ask(each, "POST", path, call, None, token)[0] == 401
        if each is site.agent or call["type"] == "ATTACH_CONTAINER_INPUT":
            return 403, ""
        as_hers = json.loads(json.dumps(call).replace('"bob"', '"alice"'))
        return ask(each, "POST", path, as_hers, None, token)

    wrong = calls_not_refused(site, send)
    site.master.request("POST", "/jobs/cancel", {"jobs": [job["id"]]})
    settles(site.tasks, {MARK: "TASK_RUNNING"})
    changes = [each for each in wrong if not each[2].startswith(("GET_", "SUBSCRIBE"))]
    assert not changes, pprint.pformat(changes)


def test_no_route_obeys_or_informs_a_principal_without_rights(site):
    bodies = valid_bodies(site)
    form = {"slaveId": site.agent.id, "frameworkId": site.victim.id}
    form |= {"resources": json.dumps(bodies["RESERVE_RESOURCES"]["resources"])}
    form |= {"volumes": json.dumps(bodies["CREATE_VOLUMES"]["volumes"])}
    sent = {
        "/weights": bodies["UPDATE_WEIGHTS"]["weight_infos"],
        "/quota": bodies["SET_QUOTA"]["quota_request"],
        "/maintenance/schedule": schedule(site.agent),
        "/machine/down": [{"hostname": MARK}],
        "/machine/up": [{"hostname": MARK}],
        "/jobs/submit": {"jobs": [{"command": ["true"]}]},
        "/jobs/cancel": {"jobs": ["1"]},
        "/jobs/retry": {"job": "1"},
        "/jobs/update": {"job": "1", "options": {"time": "1h"}},
        "/jobs/requeue": {"jobs": ["1"]},
        "/jobs/hold": {"jobs": ["1"]},
        "/jobs/release": {"jobs": ["1"]},
        "/jobs/remove": {"jobs": ["1"]},
        "/internal/output": {
            "key": "1-a",
            "parts": [{"sandbox": bodies["LIST_FILES"]["path"], "name": "stdout"}],
        },
    }
    tunnel, wrong = f"/agents/{site.agent.id}", []
    for each, prefix, owner in [(s, "", s) for s in site.servers] + [
        (site.master, tunnel, site.agent)
    ]:
        file = "/master/log" if owner is site.master else bodies["READ_FILE"]["path"]
        query = {"path": file, "offset": 0, "framework": site.victim.id, "agent": site.agent.id}
        query = urllib.parse.urlencode(query | {"task": MARK, "job": 1})
        for path, method in routes_of(owner):
            if path in (OPERATOR, SCHEDULER, "/agents") or (
                prefix and method not in ("GET", "POST")
            ):
                continue  # The other tests go through these.
            reading = method in ("GET", "HEAD")
            body = None if reading else sent.get(path, urllib.parse.urlencode(form).encode())
            status, text = ask(each, method, f"{prefix}{path}?{query}", body, BOB)
            filtered = path in (*PUBLIC, *FILTERED_READS) or (
                reading and (path in FILTERED_GETS or path.startswith("/ui/api/"))
            )
            refused = is_refused(status, text) or (status, path) == (401, "/api/v1/executor")
            if not (refused or (filtered and (status >= 400 or MARK not in text))):
                wrong.append((each.name, method, prefix + path, status, text[:300]))
    assert not wrong, pprint.pformat(wrong)
    assert site.tasks() == {MARK: "TASK_RUNNING"}


def test_no_scheduler_call_obeys_a_principal_without_rights(site):
    info = {"user": "root", "name": "intruder"}
    status, text = ask(
        site.master, "POST", SCHEDULER, tagged("SUBSCRIBE", framework_info=info), BOB
    )
    assert (status, json.loads(text)["type"]) == (200, "ERROR")
    stolen = {"Mesos-Stream-Id": site.victim.stream.headers["Mesos-Stream-Id"]}
    for kind in set(call_types(scheduler.Call)) - {"SUBSCRIBE"}:
        call = {"type": kind, "framework_id": ident(site.victim.id)}
        status, text = ask(site.master, "POST", SCHEDULER, call, BOB, stolen)
        assert (status, "principal is not 'bob'" in text) == (400, True), kind


def test_the_walk_would_see_what_is_there(site):
    for each in site.servers:
        assert MARK in ask(each, "GET", "/state", None, ALICE)[1]
    read = tagged("READ_FILE", **valid_bodies(site)["READ_FILE"])
    assert ask(site.agent, "POST", OPERATOR, read, ALICE)[0] == 200


def test_no_secret_is_shown_or_logged(site):
    texts = [each.log.read_text() for each in site.servers]
    texts += [json.dumps(each.get(path)) for each in site.servers for path in ("/flags", "/state")]
    for secret in (ALICE[1], BOB[1], basic(ALICE).split()[1]):
        assert not any(secret in text for text in texts)
