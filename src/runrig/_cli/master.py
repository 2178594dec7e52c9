"""`runrig master`"""

import asyncio

from runrig._cli import servers
from runrig._flags import mesos
from runrig._master.config import MasterConfig
from runrig._server import process


def main(arguments: list[str]) -> int:
    config = servers.set_up("master", MasterConfig, mesos.MASTER, arguments)
    process.run_until_signalled(_serve(config))
    return 0


async def _serve(config: MasterConfig) -> None:
    from runrig._master.server import serve_master

    async with serve_master(config):
        servers.say_who_is_trusted(config)
        process.started()
        await asyncio.Future()
