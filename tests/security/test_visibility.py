"""What readers are shown of others' work, and what an executor's token is good for."""

import getpass
import json

import pytest

from runrig._internal.auth.acls import QUEUE_PRINCIPAL
from tests.cli.program import refusal, runrig
from tests.support.builders import b64, ident, scalars, tagged
from tests.support.framework import Framework
from tests.support.secure import (
    ALICE,
    ANY,
    BOB,
    NONE,
    SELF,
    credentials,
    framework_of,
    only,
    start_secure_master,
)
from tests.support.transport import OPERATOR
from tests.support.waiting import eventually

OWN_ONLY = [{"principals": only("bob"), "users": what} for what in (SELF, NONE)]
ACLS = {"view_tasks": OWN_ONLY, "access_sandboxes": OWN_ONLY}


@pytest.fixture(scope="module")
def site(new_cluster):
    with new_cluster() as cluster:
        start_secure_master(cluster, acls=ACLS)
        cluster.start_agent(
            auth=ALICE,
            acls=ACLS,
            switch_user=False,
            http_credentials=credentials(cluster),
            max_completed_executors_per_framework=0,
            **{
                f"authenticate_http_{kind}": True for kind in ("readonly", "readwrite", "executors")
            },
        )
        cluster.queue = framework_of(cluster, ALICE).subscribe()
        yield cluster


def command_of(user, value="true"):
    return {"value": value, "user": user}


def test_events_are_filtered_for_each_subscriber(site):
    streams = [
        site.master.as_user(auth).stream(OPERATOR, tagged("SUBSCRIBE")) for auth in (ALICE, BOB)
    ]
    for stream in streams:
        stream.wait("SUBSCRIBED")
    for user in ("carol", "bob"):
        site.queue.run(command_of(user), task_id=f"of-{user}")

    def finished(stream):
        statuses = [e["task_updated"]["status"] for e in stream.events if "task_updated" in e]
        return [s["task_id"]["value"] for s in statuses if s["state"] == "TASK_FINISHED"]

    eventually(lambda: all("of-bob" in finished(stream) for stream in streams))
    assert "of-carol" in finished(streams[0])
    assert "of-carol" not in json.dumps(streams[1].events)


def test_a_sandbox_stays_its_users_after_the_agent_forgets_the_task(site):
    for user, status in (("carol", 403), ("bob", 200)):
        site.queue.run(command_of(user), task_id=f"old-{user}")
        eventually(
            lambda user=user: f"old-{user}" not in json.dumps(site.agent.ok("GET_EXECUTORS"))
        )
        path = f"/frameworks/{site.queue.id}/executors/old-{user}/runs/latest"
        assert site.agent.as_user(BOB).call("LIST_FILES", path=path).status == status


@pytest.fixture(scope="module")
def executors(site):
    """Two executors that do nothing but show their tokens, by name."""
    secret = {"type": "VALUE", "value": {"data": b64(b"hunter2")}}
    environment = {"variables": [{"name": "KEY", "type": "SECRET", "secret": secret}]}
    for name in "ab":
        script = f"echo $MESOS_EXECUTOR_AUTHENTICATION_TOKEN > {site.root}/{name}; sleep 600"
        command = {"value": script, "environment": environment}
        executor = {
            "executor_id": ident(name),
            "command": command,
            "resources": scalars(cpus=0.1, mem=32),
        }
        site.queue.launch(None, executor=executor)
    paths = {name: site.root / name for name in "ab"}
    eventually(lambda: all(path.exists() and path.read_text() for path in paths.values()))
    return {name: path.read_text().strip() for name, path in paths.items()}


def test_an_executor_speaks_only_for_itself(site, executors):
    def subscribe(header):
        call = {"type": "SUBSCRIBE", "subscribe": {}} | {
            "framework_id": ident(site.queue.id),
            "executor_id": ident("a"),
        }
        return site.agent.as_user(None).stream("/api/v1/executor", call, header).status

    bearer = {name: {"Authorization": f"Bearer {token}"} for name, token in executors.items()}
    forged = {"Authorization": bearer["a"]["Authorization"].rpartition(".")[0] + ".AAAA"}
    assert [subscribe(h) for h in (None, forged, bearer["b"], bearer["a"])] == [401, 401, 403, 200]
    assert site.agent.request("POST", "/api/v1/executor", tagged("HEARTBEAT")).status == 401
    assert site.agent.request("GET", "/flags", headers=bearer["a"]).status == 403


def test_no_state_shows_a_secret_or_a_token(site, executors):
    for server in site.servers:
        shown = json.dumps([server.get("/state"), server.ok("GET_STATE")]) + server.log.read_text()
        assert "KEY" in shown
        assert not any(secret in shown for secret in (b64(b"hunter2"), *executors.values()))


def test_only_the_queue_itself_has_its_rights_where_frameworks_are_not_authenticated(cluster):
    acls = {
        "permissive": False,
        "run_tasks": [{"principals": ANY, "users": only(getpass.getuser())}],
    }
    acls["register_frameworks"] = [{"principals": ANY, "roles": only("default")}]
    acls["register_agents"] = [{"principals": ANY, "agents": ANY}]
    acls["view_tasks"] = [{"principals": ANY, "users": ANY}]
    cluster.start(acls=acls)
    assert Framework(cluster, principal=QUEUE_PRINCIPAL).connect().status == 400
    master = f"--master=127.0.0.1:{cluster.master.port}"
    assert "register_frameworks for 'x'" in refusal("submit", master, "--role=x", "--", "true")
    job = runrig("submit", master, "--", "true").stdout.strip()
    assert runrig("wait", master, job).returncode == 0


def test_an_explanation_leaves_out_reservations_that_its_reader_may_not_see(cluster):
    hidden = [{"principals": only("bob"), "roles": NONE}]
    start_secure_master(cluster, acls={"view_roles": hidden})
    cluster.start_agent(auth=ALICE, resources="cpus:1;cpus(merger):2;mem:64")
    framework = framework_of(cluster, BOB).subscribe()
    framework.offer()
    call = {"framework_id": ident(framework.id), "request": {"resources": scalars(cpus=9)}}

    def message(reader):
        answer = cluster.master.as_user(reader).ok("EXPLAIN", **call)
        assert ("merger" in json.dumps(answer)) == (reader is ALICE)
        return answer["reasons"][0]["message"]

    assert "the largest agent has cpus:1;cpus(merger):2;mem:64" in message(ALICE)
    assert "the largest agent has cpus:1;mem:64" in message(BOB)
