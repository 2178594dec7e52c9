"""How a job's task calls its own cluster, with what it finds in its environment.

The queue gives it a token (`task_tokens.py`). Its agent says where the masters are and whom to
trust, since only the agent knows what works from there. None of it is a file, so it costs a launch
nothing and works in an image.
"""

from __future__ import annotations

import binascii
import json
import os

from runrig._internal.auth import login
from runrig._internal.auth.task_variables import CLUSTER, SEPARATOR, TOKEN

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from collections.abc import Callable, Sequence

# Names the task whose process is calling, if it shows some other credential. It grants nothing.
TASK_HEADER = "Runrig-Task"


def cluster_variables(masters: Sequence[str], tls: dict[str, str] | None) -> dict[str, str]:
    """Return an agent's part of a task's environment.

    `tls` is as in a `Credential`. It is empty for the system's authorities, and None without TLS.
    """
    cluster = json.dumps({"masters": masters, "tls": tls}).encode()
    return {
        "RUNRIG_MASTER": ",".join(masters),
        CLUSTER: binascii.b2a_base64(cluster, newline=False).decode(),
    }


def with_token(token: str, tls: ssl.SSLContext | None) -> login.Login:
    """Return the login that shows a task's token."""
    found = login.Login(None, tls)
    found.headers["Authorization"] = f"Bearer {token}"
    return found


def find(address: str, find_usual: Callable[[], login.Login]) -> login.Login:
    """Return the login for a master, which outside any task is the usual one.

    The token is for the task's own masters, unless RUNRIG_CREDENTIAL names another credential.
    Under any other name a master gets it only if there is no other, and only by proving with the
    cluster's CA that it is one of them. Raises ValueError if the variables are damaged.
    """
    if not (token := os.environ.get(TOKEN)):
        return find_usual()
    if not (token.isascii() and token.isprintable()):
        raise ValueError(f"{TOKEN} is not the token that this task was given")
    packed = None if os.environ.get("RUNRIG_CREDENTIAL") else os.environ.get(CLUSTER)
    masters, tls = _unpacked(packed) if packed else ([], None)
    if address not in masters:
        usual = find_usual()
        if usual.principal or usual.tls or not tls:
            usual.headers[TASK_HEADER] = token.partition(SEPARATOR)[0]
            return usual
    if tls:
        return with_token(token, login.tls_context(**tls))
    return with_token(token, None if tls is None else login.showing(None, https=True).tls)


def _unpacked(packed: str) -> tuple[list[str], dict[str, str] | None]:
    try:
        cluster = json.loads(binascii.a2b_base64(packed))
        return cluster["masters"], cluster["tls"]
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{CLUSTER} is not what this task's agent gave it") from None
