"""Translation to and from version 1 of the supervisor's protocol, that of the first release.

A supervisor of that release runs on through an upgrade, with its tasks. It is given no new
container, and knows nothing of jobs. Its messages are dicts with no tag, so this is the one place
that tells them apart by their keys.

No release spoke version 2. Such a supervisor is refused by name, and its tasks are left alone.
"""

import marshal
from typing import Any

from runrig._internal.supervisor import messages

VERSION = 1


def encode(order: messages.Order) -> bytes | None:
    """Return an order's payload, or None for one that version 1 lacks."""
    fields: dict[str, object]
    match order:
        case messages.Configure():
            fields = {"patience": order.recovery_timeout, "grace": order.grace_seconds}
        case messages.TerminateContainer() | messages.KillContainer():
            fields = {"id": order.id, "force": isinstance(order, messages.KillContainer)}
        case messages.SignalContainer():
            fields = {"id": order.id, "signal": order.number}
        case messages.WriteInput():
            fields = {"id": order.id, "input": order.data}
        case messages.ResizeTerminal():
            fields = {"id": order.id, "window": order.window}
        case messages.ForgetContainer():
            fields = {"id": order.id, "forget": True}
        case _:
            return None
    return marshal.dumps(fields, 4)


def decode_hello(payload: bytes) -> messages.Hello | messages.StartupRefused:
    """Return the supervisor's first message."""
    fields = marshal.loads(payload)
    if "refusal" in fields:
        return messages.StartupRefused(VERSION, fields["refusal"])
    hello = messages.Hello(VERSION, running=[], ended=[])
    for entry in fields["containers"]:
        if "wait_status" in entry:
            hello.ended.append(messages.ContainerEnded.from_dict(entry))
        else:
            is_starting = entry.get("starting", False)
            hello.running.append(messages.RunningContainer(entry["id"], entry["pid"], is_starting))
    return hello


def decode_report(payload: bytes) -> messages.Report:
    """Return a message that the supervisor sent after its first."""
    fields: dict[str, Any] = marshal.loads(payload)
    if "wait_status" in fields:
        return messages.ContainerEnded.from_dict(fields)
    if "pid" in fields:
        return messages.ContainerStarted(fields["id"], fields["pid"])
    return messages.InputWritten(fields["id"])
