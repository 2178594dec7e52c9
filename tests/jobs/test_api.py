"""The routes under /jobs on a master that authenticates, and services on a real agent."""

import getpass
import json
import shlex
import sys
import urllib.request

import pytest

from tests.support.secure import ANY, BOB, NONE, SELF, credentials, only, start_secure_master
from tests.support.waiting import eventually, settles

pytestmark = pytest.mark.xdist_group("job-api")

ME, OPERATOR = (getpass.getuser(), "mine"), ("boss", "theirs")
ACLS = {
    "teardown_frameworks": [{"principals": only("boss"), "framework_principals": ANY}],
    "register_frameworks": [{"principals": NONE, "roles": only("closed")}],
    "view_tasks": [
        {"principals": only("boss"), "users": ANY},
        {"principals": ANY, "users": SELF},
        {"principals": only("bob"), "users": NONE},
    ],
}
SERVER = """
import http.server, os
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if self.path == "/up" and os.path.exists("sick") else 200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(os.environ["RUNRIG_PORT_HTTP"])), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def shared(new_cluster):
    with new_cluster() as cluster:
        known = credentials(cluster, ("alice", "wonderland"), BOB, ME, OPERATOR)
        start_secure_master(cluster, credentials=known, acls=ACLS)
        port = cluster.free_port()
        cluster.start_agent(f"cpus:4;mem:4096;ports:[{port}-{port}]")
        yield cluster


@pytest.fixture
def master(request, shared):
    request.node.cluster = shared
    return shared.master.as_user(ME)


def post(master, route, **body):
    return master.request("POST", f"/jobs/{route}", json.dumps(body).encode())


def submit(master, **spec):
    response = post(master, "submit", jobs=[{"command": ["true"]} | spec], user="someone-else")
    assert response.status == 200, response
    return response.json()["jobs"][0]


def attempts(master, job):
    return master.get("/jobs/tasks", job=job["id"])["tasks"][0]["attempts"]


def test_a_retry_does_not_tell_of_hidden_dependents(master):
    bob, boss = master.as_user(BOB), master.as_user(OPERATOR)
    unfit = {"command": ["true"], "on": {"host": "nowhere"}}
    his = post(bob, "submit", jobs=[unfit], force=True).json()["jobs"][0]["id"]
    theirs = submit(boss, after=[his])["id"]
    for caller, told in ((bob, [his]), (boss, [his, theirs])):
        post(bob, "cancel", jobs=[his])
        assert [job["id"] for job in post(caller, "retry", job=his).json()["jobs"]] == told
        assert boss.get("/jobs/wait", job=theirs)["state"] == "waiting"
    post(boss, "cancel", jobs=[his, theirs])
    post(boss, "remove", jobs=[his, theirs])


def test_the_principal_owns_a_job_and_others_neither_change_nor_see_it(master):
    job = submit(master, command=["sleep", "3600"], name="private")
    alice, bob, boss = (master.as_user(auth) for auth in (("alice", "wonderland"), BOB, OPERATOR))
    assert job["user"] == ME[0] and master.as_user(None).request("GET", "/jobs").status == 401
    assert post(alice, "cancel", jobs=[job["id"]], user=ME[0]).status == 403
    assert post(alice, "retry", job=job["id"]).status == 403
    assert bob.get("/jobs")["total"] == 0 and bob.get("/jobs/usage")["rows"] == []
    assert bob.request("GET", "/jobs/tasks?job=private").status == 404
    assert post(boss, "cancel", jobs=["private"]).status == 200
    assert master.get("/jobs/wait", job="private", wait=40)["state"] == "cancelled"


@pytest.mark.parametrize(
    ("spec", "status", "field", "text"),
    [
        ({"role": "closed"}, 403, "1/role", "not authorized"),
        ({"role": "a b"}, 400, "1/role", "contains a space"),
        ({"mem": "2"}, 400, "1/mem", "with its unit"),
        ({"service": "yes"}, 400, "1/service", "Expected `bool`"),
        ({"memory": "2G"}, 400, "1/", "unknown field `memory`"),
        ({"send": "../registry"}, 400, "0/send", "send it again"),
    ],
)
def test_a_refusal_names_its_job_and_option(master, spec, status, field, text):
    before = master.get("/jobs")["total"]
    response = post(master, "submit", jobs=[{"command": ["true"]}, {"command": ["true"]} | spec])
    assert (response.status, response.headers["Runrig-Field"]) == (status, field)
    assert text in response.body.decode() and master.get("/jobs")["total"] == before


@pytest.mark.parametrize(
    ("method", "target", "body", "status"),
    [
        ("POST", "/jobs/submit", b"[" * 100_000, 400),
        ("POST", "/jobs/submit", b'{"jobs": [{"command": "\xff"}]}', 400),
        ("POST", "/jobs/submit", b'{"jobs": []}', 400),
        ("POST", "/jobs/cancel", b'{"jobs": ["99999"]}', 404),
        ("GET", "/jobs/submit", None, 405),
        ("GET", "/jobs/nothing", None, 404),
        ("GET", "/jobs?limit=1001", None, 400),
        ("GET", "/jobs?state=done", None, 400),
        ("GET", "/jobs/usage?since=30", None, 400),
        ("GET", "/jobs/snapshots/registry.db", None, 404),
        ("POST", "/jobs/uploads?offset=268435456", b"x", 413),
        ("POST", "/jobs/uploads?id=other", b"x", 404),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_a_bad_request_gets_one_line(master, method, target, body, status):
    response = master.request(method, target, body)
    assert (response.status, response.body.count(b"\n")) == (status, 1), response


def test_an_upload_takes_repeated_pieces_and_cannot_change_once_a_job_has_it(master):
    upload = master.request("POST", "/jobs/uploads", b"abc").json()["id"]

    def send(offset, piece):
        return master.request("POST", f"/jobs/uploads?id={upload}&offset={offset}", piece)

    assert [send(3, b"def").json()["size"] for _ in range(2)] == [6, 6]
    assert send(7, b"x").status == 409
    job = submit(master, send=upload)
    assert send(0, b"xyz").status == 404
    assert master.as_user(None).request("GET", f"/jobs/snapshots/{upload}.tar.gz").body == b"abcdef"
    assert master.get("/jobs/wait", job=job["id"], wait=40)["exit_code"] == 125


def test_a_service_that_fails_its_check_is_restarted(master, tmp_path):
    command = f"rm -f sick; exec {shlex.join([sys.executable, '-c', SERVER])}"
    job = submit(
        master, command=command, cwd=str(tmp_path), service=True, port=["http"], check="/up"
    )
    settles(lambda: [attempt["healthy"] for attempt in attempts(master, job)], [True])
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"http://127.0.0.1:{attempts(master, job)[0]['ports']['http']}/").close()
    (tmp_path / "sick").touch()
    eventually(lambda: [attempt["healthy"] for attempt in attempts(master, job)][1:] == [True])
    assert attempts(master, job)[0]["outcome"] == "unhealthy"
    assert post(master, "cancel", jobs=[job["id"]]).status == 200


def test_a_task_gets_its_notice_before_its_time_limit(master, tmp_path):
    command = "trap 'touch noticed' USR1; while :; do sleep 0.1 & wait; done"
    job = submit(master, command=command, cwd=str(tmp_path), time="3s", notice="USR1")
    assert master.get("/jobs/wait", job=job["id"], wait=40)["exit_code"] == 124
    assert (tmp_path / "noticed").exists() and attempts(master, job)[0]["peak_memory_mb"] > 0


def test_every_update_of_an_array_is_acknowledged(master):
    job = submit(master, array="1-20", cpus=0.1)
    assert master.get("/jobs/wait", job=job["id"], wait=40)["state"] == "succeeded"
    settles(lambda: master.ok("GET_TASKS").get("tasks", []), [])
