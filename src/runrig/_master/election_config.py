"""The flags of a master that has standbys."""

from dataclasses import dataclass

from runrig._discovery.address import ZooKeeperUrl
from runrig._flags import flag
from runrig._flags.discovery import ZOOKEEPER, SessionConfig


@dataclass(frozen=True, kw_only=True)
class ElectionConfig(SessionConfig):
    zk: ZooKeeperUrl | None = flag(
        None, ZOOKEEPER, "Elect the leader there, and keep the registry and the job queue there."
    )
