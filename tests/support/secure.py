"""Clusters that authenticate, and the people who use them."""

import json

from tests.support.builders import volume
from tests.support.framework import Framework

ALICE, BOB = ("alice", "wonderland"), ("bob", "builder")
ANY, NONE, SELF = {"type": "ANY"}, {"type": "NONE"}, {"type": "SELF"}


def only(*values):
    return {"values": list(values)}


def created_by(principal, disk):
    made = volume(disk)
    made["disk"]["persistence"]["principal"] = principal
    return made


def secret_file(path, text):
    """Return the flag's value that names it."""
    path.touch(mode=0o600)
    path.write_text(text)
    return f"file://{path}"


def credentials(cluster, *pairs):
    entries = [{"principal": name, "secret": secret} for name, secret in pairs or (ALICE, BOB)]
    return secret_file(cluster.root / "credentials.json", json.dumps({"credentials": entries}))


def start_secure_master(cluster, **flags):
    """It authenticates all HTTP clients, and is spoken to as ALICE."""
    kinds = ("frameworks", "readonly", "readwrite")
    flags |= {f"authenticate_http_{kind}": True for kind in kinds}
    flags.setdefault("http_framework_authenticators", "basic")
    if "credentials" not in flags:
        flags["credentials"] = credentials(cluster)
    return cluster.start_master(auth=ALICE, **flags)


def framework_of(cluster, auth, *args, **options):
    """Not subscribed yet."""
    framework = Framework(cluster, *args, **options)
    framework.master = cluster.master.as_user(auth)
    return framework
