"""`runrig local`: a master and an agent in one process."""

import asyncio
import contextlib
import os
import sys
import urllib.parse
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import Any

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.isolators.cgroups.scope import move_to_delegated_cgroup
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.server import serve_agent
from runrig._internal.auth.credentials import new_local_token
from runrig._internal.base.errors import StartupError
from runrig._internal.cli.servers import startup
from runrig._internal.flags import mesos
from runrig._internal.flags.catalog import Catalog
from runrig._internal.flags.fields import Flag, flags_of
from runrig._internal.flags.parsers import PATH
from runrig._internal.flags.settings import libprocess_warnings
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.server import serve_master
from runrig._internal.net.http_server.messages import HttpRequest, Reply
from runrig._internal.net.http_server.server import HttpServer
from runrig._internal.server import process

_DESCRIPTION = (
    "Run a master and an agent on this machine, and print the master's address once the agent has"
    " joined. It takes the flags of both; --port is the master's."
)
_WORK_DIR = Flag(None, PATH, "Where both keep their state. Default: $XDG_STATE_HOME/runrig/local")


def main(arguments: list[str]) -> int:
    flags = flags_of(AgentConfig) | flags_of(MasterConfig) | {"work_dir": _WORK_DIR}
    del flags["master"]
    flags["preemption"] = flags["preemption"]._replace(default="on")
    # A workstation's disk is often over 90% full, and ended tasks' sandboxes should outlast that.
    flags["gc_disk_headroom"] = flags["gc_disk_headroom"]._replace(default=0.01)
    catalog = Catalog(flags, mesos.AGENT | mesos.MASTER)
    startup.exit_on_help_or_version("local", _DESCRIPTION, catalog, arguments)
    given = catalog.from_command_line(arguments)
    if any(setting.name == "master" for setting in given):
        raise StartupError("--master has no place here; to join another master, use runrig agent")
    values, warnings = catalog.resolve([*catalog.from_environment(os.environ), *given])
    warnings += libprocess_warnings(os.environ)
    values = startup.with_discovered_ip(values)

    work_dir = values.get("work_dir") or _default_work_dir()
    for name in ("preemption", "gc_disk_headroom"):
        values.setdefault(name, flags[name].default)
    token = None if values.get("insecure") else new_local_token()
    master = MasterConfig(
        **_values_for(MasterConfig, values, work_dir=work_dir / "master", local_token=token)
    )
    agent_values = _values_for(
        AgentConfig,
        values,
        work_dir=work_dir / "agent",
        port=0,
        advertise_port=None,
        local_token=token,
    )
    if master.require_agent_domain and not master.domain:
        raise StartupError("--require_agent_domain would keep the agent out; add --domain")
    startup.start_log("master", master, warnings)
    move_to_delegated_cgroup(
        IsolationConfig(**_values_for(IsolationConfig, values)), keep_session=True
    )
    process.run_until_signalled(_serve(master, agent_values))
    return 0


def _values_for(config_type: type, values: Mapping[str, Any], **fixed: Any) -> dict[str, Any]:
    """Return those of the values that are flags of `config_type`, overridden by `fixed`."""
    return {name: values[name] for name in values.keys() & flags_of(config_type).keys()} | fixed


def _default_work_dir() -> Path:
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    if not os.path.isabs(state):
        raise StartupError("this user has no home directory; give --work_dir")
    return Path(state, "runrig", "local")


async def _serve(config: MasterConfig, agent_values: dict[str, Any]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if config.port:  # Then a client may be waiting for it already.
            stack.enter_context(config.token_published(config.port))
        master = await stack.enter_async_context(serve_master(config))
        if not config.port:
            stack.enter_context(config.token_published(master.port))
        joined = asyncio.Event()
        _hold_requests(master.http, joined)
        address = f"{'127.0.0.1' if config.ip == '0.0.0.0' else config.ip}:{master.port}"
        agent_config = AgentConfig(master=address, **agent_values)
        agent = await stack.enter_async_context(serve_agent(agent_config))
        registered: asyncio.Future[Any] = asyncio.ensure_future(agent.registered.wait())
        await asyncio.wait([registered, agent.stopped], return_when=asyncio.FIRST_COMPLETED)
        if registered.done():
            joined.set()
            startup.say_who_is_trusted(config)
            process.started()
            _show_link(config, address)
            print(address, flush=True)
        raise StartupError(f"the master shut the agent down: {await asyncio.shield(agent.stopped)}")


def _show_link(config: MasterConfig, address: str) -> None:
    """Print the page's address, with a token that signs in whoever opens it.

    That is why it bypasses the log. The token is in the fragment, which a browser never sends.
    """
    token = config.local_token
    fragment = f"#token={urllib.parse.quote(token.token, safe='')}" if token else ""
    scheme = "https" if config.tls_cert else "http"
    print(f"The web page: {scheme}://{address}/{fragment}", file=sys.stderr, flush=True)


def _hold_requests(server: HttpServer, until: asyncio.Event) -> None:
    """Delay all requests but the agent's link, so that any answer means a cluster that is ready."""
    answer = server.handler

    async def answer_later(request: HttpRequest) -> Reply:
        await until.wait()
        reply = answer(request)
        return reply if isinstance(reply, Reply) else await reply

    def hold(request: HttpRequest) -> Reply | Awaitable[Reply]:
        return (
            answer(request)
            if until.is_set() or b"upgrade" in request.headers
            else answer_later(request)
        )

    server.handler = hold
