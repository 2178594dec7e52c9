"""Mesos's flags that are warned about or refused. The others are fields of the configs."""

from runrig._internal.flags.rules import (
    EMPTY_DIR,
    NO_MODULES,
    NO_MODULES_IN_DIR,
    Rule,
    ignored,
    only,
)


def _ignored(names: str, *, switches: str, reason: str = "has no effect") -> dict[str, Rule]:
    return {
        **dict.fromkeys(names.split(), ignored(reason)),
        **dict.fromkeys(switches.split(), ignored(reason, is_switch=True)),
    }


def _refused(table: str) -> dict[str, Rule]:
    """`name=a|b` accepts those values: Mesos's default, and what Runrig does anyway."""
    entries = (entry.partition("=") for entry in table.split())
    return {
        name: only(*values.split("|")) if equals else only() for name, equals, values in entries
    }


_BOTH = {
    **_ignored(
        "logbufsecs external_log_file http_cors_allowed_origins",
        switches="initialize_driver_logging memory_profiling enable_cgroupsv2",
    ),
    **_refused("hooks= master_detector"),
    "modules": NO_MODULES,
    "modules_dir": NO_MODULES_IN_DIR,
}

MASTER = {
    **_BOTH,
    **_ignored(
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
    **_refused("""
        master_contender authenticators=crammd5 authorizers=local rate_limits
        allocator=hierarchical|HierarchicalDRF
    """),
}

AGENT = {
    **_BOTH,
    **_ignored(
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
    **_ignored(
        """
        docker docker_socket docker_mesos_image docker_remove_delay docker_stop_timeout
        docker_volume_checkpoint_dir
        """,
        switches="docker_kill_orphans",
        reason="has no effect: containers run without a Docker daemon",
    ),
    "csi_plugin_config_dir": EMPTY_DIR,
    # Modules and storage
    **_refused("""
        authenticatee=crammd5 authorizer=local secret_resolver container_logger
        resource_estimator resource_provider_config_dir qos_controller disk_profile_adaptor
        http_executor_domain_sockets=false domain_socket_location volume_gid_range
        xfs_project_range=[5000-10000] xfs_kill_containers=false xfs_quota_headroom=10MB
    """),
    # Networks
    **_refused("""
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
