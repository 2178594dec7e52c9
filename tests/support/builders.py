"""Builders of v1 messages, as the plain JSON that a client would send."""

import base64
import itertools
import time

from tests.support.transport import HOST
from tests.support.waiting import FOREVER

SLEEP = "sleep 600"
ROLE = "dev"
serial = itertools.count(1)


def ident(value):
    return {"value": value}


def duration(seconds):
    return {"nanoseconds": int(seconds * 1e9)}


def b64(data):
    return base64.b64encode(data).decode()


def tagged(kind, /, **body):
    """A call or operation: `{"type": "KILL", "kill": body}`."""
    return {"type": kind, kind.lower(): body} if body else {"type": kind}


def scalar(name, value, **fields):
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}, **fields}


def scalars(**amounts):
    return [scalar(name, value) for name, value in amounts.items()]


def ports(begin, end):
    return {"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": begin, "end": end}]}}


def labels(**pairs):
    return {"labels": [{"key": key, "value": value} for key, value in pairs.items()]}


def reserved(resource, role=ROLE, kind="DYNAMIC", **fields):
    """`resource` with one more reservation on its stack."""
    stack = [*resource.get("reservations", []), {"type": kind, "role": role, **fields}]
    return {**resource, "reservations": stack}


def volume(disk, name="vol", path="data", **fields):
    """A persistent volume made of the reserved resource `disk`."""
    info = {"persistence": {"id": name}, "volume": {"container_path": path, "mode": "RW"}}
    return {**disk, "disk": info, **fields}


def task_info(agent_id, command=SLEEP, *, task_id=None, cpus=0.5, mem=64, extra=(), **fields):
    """A TaskInfo. `command` is a shell string, a CommandInfo or None."""
    task_id = task_id or f"task-{next(serial)}"
    info = {
        "name": task_id,
        "task_id": ident(task_id),
        "agent_id": ident(agent_id),
        "resources": [*scalars(cpus=cpus, mem=mem), *extra],
    }
    if command is not None:
        info["command"] = {"value": command} if isinstance(command, str) else command
    return info | fields


def launch(*tasks):
    return tagged("LAUNCH", task_infos=list(tasks))


def default_executor(framework, name="pod"):
    return {
        "type": "DEFAULT",
        "executor_id": ident(name),
        "framework_id": ident(framework.id),
        "resources": scalars(cpus=0.5, mem=64, disk=32),
    }


def launch_group(executor, *tasks):
    return tagged("LAUNCH_GROUP", executor=executor, task_group={"tasks": list(tasks)})


def with_id(operation, name):
    """The operation, asking for feedback."""
    return operation | {"id": ident(name)}


def quota(role, guarantees=None, limits=None):
    """A QuotaConfig from plain `{name: amount}` maps."""
    maps = {"guarantees": guarantees, "limits": limits}
    maps = {key: {n: {"value": v} for n, v in m.items()} for key, m in maps.items() if m}
    return {"role": role} | maps


def machine(agent):
    return {"hostname": agent.hostname, "ip": HOST}


def schedule(*agents):
    """A maintenance schedule with one window, an hour from now."""
    start = duration(int(time.time()) + FOREVER)
    when = {"start": start, "duration": duration(FOREVER)}
    return {"windows": [{"machine_ids": [machine(a) for a in agents], "unavailability": when}]}
