"""Quota, as the simplest thing that only the master's store keeps."""

from tests.support.builders import quota


def set_limit(master, role, cpus):
    master.ok("UPDATE_QUOTA", quota_configs=[quota(role, limits={"cpus": cpus})])


def limits(master):
    configs = master.ok("GET_QUOTA")["status"].get("configs", [])
    return {config["role"]: config["limits"]["cpus"]["value"] for config in configs}
