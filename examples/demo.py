"""One team's sweep borrows a whole machine, and gives half back when its owner comes.

Every step is a `runrig` command, against a real cluster that lasts as long as this program.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RUNRIG = [sys.executable, "-m", "runrig"]
CPUS, GUARANTEED = 4, 2
SWEEP_STEPS, TRAINING_STEPS = 120, 20  # counter.py takes ten a second.
SMALL = "--cpus 1 --mem 64M"
TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def local_cluster() -> Iterator[None]:
    """Run a cluster for the block. Commands find it by RUNRIG_MASTER, and run in its directory."""
    with tempfile.TemporaryDirectory(prefix="runrig-demo-") as folder, contextlib.chdir(folder):
        shutil.copy(Path(__file__).with_name("counter.py"), folder)
        flags = ["--port=0", "--work_dir=cluster", f"--resources=cpus:{CPUS};mem:1024"]
        flags += ["--preemption_grace=2secs", "--preemption_round_limit=1"]
        with (
            open("log", "w") as log,
            subprocess.Popen(
                [*RUNRIG, "local", *flags], stdout=subprocess.PIPE, stderr=log, text=True
            ) as process,
        ):
            try:
                if not (address := process.stdout and process.stdout.readline().strip()):
                    sys.exit(f"The cluster did not start:\n{Path('log').read_text()}")
                os.environ["RUNRIG_MASTER"] = address
                os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
                yield
            finally:
                process.terminate()


def tell(text: str) -> None:
    print(f"\n# {text}", flush=True)


def show(line: str) -> None:
    """Print a `runrig` command, and run it."""
    print(f"$ runrig {line}", flush=True)
    subprocess.run([*RUNRIG, *shlex.split(line)], check=True)


def query(line: str) -> Any:
    """Run a `runrig` command quietly, and return its JSON."""
    return json.loads(subprocess.check_output([*RUNRIG, *shlex.split(line), "--json"]))


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("The cluster did not get there in time.")
        time.sleep(0.1)


def printed(job: str, word: str) -> int:
    """Return how many of the job's tasks have printed `word`."""
    return sum(word in task["stdout"] for task in query(f"logs {job}")["tasks"])


def run_demo() -> None:
    tell(f"This machine has {CPUS} CPUs. The speech team is guaranteed {GUARANTEED}, but is away.")
    show(f"role set speech --guarantee cpus={GUARANTEED},mem=256M")

    tell("So the vision team's sweep borrows them all. Its tasks save their place on a notice.")
    count = f"python3 counter.py sweep{{index}} {SWEEP_STEPS}"
    show(f"submit --name sweep --role vision --array 1-{CPUS} {SMALL} --notice URG -- {count}")
    wait_until(lambda: printed("sweep", "starting") == CPUS)
    show("status sweep")

    tell("Now speech has work, and the sweep is asked to give room back.")
    count = f"python3 counter.py train{{index}} {TRAINING_STEPS}"
    show(f"submit --name train --role speech --array 1-{GUARANTEED} {SMALL} -- {count}")
    wait_until(lambda: printed("sweep", "saved") > 0 or printed("train", "starting") > 0)
    show("why train")
    wait_until(lambda: printed("train", "starting") == GUARANTEED)
    show("status")

    tell("Both finish. The tasks that gave way spent no retry, and went on from their checkpoints.")
    show("wait train sweep")
    tasks = query("status sweep")["tasks"]
    if not (gave_way := [task["index"] for task in tasks if len(task["attempts"]) > 1]):
        sys.exit("No task of the sweep gave way.")
    show(f"status sweep.{gave_way[0]}")
    show(f"logs sweep.{gave_way[0]} --attempt 1")
    show(f"logs sweep.{gave_way[0]}")

    tell("Logs and results stay until their owner removes them.")
    show("usage")
    show("rm train sweep")


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up then too.
    try:
        with local_cluster():
            run_demo()
    except subprocess.CalledProcessError as error:
        return error.returncode
    except KeyboardInterrupt:
        return 130
    tell("The cluster has been removed. `runrig local` starts one to keep.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
