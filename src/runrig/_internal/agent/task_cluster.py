"""What an agent tells jobs' tasks of their cluster: where its masters are, and whom to trust."""

import functools
import ssl
from collections.abc import Callable

from runrig._internal.agent.config import AgentConfig
from runrig._internal.auth import task_login
from runrig._internal.net.discovery.masters import Masters

_MOST_AUTHORITY_BYTES = 32 * 1024  # More is a system's whole bundle, which a task has too.


class TaskCluster:
    """Gives the variables of `task_login`. `announced` returns the masters that the leader named.

    A ZooKeeper URL is never passed on, since it may hold a password.
    """

    def __init__(self, config: AgentConfig, announced: Callable[[], tuple[str, ...]]) -> None:
        self._listed = tuple(map(str, Masters(config.master).listed))
        self._announced = announced
        self._tls = _trust_of(config)
        self._variables_with = functools.lru_cache(1)(self._make_variables)

    def variables(self) -> dict[str, str]:
        return self._variables_with(self._announced())

    def _make_variables(self, announced: tuple[str, ...]) -> dict[str, str]:
        masters = list(dict.fromkeys((*self._listed, *announced)))
        return task_login.cluster_variables(masters, self._tls) if masters else {}


def _trust_of(config: AgentConfig) -> dict[str, str] | None:
    """Return the `tls` of a credential by which a client knows the agent's masters."""
    if (context := config.login("", 0).tls) is None:
        return {} if "https://" in config.master.lower() else None
    if config.local_token and config.tls_cert:
        return config.own_clients_tls()
    authorities = "".join(map(ssl.DER_cert_to_PEM_cert, context.get_ca_certs(binary_form=True)))
    return {"ca": authorities} if 0 < len(authorities) <= _MOST_AUTHORITY_BYTES else {}
