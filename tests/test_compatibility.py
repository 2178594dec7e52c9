"""Each name in docs/compatibility.md is built, warned about or refused, as its row says.

Other tests show how each built thing behaves. These show that none of Mesos's is left out.
"""

import csv
import re
import typing
from pathlib import Path

import msgspec
import pytest

from runrig._internal.agent.config import AgentConfig
from runrig._internal.auth.acls.actions import OBJECT_FIELD
from runrig._internal.base.errors import StartupError
from runrig._internal.flags import mesos as rules
from runrig._internal.flags.catalog import Catalog
from runrig._internal.flags.fields import flags_of
from runrig._internal.master.config import MasterConfig
from runrig.wire import agent, master, mesos, scheduler
from tests.support.builders import b64, ident, tagged, with_id
from tests.support.framework import TERMINAL
from tests.support.transport import OPERATOR
from tests.support.workloads import Executor
from tests.wire.examples import examples

ROOT = Path(__file__).parents[1]
STATUSES = ("Built", "Warned", "Refused")
CATALOGS = {
    "master": Catalog(flags_of(MasterConfig), rules.MASTER),
    "agent": Catalog(flags_of(AgentConfig), rules.AGENT),
}


def read_tables():
    tables = {}
    for part in (ROOT / "docs/compatibility.md").read_text().split("\n### ")[1:]:
        rows = [line.split("|")[1:3] for line in part.splitlines() if re.match(r"\|.*`", line)]
        pairs = [(name, s.strip()) for s, names in rows for name in re.findall("`(.+?)`", names)]
        tables[part.partition("\n")[0]] = table = dict(pairs)
        assert len(table) == len(pairs)
        assert set(table.values()) <= set(STATUSES)
    return tables


TABLES = read_tables()


def of_server(what, server):
    return TABLES[f"{what} of both servers"] | TABLES[f"{what} of the {server}"]


def having(status, table):
    return [name for name in table if table[name] == status]


def in_mesos(enum):
    with (ROOT / "tests/wire/mesos_schema/enums.tsv").open() as file:
        rows = csv.DictReader(file, delimiter="\t")
        return {row["name"] for row in rows if row["enum"] == f"mesos.v1.{enum}"} - {"UNKNOWN"}


def smallest_body(call, kind):
    """It is well formed, and names nothing that exists."""
    hint = typing.get_type_hints(call).get(kind.lower())
    return msgspec.to_builtins(examples(typing.get_args(hint)[0])[0]) if hint else None


def status_of(response, name):
    if response.status == 501:
        assert name in response.body.decode()
        return "Refused"
    assert response.status < 500 or b"no such" in response.body.lower(), response
    assert b"There is no endpoint" not in response.body, name
    return "Built"


@pytest.fixture(scope="module")
def running(new_cluster, tmp_path_factory):
    """A master and an agent that were given everything that is only warned about."""

    def warned(server):
        logs = tmp_path_factory.mktemp("logs")
        values = {"csi_plugin_config_dir": tmp_path_factory.mktemp("empty")}
        names = having("Warned", of_server("Flags", server))
        acls = {name: [] for name in having("Warned", TABLES["ACLs"])}
        return {name: values.get(name, True) for name in names} | {"acls": acls, "log_dir": logs}

    with new_cluster() as cluster:
        cluster.start_master(**warned("master"))
        isolation = ",".join(having("Warned", TABLES["Isolators"]))
        cluster.start_agent(**warned("agent"), isolation=isolation, image_providers="APPC,DOCKER")
        yield cluster


@pytest.fixture
def framework(running):
    framework = running.framework()
    yield framework
    framework.call("TEARDOWN")


def test_no_call_operation_or_capability_of_mesos_is_left_out():
    assert TABLES["Scheduler calls"].keys() == in_mesos("scheduler.Call.Type")
    assert TABLES["Executor calls"].keys() == in_mesos("executor.Call.Type")
    assert TABLES["Operations"].keys() == in_mesos("Offer.Operation.Type")
    assert TABLES["Framework capabilities"].keys() == in_mesos("FrameworkInfo.Capability.Type")
    for server in CATALOGS:
        assert of_server("Operator calls", server).keys() == in_mesos(f"{server}.Call.Type")


def test_scheduler_calls(framework):
    table, found = TABLES["Scheduler calls"], {"SUBSCRIBE": "Built"}
    for kind in sorted(table.keys() - found.keys(), key=lambda kind: (kind == "TEARDOWN", kind)):
        response = framework.call(kind, **smallest_body(scheduler.Call, kind) or {})
        found[kind] = status_of(response, kind)
    assert found == table


def test_executor_calls(framework):
    executor = Executor(framework)
    executor.start()  # It has sent SUBSCRIBE and UPDATE.
    found = dict.fromkeys(("SUBSCRIBE", "UPDATE"), "Built")
    sender = {"framework_id": ident(framework.id), "executor_id": ident(executor.id)}
    for call in (tagged("MESSAGE", data=b64(b"text")), tagged("HEARTBEAT")):
        response = framework.master.cluster.agent.request("POST", "/api/v1/executor", call | sender)
        found[call["type"]] = "Built" if response.status == 202 else response
    assert found == TABLES["Executor calls"]


def test_operations(framework):
    found = {}
    for kind in TABLES["Operations"]:
        operation = {"type": kind, kind.lower(): smallest_body(mesos.Offer.Operation, kind)}
        offer = framework.offer(cpus=4)
        if kind.startswith("LAUNCH"):
            framework.accept(offer, operation)
            found[kind] = "Built"
            continue
        framework.accept(offer, with_id(operation, kind))
        message = framework.operation_status(kind).get("message", "")
        found[kind] = "Refused" if kind in message and "not supported" in message else "Built"
    assert found == TABLES["Operations"]


def test_framework_capabilities(running):
    kinds = having("Built", TABLES["Framework capabilities"])
    framework = running.framework(base=kinds)
    shown = running.frameworks()[framework.id]["framework_info"]["capabilities"]
    assert [capability["type"] for capability in shown] == list(TABLES["Framework capabilities"])
    framework.send("TEARDOWN")


@pytest.mark.parametrize(("server", "call"), [("master", master.Call), ("agent", agent.Call)])
def test_operator_calls(running, server, call):
    table, process, found = of_server("Operator calls", server), getattr(running, server), {}
    for kind in table:
        if kind == "SUBSCRIBE":
            assert process.stream(OPERATOR, tagged(kind)).wait("SUBSCRIBED")
            found[kind] = "Built"
            continue
        body = smallest_body(call, kind)
        request = {"type": kind} | ({} if body is None else {kind.lower(): body})
        found[kind] = status_of(response := process.request("POST", OPERATOR, request), kind)
        assert response.status == 200 or not kind.startswith("GET_"), response
    assert found == table


@pytest.mark.parametrize("server", CATALOGS)
def test_endpoints(running, server):
    table, process = of_server("Endpoints", server), getattr(running, server)
    assert {path: status_of(process.request("GET", path), path) for path in table} == table


def test_each_server_serves_its_own_log(running):
    for server, path in ((running.master, "/master/log"), (running.agent, "/slave/log")):
        assert "has no effect" in server.get("/files/read", path=path, offset=0)["data"]


def test_messages_of_v0_drivers_are_refused(running):
    path = "/master/mesos.internal.RegisterFrameworkMessage"
    assert status_of(running.master.request("POST", path, b""), "libprocess") == "Refused"


def secret(**fields):
    variable = {"name": "A", "type": "SECRET", "secret": fields}
    return {"command": {"value": "true", "environment": {"variables": [variable]}}}


def in_container(**fields):
    return {"container": {"type": "MESOS"} | fields}


CSI = {"type": "CSI_VOLUME", "csi_volume": {"plugin_name": "plugin"}}
CONTAINERS = {
    "MESOS": in_container(),
    "VALUE": secret(type="VALUE", value={"data": b64(b"secret")}),
    "APPC": in_container(mesos={"image": {"type": "APPC", "appc": {"name": "image"}}}),
    "REFERENCE": secret(type="REFERENCE", reference={"name": "secret"}),
    "CSI_VOLUME": in_container(volumes=[{"mode": "RW", "container_path": "a", "source": CSI}]),
}


@pytest.mark.parametrize(("name", "status"), TABLES["Containers"].items())
def test_containers(framework, name, status):
    task = framework.launch(**{"command": "true"} | CONTAINERS[name])
    end = framework.status(task, where=lambda update: update["state"] in TERMINAL)
    if status == "Built":
        assert end["state"] == "TASK_FINISHED"
    else:
        assert name.partition("_")[0] in end["message"].upper()
        assert "not supported" in end["message"]


def resolved(server, argument):
    catalog = CATALOGS[server]
    needed = ["--work_dir=/unused", *["--master=127.0.0.1:1"] * (server == "agent")]
    return catalog.resolve(catalog.from_command_line([*needed, argument]))


def warnings_about(process, name):
    return len(
        re.findall(rf"(?m)^.*(?<![\w/]){re.escape(name)}(?![\w/]).*$", process.log.read_text())
    )


def test_isolators(running):
    table = TABLES["Isolators"]
    for name in having("Built", table):
        values, warnings = resolved("agent", f"--isolation={name}")
        assert (values["isolation"], warnings) == ({name}, [])
    for name in [*having("Warned", table), "appc"]:
        assert warnings_about(running.agent, name) == 1, name
    for name in having("Refused", table):
        with pytest.raises(StartupError, match=f"'{name}' is not supported"):
            resolved("agent", f"--isolation={name}")


def test_acls(running):
    assert set(having("Built", TABLES["ACLs"])) == {"permissive", *OBJECT_FIELD}
    for name in having("Warned", TABLES["ACLs"]):
        assert [warnings_about(server, name) for server in running.servers] == [1, 1], name
    assert not having("Refused", TABLES["ACLs"])


@pytest.mark.parametrize("server", CATALOGS)
def test_flags(running, server, tmp_path):
    table, catalog = of_server("Flags", server), CATALOGS[server]
    assert set(having("Built", table)) - catalog.flags.keys() == {"version"}
    assert catalog.rules.keys() == {*having("Warned", table), *having("Refused", table)}
    assert catalog.rules.keys().isdisjoint(catalog.flags)
    for name in having("Warned", table):
        assert warnings_about(getattr(running, server), f"--{name}") == 1, name
    (tmp_path / "a.json").write_text('{"libraries": [{"modules": [{"name": "m"}]}]}')
    values = {"modules": tmp_path / "a.json", "modules_dir": tmp_path}
    for name in having("Refused", table):
        with pytest.raises(StartupError, match=f"^--{name}: .*not supported"):
            resolved(server, f"--{name}={values.get(name, 'other')}")
