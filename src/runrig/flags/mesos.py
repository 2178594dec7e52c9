"""Mesos's flags, and what is done with each for as long as no config has a field of its name."""

from runrig.flags.rules import (
    EMPTY_DIR,
    NO_MODULES,
    NO_MODULES_IN_DIR,
    Rule,
    ignored,
    items,
    only,
)


def _ignored(names: str, *, switches: str) -> dict[str, Rule]:
    return {
        **dict.fromkeys(names.split(), ignored()),
        **dict.fromkeys(switches.split(), ignored(is_switch=True)),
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
    **_refused("""
        acls firewall_rules http_authenticators=basic
        authenticate_http_readonly=false authenticate_http_readwrite=false
        hooks= master_detector zk_session_timeout=10secs
    """),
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
        "has no effect: it guards only v0 drivers, and HTTP frameworks are not authenticated",
        is_switch=True,
    ),
    **_refused("""
        zk master_contender credentials authenticate_agents=false
        authenticate_http_frameworks=false http_framework_authenticators=basic
        authenticators=crammd5 authorizers=local rate_limits
        allocator=hierarchical|HierarchicalDRF whitelist=*
        agent_removal_rate_limit recovery_agent_removal_limit=100%
        registry_gc_interval=15mins registry_max_agent_age=2weeks
        publish_per_framework_metrics=true
    """),
}

AGENT = {
    **_BOTH,
    **_ignored(
        """
        launcher_dir runtime_dir fetcher_cache_dir
        image_provisioner_backend appc_simple_discovery_uri_prefix appc_store_dir
        docker_mesos_image registration_backoff_factor authentication_backoff_factor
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
    "csi_plugin_config_dir": EMPTY_DIR,
    "containerizers": items(accepted="mesos"),
    "image_providers": items(ignored="appc"),
    "launcher": items(accepted="posix", ignored="linux"),
    "isolation": items(
        accepted="posix/cpu posix/mem filesystem/posix environment_secret",
        ignored="""
        cgroups/blkio cgroups/cpuset cgroups/hugetlb cgroups/net_prio cgroups/perf_event
        filesystem/shared appc/runtime
        """,
    ),
    # Security
    **_refused("""
        credential http_credentials jwt_secret_key authenticate_http_executors=false
        authenticatee=crammd5 authorizer=local secret_resolver
    """),
    # Executors, sandboxes and recovery
    **_refused("""
        systemd_enable_support=true|false
        recover=reconnect recovery_timeout=15mins strict=true
        executor_reregistration_timeout=2secs
        gc_delay=1weeks gc_disk_headroom=0.1 gc_non_executor_container_sandboxes=false
        disk_watch_interval=1mins container_disk_watch_interval=15secs
        enforce_container_disk_quota=false container_logger
        fetcher_cache_size=2GB fetcher_stall_timeout=1mins
        hadoop_home= frameworks_home= http_executor_domain_sockets=false domain_socket_location
        resource_estimator resource_provider_config_dir qos_controller disk_profile_adaptor
    """),
    # Containers
    **_refused("""
        default_container_info default_container_dns default_container_shm_size image_gc_config
        docker=docker docker_config docker_registry=https://registry-1.docker.io
        docker_socket=/var/run/docker.sock docker_store_dir=/tmp/mesos/store/docker
        docker_ignore_runtime=false docker_kill_orphans=true docker_remove_delay=6hrs
        docker_stop_timeout=0ns docker_volume_chown=false
        docker_volume_checkpoint_dir=/var/run/mesos/isolators/docker/volume
        sandbox_directory=/mnt/mesos/sandbox host_path_volume_force_creation volume_gid_range
        cgroups_root=mesos cgroups_hierarchy=/sys/fs/cgroup cgroups_enable_cfs=false
        cgroups_limit_swap=false cgroups_net_cls_primary_handle cgroups_net_cls_secondary_handles
        nvidia_gpu_devices allowed_devices effective_capabilities bounding_capabilities
        seccomp_config_dir seccomp_profile_name
        disallow_sharing_agent_ipc_namespace=false disallow_sharing_agent_pid_namespace=false
        xfs_project_range=[5000-10000] xfs_kill_containers=false xfs_quota_headroom=10MB
    """),
    # Networks
    **_refused("""
        network_cni_plugins_dir network_cni_config_dir eth0_name lo_name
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
