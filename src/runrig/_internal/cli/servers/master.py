"""`runrig master`: run a master until it is signalled."""

import asyncio

from runrig._internal.cli.servers import startup
from runrig._internal.flags import mesos
from runrig._internal.master.config import MasterConfig
from runrig._internal.server import process


def main(arguments: list[str]) -> int:
    config = startup.set_up("master", MasterConfig, mesos.MASTER, arguments)
    process.run_until_signalled(_serve(config))
    return 0


async def _serve(config: MasterConfig) -> None:
    from runrig._internal.master.server import serve_master

    async with serve_master(config):
        startup.say_who_is_trusted(config)
        process.started()
        await asyncio.Future()
