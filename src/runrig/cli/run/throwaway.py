"""A master and an agent that last for one task."""

import os
import tempfile
from pathlib import Path

from runrig import logs
from runrig.agent.config import AgentConfig
from runrig.agent.server import serve_agent
from runrig.cli.arguments import CommandError
from runrig.cli.run import interruptions
from runrig.cli.run.framework import OneTask
from runrig.cli.run.options import Job
from runrig.client import ClientError
from runrig.master.config import MasterConfig
from runrig.master.server import serve_master
from runrig.server import process

# All are one process, so silence only means that it was suspended, as by Ctrl-Z.
_PATIENCE_SECONDS = 365 * 86400.0


def run(job: Job) -> int:
    _fill_closed_standard_streams()
    logs.configure("run", "ERROR")
    try:
        if not tempfile.gettempdir().isprintable():
            raise CommandError("the temporary directory's name is not UTF-8 text; change TMPDIR")
        return process.run(_run(job))
    except (ClientError, OSError) as error:
        raise CommandError(f"the throwaway cluster failed: {error}") from None


async def _run(job: Job) -> int:
    master_config = MasterConfig(port=0, registry="in_memory", agent_ping_timeout=_PATIENCE_SECONDS)
    with (
        interruptions.watched() as interrupted,
        tempfile.TemporaryDirectory(prefix="runrig-") as private,
    ):
        async with serve_master(master_config) as master:
            address = f"{master_config.ip}:{master.port}"
            agent_config = AgentConfig(
                master=address,
                port=0,
                work_dir=Path(private, "agent"),
                switch_user=False,
            )
            async with serve_agent(agent_config):
                return await OneTask(job, address, _PATIENCE_SECONDS).run(
                    Path(private), interrupted
                )


def _fill_closed_standard_streams() -> None:
    """Or a socket of ours would take the number, and be handed to the task as its stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
