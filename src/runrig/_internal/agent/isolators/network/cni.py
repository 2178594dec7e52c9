"""CNI networks, and calling their plugins."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runrig._internal.agent.host import programs
from runrig._internal.agent.isolators.interface import LaunchError
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_user_text

Document = dict[str, Any]

_PLUGIN_TIMEOUT = 120
_PORT_MAPPER = {"type": "portmap", "capabilities": {"portMappings": True}}
DOCKER_BRIDGE: Document = {
    "cniVersion": "0.4.0",
    "name": "runrig-bridge",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "runrig0",
            "isDefaultGateway": True,
            "ipMasq": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": "10.87.0.0/16", "dataDir": "/run/runrig/cni"},
        }
    ],
}
_log = Logger(__name__)


def find_network(directory: Path | None, name: str) -> Document | None:
    """Return a network's configuration, as a list of plugins.

    The files are read each time, so a network can be added while the agent runs.
    """
    if directory is None:
        return None
    for path in sorted(directory.iterdir()):
        try:
            network = json.loads(read_user_text(path))
            if network["name"] == name:
                plugins = network.get("plugins") or [network]
                return {**network, "plugins": list(map(_without_mesos_port_mapper, plugins))}
        except (OSError, ValueError, KeyError, TypeError) as error:
            _log.warning("{} is not the configuration of a CNI network: {!r}", path, error)
    return None


def _without_mesos_port_mapper(plugin: Document) -> Document:
    """Unwrap a plugin from Mesos's own port mapper, whose work the standard portmap does."""
    return dict(plugin["delegate"] if plugin["type"] == "mesos-cni-port-mapper" else plugin)


def requests(network: Document, info: Document, capabilities: Document) -> list[Document]:
    """Return what each of a network's plugins is to be given, in order.

    `info` is the NetworkInfo, for plugins that were made for Mesos.
    """
    plugins, version = list(network["plugins"]), network.get("cniVersion", "0.3.1")
    maps_ports = any(plugin.get("capabilities", {}).get("portMappings") for plugin in plugins)
    if capabilities.get("portMappings") and not maps_ports:
        plugins.append(_PORT_MAPPER)
        version = max(version, "0.3.1")  # Earlier versions have no chains.
    return [
        plugin
        | {
            "name": network["name"],
            "cniVersion": version,
            "args": plugin.get("args", {}) | {"org.apache.mesos": {"network_info": info}},
            "runtimeConfig": {
                name: value
                for name, value in capabilities.items()
                if value and plugin.get("capabilities", {}).get(name)
            },
        }
        for plugin in plugins
    ]


async def call(request: Document, variables: dict[str, str], plugins: Sequence[Path]) -> Document:
    """Run one plugin, and return its answer. Raises LaunchError."""
    search_path, kind = ":".join(map(str, plugins)), request["type"]
    if "/" in kind or not (program := shutil.which(kind, path=search_path)):
        raise LaunchError(f"The CNI plugin {kind!r} is not in {search_path} on the agent")
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"  # They run iptables.
    result = await programs.run(
        [program],
        timeout=_PLUGIN_TIMEOUT,
        stdin=json.dumps(request).encode(),
        variables=variables | {"CNI_PATH": search_path, "PATH": path},
    )
    try:
        answer: Document = dict(json.loads(result.stdout or b"{}"))
    except (ValueError, TypeError):
        answer = {"msg": "its answer is not a JSON object"}
    if result.status or "msg" in answer:
        cause = f"{answer.get('msg', '')} {answer.get('details', '')}".strip() or result.cause
        raise LaunchError(f"The CNI plugin {kind!r} of the network {request['name']!r}: {cause}")
    return answer


def addresses(result: Document) -> list[str]:
    """Return the IP addresses in a plugin's result, of any version of CNI."""
    older = [result[key]["ip"] for key in ("ip4", "ip6") if key in result]
    return [
        text.partition("/")[0] for text in older or [ip["address"] for ip in result.get("ips", ())]
    ]
