"""The flags of Mesos that are not fields of a server's config, and are ignored or refused.

`MASTER` and `AGENT`, at the end, give each of them a `FlagRule`.
"""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from runrig._internal.base import units as units
from runrig._internal.base.text_files import read_value
from runrig._internal.flags.parsers import BOOLEAN
from runrig._internal.flags.settings import FILE_PREFIX, GivenFlag

UNSUPPORTED = "not supported in this release"


class FlagRule(NamedTuple):
    """What to do with such a flag. `check` returns any warning, or raises ValueError to refuse."""

    check: Callable[[GivenFlag], str | None]
    is_switch: bool = False


def ignored(reason: str, *, is_switch: bool = False) -> FlagRule:
    """Return the rule that takes any value, with this warning."""
    return FlagRule(lambda _: reason, is_switch)


def only(*values: str) -> FlagRule:
    """Return the rule that refuses any value but these. It never shows one: it may be secret."""

    def check(setting: GivenFlag) -> None:
        if not values:
            raise ValueError(f"{UNSUPPORTED}; remove it")
        if _meaning(setting.text()) not in map(_meaning, values):
            other_than = " or ".join(map(repr, values))
            raise ValueError(f"a value other than {other_than} is {UNSUPPORTED}")

    return FlagRule(check, is_switch=bool({"true", "false"} & set(values)))


def _meaning(text: str) -> object:
    """Return a value that is equal for `1mins` and `60secs`, or for `0` and `false`."""
    for parse in (BOOLEAN.parse, units.parse_duration, units.parse_size, float):
        with contextlib.suppress(ValueError):
            return parse(text)
    return text


def _check_manifest(manifest: str) -> None:
    try:
        libraries = json.loads(manifest or "{}").get("libraries", [])
        names = [module["name"] for library in libraries for module in library.get("modules", [])]
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError(
            f"this is no JSON list of modules, and modules are {UNSUPPORTED}"
        ) from None
    if names:
        raise ValueError(f"the module {names[0]!r} is {UNSUPPORTED}; remove it")


def _check_modules(setting: GivenFlag) -> None:
    text = setting.text()
    _check_manifest(read_value(Path(text)) if text.startswith("/") else text)


def _check_modules_dir(setting: GivenFlag) -> None:
    for path in _listing(setting):
        _check_manifest(read_value(path))


def _check_empty_dir(setting: GivenFlag) -> str:
    if paths := _listing(setting):
        raise ValueError(f"what {paths[0]} configures is {UNSUPPORTED}; remove it")
    return "has no effect"


def _listing(setting: GivenFlag) -> list[Path]:
    if not (directory := str(setting.value).removeprefix(FILE_PREFIX)):
        return []
    try:
        return sorted(Path(directory).iterdir())
    except OSError as error:
        raise ValueError(f"cannot read {directory!r} ({error.strerror})") from None


NO_MODULES = FlagRule(_check_modules)
NO_MODULES_IN_DIR = FlagRule(_check_modules_dir)
EMPTY_DIR = FlagRule(_check_empty_dir)


def _ignored_table(
    names: str, *, switches: str, reason: str = "has no effect"
) -> dict[str, FlagRule]:
    """Return the rules that ignore these flags and switches, which white space divides."""
    return {
        **dict.fromkeys(names.split(), ignored(reason)),
        **dict.fromkeys(switches.split(), ignored(reason, is_switch=True)),
    }


def _refused_table(table: str) -> dict[str, FlagRule]:
    """Return the rules that refuse these flags.

    `name=a|b` accepts those values: Mesos's default, and what Runrig does anyway.
    """
    entries = (entry.partition("=") for entry in table.split())
    return {
        name: only(*values.split("|")) if equals else only() for name, equals, values in entries
    }


_BOTH = {
    **_ignored_table(
        "logbufsecs external_log_file http_cors_allowed_origins",
        switches="initialize_driver_logging memory_profiling enable_cgroupsv2",
    ),
    **_refused_table("hooks= master_detector"),
    "modules": NO_MODULES,
    "modules_dir": NO_MODULES_IN_DIR,
}

MASTER = {
    **_BOTH,
    **_ignored_table(
        """
        quorum registry_fetch_timeout registry_store_timeout role_sorter framework_sorter
        allocator_agent_recovery_factor allocator_recovery_timeout webui_dir
        offer_constraints_re2_max_mem offer_constraints_re2_max_program_size
        authentication_v0_timeout
        """,
        switches="registry_strict log_auto_initialize",
    ),
    "authenticate_frameworks": ignored(
        "has no effect: it guards only v0 drivers; see --authenticate_http_frameworks",
        is_switch=True,
    ),
    **_refused_table("""
        master_contender authenticators=crammd5 authorizers=local rate_limits
        allocator=hierarchical|HierarchicalDRF
    """),
}

AGENT = {
    **_BOTH,
    **_ignored_table(
        """
        launcher_dir image_provisioner_backend appc_simple_discovery_uri_prefix appc_store_dir
        registration_backoff_factor authentication_backoff_factor
        authentication_timeout_min authentication_timeout_max
        executor_reregistration_retry_interval http_heartbeat_interval cgroups_destroy_timeout
        agent_features agent_subsystems systemd_runtime_directory
        perf_events perf_interval perf_duration
        qos_correction_interval_min oversubscribed_resources_interval network_link_speed
        network_rate_statistics_window network_rate_statistics_interval ip6 ip6_discovery_command
        """,
        switches="""
        http_command_executor cgroups_cpu_enable_pids_and_tids_count revocable_cpu_low_priority
        network_enable_socket_statistics_summary network_enable_socket_statistics_details
        network_enable_snmp_statistics network_enable_rate_statistics
        network_cni_root_dir_persist network_cni_metrics
        """,
    ),
    **_ignored_table(
        """
        docker docker_socket docker_mesos_image docker_remove_delay docker_stop_timeout
        docker_volume_checkpoint_dir
        """,
        switches="docker_kill_orphans",
        reason="has no effect: containers run without a Docker daemon",
    ),
    "csi_plugin_config_dir": EMPTY_DIR,
    # Modules and storage
    **_refused_table("""
        authenticatee=crammd5 authorizer=local secret_resolver container_logger
        resource_estimator resource_provider_config_dir qos_controller disk_profile_adaptor
        http_executor_domain_sockets=false domain_socket_location volume_gid_range
        xfs_project_range=[5000-10000] xfs_kill_containers=false xfs_quota_headroom=10MB
    """),
    # Networks
    **_refused_table("""
        cgroups_net_cls_primary_handle cgroups_net_cls_secondary_handles eth0_name lo_name
        ephemeral_ports_per_container=1024 container_ports_watch_interval=30secs
        container_ports_isolated_range enforce_container_ports=false
        check_agent_port_range_only=false
        egress_rate_limit_per_container egress_rate_per_cpu egress_ceil_limit egress_burst
        minimum_egress_rate_limit maximum_egress_rate_limit
        egress_unique_flow_per_container=false egress_flow_classifier_parent=root
        ingress_rate_limit_per_container ingress_rate_per_cpu ingress_ceil_limit ingress_burst
        minimum_ingress_rate_limit maximum_ingress_rate_limit
        ingress_isolate_existing_containers=true
    """),
}
