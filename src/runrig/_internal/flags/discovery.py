"""The flags with which servers find the leader."""

from dataclasses import dataclass

from runrig._internal.flags.fields import flag
from runrig._internal.flags.parsers import POSITIVE_DURATION, Parser
from runrig._internal.net import address
from runrig._internal.net.discovery import masters


def _masters(text: str) -> str:
    address.parse_masters(text)
    return text


MASTERS = Parser("HOST:PORT,...|zk://...", _masters, address.shown)
ZOOKEEPER = Parser("zk://HOST:PORT,.../PATH", address.parse_zookeeper)


@dataclass(frozen=True, kw_only=True)
class SessionConfig:
    """The flag that sets the timeout of a ZooKeeper session."""

    zk_session_timeout: float = flag(
        masters.SESSION_SECONDS,
        POSITIVE_DURATION,
        "How long ZooKeeper waits for this server. A silent leader is deposed after that.",
    )
