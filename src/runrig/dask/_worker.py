"""A job's process: python -m runrig.dask._worker SCHEDULER OPTIONS_AS_JSON"""

import asyncio
import contextlib
import json
import os
import signal
import string
import sys
from pathlib import Path
from typing import Any

from distributed import Worker
from distributed.comm.addressing import get_address_host
from distributed.core import Status
from distributed.security import Security
from distributed.utils import get_ip

from runrig.dask._settings import EXPIRED, NOTICE, SECURITY_VARIABLE

_RETIRE_PAUSE_SECONDS = 0.5


class _Worker(Worker):
    """A worker that asks for a successor when it reaches its lifetime."""

    async def close_gracefully(
        self, restart: bool | None = None, reason: str = "worker-close-gracefully"
    ) -> None:
        if reason == "worker-lifetime-reached":
            with contextlib.suppress(OSError):  # Without a scheduler, nobody needs a successor.
                await getattr(self.scheduler, EXPIRED)(name=self.name)
        await super().close_gracefully(restart, reason)


async def _work(scheduler: str, options: dict[str, Any]) -> int:
    """Run the worker, and return the exit code.

    One that was dismissed, or has expired, is done. One that gave way is to run again.
    """
    worker = await _new_worker(scheduler, options)
    asked, killed = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.Signals[f"SIG{NOTICE}"], asked.set)
    loop.add_signal_handler(signal.SIGTERM, killed.set)
    ends = [worker.finished(), _retire(worker, asked), killed.wait()]
    tasks = [asyncio.ensure_future(end) for end in ends]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    if worker.status in (Status.closing, Status.closed):
        if done := os.environ.get("RUNRIG_DONE"):  # Or a notice that stands would requeue it.
            Path(done).touch()
        await worker.finished()
        return 0
    with contextlib.suppress(OSError):  # Or the scheduler would blame the tasks that run here.
        await worker.scheduler.unregister(address=worker.address, expected=True, stimulus_id="end")
    await worker.close(executor_wait=False, reason="runrig-asked-for-it")
    return os.EX_TEMPFAIL


def _new_worker(scheduler: str, options: dict[str, Any]) -> Worker:
    if keys := os.environ.pop(SECURITY_VARIABLE, None):
        options["security"] = Security(require_encryption=True, **json.loads(keys))
    if not options.get("interface"):
        options.setdefault("host", get_ip(get_address_host(scheduler)))
    options["local_directory"] = _local_directory(options.get("local_directory"))
    return _Worker(scheduler, **options)


def _local_directory(given: str | None) -> str | None:
    """Return the directory for spilled data, by default the sandbox.

    As in dask-jobqueue, `~` and variables are those of the worker's machine.
    """
    if not given:
        return os.environ.get("MESOS_SANDBOX")
    try:
        return os.path.expanduser(string.Template(given).substitute(os.environ))
    except KeyError as name:
        sys.exit(f"local_directory uses the variable {name}, which is not set on this agent")
    except ValueError:  # A dollar sign that begins no name.
        return given


async def _retire(worker: Worker, asked: asyncio.Event) -> None:
    """Once `asked`, move the results to other workers. While none can take them, work on."""
    await asked.wait()
    while not await worker.scheduler.retire_workers(workers=[worker.address], remove=False):
        await asyncio.sleep(_RETIRE_PAUSE_SECONDS)


async def _main() -> None:
    exit_code = await _work(sys.argv[1], json.loads(sys.argv[2]))
    sys.stdout.flush()
    os._exit(exit_code)  # Without waiting for threads, whose tasks now run elsewhere.


if __name__ == "__main__":
    asyncio.run(_main())
