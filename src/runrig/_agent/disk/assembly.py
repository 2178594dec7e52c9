"""The isolators that fill, watch and remove sandboxes."""

import ssl
from pathlib import Path

from runrig._agent.config import AgentConfig
from runrig._agent.disk.collector import Collector
from runrig._agent.disk.log_cap import LogCap, log_limit
from runrig._agent.disk.quota import DiskQuota
from runrig._agent.fetcher.isolator import Fetcher
from runrig._agent.isolators.interface import Isolator
from runrig._agent.leader import Leader
from runrig._agent.sandboxes import Sandboxes
from runrig._agent.volumes import VolumeStorage

_MEASURING = {"disk/du", "posix/disk"}


def sandbox_isolators(
    config: AgentConfig,
    work_dir: Path,
    sandboxes: Sandboxes,
    storage: VolumeStorage,
    leader: Leader,
) -> list[Isolator]:
    isolators: list[Isolator] = [Collector(config, sandboxes)]
    if limit := log_limit(config, sandboxes.disk):
        isolators.append(LogCap(limit, sandboxes))
    if config.enforce_container_disk_quota or _MEASURING.intersection(config.isolation or ()):
        isolators.append(DiskQuota(config, storage))
    return [*isolators, Fetcher(config, work_dir, _cluster_certificates(config), leader)]


def _cluster_certificates(config: AgentConfig) -> str:
    """Whom the agent trusts to be its master, which serves the snapshots of jobs."""
    context = config.login("", 0).tls
    authorities = context.get_ca_certs(binary_form=True) if context else []
    return "".join(map(ssl.DER_cert_to_PEM_cert, authorities)) + (config.own_certificate or "")
