"""Mesos's ACLs: who may do what to which object.

Start with `Caller`, in `callers`. `actions` lists what can be allowed, and `document` reads
`--acls`. Nothing here reads a clock, socket or disk.
"""

from runrig._internal.auth.acls.actions import Action
from runrig._internal.auth.acls.callers import ANYONE, NOBODY, QUEUE_PRINCIPAL, Acls, Caller, Users

__all__ = ["ANYONE", "NOBODY", "QUEUE_PRINCIPAL", "Acls", "Action", "Caller", "Users"]
