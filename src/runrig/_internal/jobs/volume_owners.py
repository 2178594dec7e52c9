"""Asking an agent, through the master, whose a volume is. Only its agent knows."""

import urllib.parse

import msgspec

from runrig._internal.jobs.agent_api import VOLUME_PATH, VolumeAccess, VolumeQuery
from runrig.client import Operator, Unreachable

_TIMEOUT = 5.0


def query_volume(operator: Operator, agent_id: str, query: VolumeQuery) -> VolumeAccess:
    """Ask an agent who may use a volume. This blocks.

    Raises ClientError. An agent of a release that keeps no owners answers with 404.
    """
    path = f"/agents/{urllib.parse.quote(agent_id, safe='')}{VOLUME_PATH}"
    body = operator._transport.post(path, msgspec.json.encode(query), _TIMEOUT)
    try:
        return msgspec.json.decode(body, type=VolumeAccess)
    except ValueError as error:
        raise Unreachable(f"the agent's answer about a volume is malformed: {error}") from None
