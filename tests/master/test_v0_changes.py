"""The v0 endpoints that change something, on real servers."""

import json
import urllib.parse

from tests.support.builders import machine, reserved, scalar, scalars, schedule, volume

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def post(cluster, path, **fields):
    texts = {name: v if isinstance(v, str) else json.dumps(v) for name, v in fields.items()}
    return cluster.master.request("POST", path, urllib.parse.urlencode(texts).encode(), FORM).status


def test_reservations_and_volumes(cluster):
    agent_id, disk = cluster.start().agent.id, reserved(scalar("disk", 64))

    def change(path, **fields):
        return post(cluster, path, **{"slaveId": agent_id} | fields)

    def reserved_disk():
        (agent,) = cluster.master.get("/slaves", slave_id=agent_id)["slaves"]
        held = agent["reserved_resources_full"].get("dev", [])
        return [(resource["scalar"]["value"], "disk" in resource) for resource in held]

    assert change("/reserve") == change("/reserve", resources="[{") == 400
    assert change("/reserve", resources=[disk], slaveId="stranger") == 400
    assert change("/reserve", resources=[reserved(scalar("disk", 1e6))]) == 409
    assert (change("/master/reserve", resources=[disk]), reserved_disk()) == (202, [(64, False)])
    assert change("/create-volumes", volumes=[volume(disk)]) == 202
    assert (change("/unreserve", resources=[disk]), reserved_disk()) == (409, [(64, True)])
    assert change("/destroy-volumes", volumes=[volume(disk)]) == 202
    assert change("/destroy-volumes", volumes=[volume(disk)]) == 400
    assert (change("/unreserve", resources=[disk]), reserved_disk()) == (202, [])


def test_quota_and_weights(cluster):
    master = cluster.start_master()

    def status(method, path, body=None):
        return master.request(method, path, body).status

    request = {"role": "dev", "guarantee": scalars(cpus=1)}
    assert status("POST", "/quota", request) == 409
    assert status("POST", "/quota", request | {"force": True}) == 200
    assert status("POST", "/quota", request | {"force": True, "role": "dev/x"}) == 200
    assert master.get("/quota")["infos"][0] == request
    assert status("DELETE", "/quota") == status("DELETE", "/quota/other") == 400
    assert status("DELETE", "/quota/dev/x") == status("DELETE", "/master/quota/dev") == 200
    assert master.get("/quota") == {}

    weights = [{"role": "dev", "weight": 2.5}]
    assert status("PUT", "/weights", weights[0]) == 400
    assert status("PUT", "/weights", [*weights, {"role": "x", "weight": 0}]) == 400
    assert status("POST", "/weights", weights) == 405
    assert master.get("/weights") == []
    assert status("PUT", "/weights", weights) == 200
    assert master.get("/weights") == weights


def test_maintenance(cluster, framework):
    master, machines = cluster.master, [machine(cluster.agent)]
    task = framework.start()
    assert master.request("POST", "/machine/down", machines).status == 400
    assert master.request("POST", "/maintenance/schedule", schedule(cluster.agent)).status == 200
    assert master.request("GET", "/machine/down").status == 405
    assert master.request("POST", "/machine/down", machines).status == 200
    framework.status(task, "TASK_LOST")
    assert master.get("/maintenance/status") == {"down_machines": machines}
    assert master.request("POST", "/maintenance/schedule", {}).status == 400
    assert master.request("POST", "/machine/up", machines).status == 200
    assert master.get("/maintenance/status") == master.get("/maintenance/schedule") == {}


def test_teardown(cluster):
    cluster.start_master()
    framework = cluster.framework()
    assert post(cluster, "/teardown") == post(cluster, "/teardown", frameworkId="stranger") == 400
    assert post(cluster, "/teardown", frameworkId=framework.id) == 200
    assert list(cluster.frameworks("completed_frameworks")) == [framework.id]
