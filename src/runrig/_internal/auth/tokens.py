"""JSON web tokens: a browser's session, and an executor's proof of which one it is."""

import functools
import hashlib
import time
from collections.abc import Callable, Iterable
from typing import Any

from runrig._internal.auth.login import Credential

SESSION_SECONDS = 12 * 3600
_ALGORITHM = "HS256"


def session(credential: Credential) -> str:
    """Return a token for a browser's session.

    It is signed with the user's secret, so every master honours it until that changes.
    """
    claims = {"sub": credential.principal, "exp": int(time.time()) + SESSION_SECONDS}
    return _encode(claims, _session_key(credential))


def session_owner(
    token: bytes, credentials_of: Callable[[str], Iterable[Credential]]
) -> str | None:
    """Return the principal whose session a token is, or None if it is not valid."""
    principal = _decode(token, None).get("sub")
    if not isinstance(principal, str):
        return None
    keys = map(_session_key, credentials_of(principal))
    return principal if any(_decode(token, key) for key in keys) else None


def for_executor(key: bytes, framework_id: str, executor_id: str, container_id: str) -> str:
    """Return the token with which an executor proves which one it is."""
    return _encode({"fid": framework_id, "eid": executor_id, "cid": container_id}, key)


@functools.lru_cache(4096)
def _container(key: bytes, token: bytes) -> str | None:
    container_id = _decode(token, key).get("cid")
    return container_id if isinstance(container_id, str) else None


def executors_container(key: bytes, token: bytes) -> str | None:
    """Return the container id in an executor's token, or None if it is not valid."""
    return _container(key, token) if len(token) < 4096 else None


def _session_key(credential: Credential) -> bytes:
    return hashlib.sha256(f"session {credential.token}".encode()).digest()


def _encode(claims: dict[str, Any], key: bytes) -> str:
    import jwt  # Slow to import, and many servers never need it.

    return jwt.encode(claims, key, _ALGORITHM)


def _decode(token: bytes, key: bytes | None) -> dict[str, Any]:
    """Return a token's claims, or none if it is invalid. Without a key, nothing is checked."""
    import jwt

    try:
        return jwt.decode(token, key or b"", [_ALGORITHM], {"verify_signature": key is not None})
    except (jwt.PyJWTError, RecursionError):
        return {}
