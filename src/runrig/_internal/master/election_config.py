"""The flags of a master that has standbys."""

from dataclasses import dataclass

from runrig._internal.flags import flag
from runrig._internal.flags.discovery import ZOOKEEPER, SessionConfig
from runrig._internal.net.address import ZooKeeperUrl


@dataclass(frozen=True, kw_only=True)
class ElectionConfig(SessionConfig):
    zk: ZooKeeperUrl | None = flag(
        None, ZOOKEEPER, "Elect the leader there, and keep the registry and the job queue there."
    )
