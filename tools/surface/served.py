"""What only a running cluster shows: routes, metrics, and the fields that `--json` prints."""

import asyncio
import functools
import http.client
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.server import serve_agent
from runrig._internal.jobs import api
from runrig._internal.jobs.options import structs
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.server import serve_master
from runrig._internal.net.http_server import routes
from runrig._internal.queue.routes import Routes
from runrig._internal.resources.text import parse_resources
from tools.command_lines import command_lines

# Each command that has --json, in an order in which every list has something in it.
SCRIPT = """
role set dev --weight 2 --guarantee cpus=1 --limit cpus=2 --json
role apply roles.toml --json
role list --json
login --master {master} --json
top --json
volume create db 8M --role dev
volume list --json
submit --name server --role dev --cpus 0.1 --port http -- sleep 600
submit --name a --role dev --json -- sh -c 'touch $RUNRIG_OUT/result; false'
wait a --json
forward server http --json
exec server --json -- true
cancel server
logs a --json
get a results --json
status a --json
why a --json
usage --json
share --json
status --json
retry a --json
cancel a --json
rm a --json
submit --name b --hold --array 0,60 --cpus 0.1 -- sleep {index}
update b --time 1h --json
hold b --json
release b --json
wait b.0
requeue b --json
cancel b
role remove ops --json
simulate trace.csv --agents 1 --resources cpus:1 --roles roles.toml --json
simulate --faults --json
"""
FILES = {
    "roles.toml": "[roles.ops]\nguarantee = { cpus = 1 }\n",
    "trace.csv": "submit_time,run_time,cpus,user\n0,1,1,ops\n1,1,2,ops\n",
}
# The keys of these objects are data, such as the names of resources.
MAPS = {"total", "offered", "allocated", "reserved", "consumed", "guarantee", "limit"}
MAPS |= {"usage", "users", "roles", "faults", "jobs_skipped"}
PRIVATE_ROUTES = ("/ui/", "/sign-in", "/internal/", "/jobs/snapshots")


def job_bodies() -> list[type[msgspec.Struct]]:
    """Return the structs of the queue's requests and answers."""

    def within(holder: object) -> list[type[msgspec.Struct]]:
        classes = [each for each in vars(holder).values() if isinstance(each, msgspec.StructMeta)]
        return [each for each in classes if each.__module__ == api.__name__]  # type: ignore[misc]

    bodies: list[type[msgspec.Struct]] = [structs.Options, structs.Spec, *within(api)]
    return [each for body in bodies for each in (body, *within(body))]


def lines() -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        return uvloop.run(_observe(Path(directory)))


async def _observe(root: Path) -> list[str]:
    add = routes.Router.add
    with mock.patch.object(routes.Router, "add", autospec=True, side_effect=add) as added:
        config = MasterConfig(work_dir=root / "master", port=0)
        async with serve_master(config) as master, serve_agent(_agent(root, master.port)) as agent:
            await agent.registered.wait()
            found = await asyncio.to_thread(list, _answers(root, master.port, agent.port))
    return [*found, *_routes({call.args[0] for call in added.call_args_list})]


def _agent(root: Path, master_port: int) -> AgentConfig:
    resources = parse_resources("cpus:4;mem:4096;disk:64;gpus:0")
    master = f"127.0.0.1:{master_port}"
    return AgentConfig(work_dir=root / "agent", port=0, master=master, resources=resources)


def _routes(routers: set[routes.Router]) -> Iterator[str]:
    for router in routers:
        server = "master" if router._process_name == "master" else "agent"
        for key, route in router.routes.items():
            path = key.decode()
            if path not in routes._UNSUPPORTED and not path.startswith(PRIVATE_ROUTES):
                yield f"route {server} {path} {b' '.join(route.methods).decode()}"
    for name, (method, _) in Routes(mock.Mock(), mock.Mock(), mock.Mock())._handlers.items():
        yield f"route queue {f'/jobs/{name}'.rstrip('/')} {method}"


def _answers(root: Path, master_port: int, agent_port: int) -> Iterator[str]:
    servers = {"master": master_port, "agent": agent_port}
    for server, port in servers.items():  # Before any role or framework has names of its own.
        yield from (f"metric {server} {n}" for n in json.loads(_get(port, "/metrics/snapshot")))
    yield from _printed(root, master_port)
    for server, port in servers.items():
        for family in text_string_to_metric_families(_get(port, "/metrics")):
            labels = sorted({label for sample in family.samples for label in sample.labels})
            if family.name.startswith("runrig_"):
                name = family.name + "_total" * (family.type == "counter")
                yield f"metric {server} {name}{{{','.join(labels)}}} {family.type}"


def _get(port: int, path: str) -> str:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def _printed(root: Path, port: int) -> Iterator[str]:
    """Run SCRIPT, and yield a line for each field that a command's --json prints."""
    for name, content in FILES.items():
        (root / name).write_text(content)
    unseen = {
        name
        for name, line in command_lines().items()
        if any(option.form in ("--json", "--[no-]json") for option in line.options())
    }
    master = f"127.0.0.1:{port}"
    for command in SCRIPT.strip().splitlines():
        with subprocess.Popen(
            [sys.executable, "-m", "runrig", *shlex.split(command.replace("{master}", master))],
            cwd=root,
            env=os.environ | {"RUNRIG_MASTER": master, "XDG_CONFIG_HOME": str(root)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as process:
            assert process.stdout
            if command.startswith("forward"):  # It prints one line, and goes on.
                output = process.stdout.readline()
                process.terminate()
                assert output, process.communicate()[1]
            else:
                output, errors = process.communicate()
                assert process.returncode in (0, 1), errors  # `wait` gives 1 for the failed job.
        if "--json" in command:
            name = max((name for name in command_lines() if command.startswith(name)), key=len)
            unseen.discard(name)
            yield from (f"output {name} {path}" for path in _paths("", json.loads(output)))
    assert not unseen, f"add {unseen} to SCRIPT"


def _paths(path: str, value: Any) -> Iterator[str]:
    """Yield the path of each leaf of a JSON value. One of the queue's bodies counts as a leaf."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield from _paths(f"{path}[]", value[0])
    elif not isinstance(value, dict):
        yield path
    elif body := _bodies_by_fields().get(frozenset(value)):
        yield f"{path or '.'}: {body}"
    elif path.rpartition(".")[2] in MAPS:
        yield from _paths(f"{path}.*", next(iter(value.values()), None))
    else:
        for key, member in value.items():
            yield from _paths(f"{path}.{key}", member)


@functools.cache
def _bodies_by_fields() -> dict[frozenset[str], str]:
    return {frozenset(body.__struct_fields__): body.__qualname__ for body in job_bodies()}
