"""`runrig agent`: run an agent until it is signalled or shut down."""

import asyncio
import signal

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.isolators.cgroups.scope import move_to_delegated_cgroup
from runrig._internal.agent.server import serve_agent
from runrig._internal.cli.servers import startup
from runrig._internal.flags import mesos
from runrig._internal.server import process


def main(arguments: list[str]) -> int:
    config = startup.set_up("agent", AgentConfig, mesos.AGENT, arguments)
    move_to_delegated_cgroup(config, keep_session=True)
    process.run_until_signalled(_serve(config))
    return 0


async def _serve(config: AgentConfig) -> None:
    async with serve_agent(config, leave_checkpointed=True) as agent:
        if config.credential or not config.on_loopback:
            startup.say_who_is_trusted(config)
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, agent.leave)
        process.started()
        await asyncio.shield(agent.stopped)
