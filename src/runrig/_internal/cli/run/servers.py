"""The servers of `run --local`. Most of its time goes on imports, so they load side by side."""

import asyncio
import importlib
import socket
import tempfile
from pathlib import Path

from runrig._internal.auth.credentials import new_local_token
from runrig._internal.auth.login import Credential
from runrig._internal.base import logs
from runrig._internal.base.errors import StartupError
from runrig._internal.cli.commands import bulk_import
from runrig._internal.cli.run.forking import READY, forked
from runrig._internal.server import process

# Silence only means that the machine was suspended.
_PING_TIMEOUT_SECONDS = 365 * 86400.0
_MAX_LINE_BYTES = 4096
_NEEDED_BY_BOTH = (
    "runrig._internal.net.link.connection",
    "runrig._internal.server.api.common",
    "runrig._internal.server.security",
    "runrig._internal.net.http_server.server",
    "runrig._internal.flags.resources",
)


def serve(parent: socket.socket, environment: dict[str, str]) -> None:
    """Run a master in this process, and an agent in a child, until `parent` hangs up."""
    logs.configure("run", "ERROR")
    if not tempfile.gettempdir().isprintable():
        raise StartupError("the temporary directory's name is not UTF-8 text; change TMPDIR")
    with bulk_import():
        for name in _NEEDED_BY_BOTH:
            importlib.import_module(name)
    token = new_local_token()
    with tempfile.TemporaryDirectory(prefix="runrig-") as private:

        def serve_the_agent(master: socket.socket) -> None:
            parent.close()
            process.run_until_signalled(_agent(master, Path(private, "agent"), token, environment))

        with forked(serve_the_agent) as agent:
            process.run_until_signalled(_master(parent, agent, Path(private, "master"), token))


async def _master(
    parent: socket.socket, agent: socket.socket, work_dir: Path, token: Credential
) -> None:
    """Serve the master. The agent is told its address, and so is the parent once both are ready."""
    with bulk_import():
        from runrig._internal.master.config import MasterConfig
        from runrig._internal.master.server import serve_master

    config = MasterConfig(
        port=0,
        work_dir=work_dir,
        registry="in_memory",
        agent_ping_timeout=_PING_TIMEOUT_SECONDS,
        queue_in_process=True,
        local_token=token,
    )
    async with serve_master(config) as master:
        address = f"{config.ip}:{master.port}"
        agent.sendall(address.encode())
        importlib.import_module("runrig._internal.queue.service")  # While the agent starts.
        if not (line := await _receive(agent)).startswith(READY):
            raise StartupError(line or "the agent crashed")
        with config.token_published(master.port):
            parent.sendall(f"{READY}{address}\n".encode())
            ends = [asyncio.ensure_future(_receive(other)) for other in (parent, agent)]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            agent.shutdown(socket.SHUT_WR)


async def _agent(
    master: socket.socket, work_dir: Path, token: Credential, environment: dict[str, str]
) -> None:
    """Serve the agent, from when `master` gives its address until it hangs up."""
    with bulk_import():
        from runrig._internal.agent.config import AgentConfig
        from runrig._internal.agent.isolators.cgroups.scope import move_to_delegated_cgroup
        from runrig._internal.agent.server import serve_agent

    if not (address := await _receive(master)):
        return
    config = AgentConfig(
        master=address,
        port=0,
        work_dir=work_dir,
        switch_user=False,
        local_token=token,
        recovery_timeout=0.0,  # No agent will come back for its tasks.
        executor_environment_variables=environment,
        max_log_size=0,  # The log is the command's only way out, so none of it may be dropped.
    )
    move_to_delegated_cgroup(config, keep_session=False)  # Our parents stay in it.
    async with serve_agent(config) as agent:
        joined = asyncio.ensure_future(agent.registered.wait())
        joined.add_done_callback(lambda _: joined.cancelled() or master.send(READY.encode()))
        await _receive(master)
        joined.cancel()


async def _receive(other: socket.socket) -> str:
    """Return the next message from another process, which is empty if that has hung up."""
    other.setblocking(False)
    try:
        data = await asyncio.get_running_loop().sock_recv(other, _MAX_LINE_BYTES)
    except ConnectionError:
        return ""
    return data.decode(errors="replace").strip("\n")
