"""Restricting the nodes that were made while the masters had no password."""

from collections.abc import Sequence

from kazoo.security import ACL, ANYONE_ID_UNSAFE

from runrig._internal.base.logs import Logger
from runrig._internal.net.discovery.zookeeper import contenders
from runrig._internal.store.interface import StoreError
from runrig._internal.store.zookeeper.election import SECRET_NODE, replace_secret
from runrig._internal.store.zookeeper.nodes import HEAD_NODE, PARENT
from runrig._internal.store.zookeeper.session import SessionOver, ZooKeeperSession

_log = Logger(__name__)


def close_open_nodes(session: ZooKeeperSession) -> None:
    """Take away everyone's access to the store's nodes, and their right to join the election.

    Only the store's writer may call this, since it locks out every master that lacks the password.
    A node does not inherit its parent's ACL, so each is looked at. What an ACL grants to anyone in
    particular stays.
    """
    if not session.url.credentials:
        return
    path = session.url.path
    head, secret = f"{path}/{HEAD_NODE}", f"{path}/{SECRET_NODE}"
    closed = _restrict(session, [f"{path}/{PARENT}", head], session.private_acl)
    blobs = [f"{head}/{name}" for name in session.children(head)]
    closed += _restrict(session, blobs, session.private_acl)
    if _restrict(session, [secret], session.private_acl):
        replace_secret(session)
    if any(node.startswith(head) for node in closed):
        _log.warning("The store at {} was open to all, and is now closed", session.url)
    election = [f"{path}/{name}" for name in contenders(session.children(path))]
    try:  # The root is everyone's, and another path may be one that an administrator made.
        _restrict(session, [*election, path] if path else election, session.public_acl)
    except SessionOver:
        raise
    except StoreError:
        _log.error("Anyone can join the election at {}; change that node's ACL", session.url)


def _restrict(session: ZooKeeperSession, paths: Sequence[str], wanted: Sequence[ACL]) -> list[str]:
    """Restrict the nodes that give everyone more than `wanted` does, and return them."""
    allowed = _world_permissions(wanted)
    found = session.call_each(paths, lambda client, path: client.get_acls_async(path))
    changes = {
        path: [*(entry for entry in answer[0] if entry.id != ANYONE_ID_UNSAFE), *wanted]
        for path, answer in zip(paths, found, strict=True)
        if answer and _world_permissions(answer[0]) & ~allowed
    }
    session.call_each(
        list(changes), lambda client, path: client.set_acls_async(path, changes[path])
    )
    return list(changes)


def _world_permissions(acl: Sequence[ACL]) -> int:
    permissions = 0
    for entry in acl:
        if entry.id == ANYONE_ID_UNSAFE:
            permissions |= entry.perms
    return permissions
