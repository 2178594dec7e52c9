"""One class per job queue. Every server, and every call of a client, is a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

import psutil

SLOTS = 16
TIMEOUT_SECONDS = 600
HERE = Path(__file__).resolve().parent
RUNRIG = str(Path(sys.executable).with_name("runrig"))
LATENCY_SAMPLES = 20
SETTLE_SECONDS = 2


class Peer(ABC):
    index_variable = "INDEX"

    def __init__(self, directory: Path, python: str) -> None:
        self.directory = directory
        self.python = python  # One in which HyperQueue and Dask are installed.
        self.env = {"PATH": os.environ["PATH"], "HOME": str(directory), "TMPDIR": str(directory)}
        self.servers: list[psutil.Popen] = []
        self.connected_seconds: list[float] = []

    @abstractmethod
    def start(self) -> None:
        """Start a server and one worker with SLOTS slots; return once a job can be submitted."""

    @abstractmethod
    def run_one(self, script: str) -> str:
        """Run a shell script as one task and return its stdout."""

    @abstractmethod
    def run_array(self, count: int, script: str) -> None:
        """Run a shell script for each index from 1 to count, and wait until all have ended."""

    def measure_more(self) -> dict[str, float]:
        """Figures that only this queue has."""
        return {}

    def serve(self, *argv: str) -> None:
        with (self.directory / f"server{len(self.servers)}.log").open("w") as log:
            self.servers.append(
                psutil.Popen(argv, cwd=self.directory, env=self.env, stdout=log, stderr=log)
            )

    def call(self, *argv: str, stdin: str = "") -> str:
        done = subprocess.run(
            argv, cwd=self.directory, env=self.env, input=stdin,
            capture_output=True, text=True, timeout=TIMEOUT_SECONDS,
        )  # fmt: skip
        if done.returncode:
            raise RuntimeError(f"{argv} exited with {done.returncode}: {done.stderr}")
        return done.stdout

    def wait_until(self, condition: Callable[[], bool], interval: float = 0.005) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline or any(s.poll() is not None for s in self.servers):
                raise RuntimeError("a server exited, or time ran out")
            time.sleep(interval)

    def pss_bytes(self) -> int:
        tree = [p for server in self.servers for p in (server, *server.children(recursive=True))]
        return sum(process.memory_full_info().pss for process in tree)

    def stop(self) -> None:
        for server in reversed(self.servers):
            if server.poll() is None:
                server.kill()
                server.wait()


class Xargs(Peer):
    """The floor: the same shells with no queue."""

    def start(self) -> None:
        pass

    def run_one(self, script: str) -> str:
        return self.call("xargs", "sh", "-c", script, stdin="1")

    def run_array(self, count: int, script: str) -> None:
        indexes = "\n".join(str(index + 1) for index in range(count))
        self.call("xargs", f"-P{SLOTS}", "-n1", "sh", "-c", f"INDEX=$0; {script}", stdin=indexes)


class Slurm(Peer):
    index_variable = "SLURM_ARRAY_TASK_ID"

    def start(self) -> None:
        home = self.directory
        home.chmod(0o755)  # munged insists that everyone can reach its socket.
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        template = (HERE / "slurm.conf").read_text()
        (home / "slurm.conf").write_text(template.format(directory=home, slots=SLOTS))
        self.env["SLURM_CONF"] = str(home / "slurm.conf")
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self.serve("munged", "--foreground", "--num-threads=10", f"--socket={home}/munge", *files)
        self.wait_until((home / "munge").exists)
        self.serve("slurmctld", "-D")
        controller = self.servers[-1]
        self.wait_until(lambda: any(c.status == "LISTEN" for c in controller.net_connections()))
        self.serve("slurmd", "-D", "-N", "worker")
        self.wait_until(lambda: self.call("sinfo", "--noheader", "--format=%T") == "idle\n")

    def run_one(self, script: str) -> str:
        return self.call("srun", "--quiet", "sh", "-c", script)

    def run_array(self, count: int, script: str) -> None:
        self.call("sbatch", f"--array=1-{count}", "--output=/dev/null", f"--wrap={script}")
        # `sbatch --wait` polls ever more slowly, and would be timed instead of the queue.
        self.wait_until(lambda: not self.call("squeue", "--noheader"), interval=0.25)


class PythonPeer(Peer):
    """A queue that is driven through its Python API, by a script in drivers/."""

    driver: str

    def argv(self, *args: str) -> list[str]:
        return [self.python, str(HERE / "drivers" / self.driver), *args]

    def run_one(self, script: str) -> str:
        result = json.loads(self.call(*self.argv("run", "1", script)))
        self.connected_seconds.append(result["seconds"])
        return str(result["stdout"])

    def run_array(self, count: int, script: str) -> None:
        self.call(*self.argv("run", str(count), script))


class HyperQueue(PythonPeer):
    driver = "hyperqueue_driver.py"

    def start(self) -> None:
        self.serve(*self.argv("serve", str(SLOTS)))
        self.wait_until((self.directory / "ready").exists)


class Dask(PythonPeer):
    driver = "dask_driver.py"

    def start(self) -> None:
        # Without --host, Dask finds its own address by aiming a socket at a public one.
        local = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        dask = [self.python, "-m", "dask"]
        self.serve(*dask, "scheduler", "--port=8786", *local)
        self.serve(*dask, "worker", "127.0.0.1:8786", f"--nthreads={SLOTS}", "--no-nanny", *local)


class Runrig(Peer):
    """The `runrig` of this interpreter, with its queue on disk and its output kept."""

    index_variable = "RUNRIG_INDEX"

    def start(self) -> None:
        self.env["RUNRIG_MASTER"] = "127.0.0.1:5050"
        self.env["XDG_CONFIG_HOME"] = str(self.directory)  # So that no job has default options.
        resources = f"--resources=cpus:{SLOTS};mem:{SLOTS * 1024}"
        self.serve(RUNRIG, "local", "--port=5050", f"--work_dir={self.directory}/work", resources)
        log = self.directory / "server0.log"
        self.wait_until(lambda: "127.0.0.1:5050" in log.read_text().splitlines())

    def run_one(self, script: str) -> str:
        return self.call(RUNRIG, "run", "--", "sh", "-c", script)

    def run_array(self, count: int, script: str) -> None:
        job = self.call(RUNRIG, "submit", f"--array=1-{count}", "--", "sh", "-c", script)
        self.call(RUNRIG, "wait", job.strip())

    def measure_more(self) -> dict[str, float]:
        driver = [sys.executable, str(HERE / "drivers" / "runrig_driver.py")]
        results = [json.loads(self.call(*driver, f"echo {n}")) for n in range(LATENCY_SAMPLES)]
        if [result["stdout"] for result in results] != [f"{n}\n" for n in range(LATENCY_SAMPLES)]:
            raise RuntimeError(f"the tasks printed {results}")
        connected = statistics.median(result["seconds"] for result in results)

        before, began = self.pss_bytes(), time.perf_counter()
        job = self.call(RUNRIG, "submit", "--array=1-1000000", "--", "sleep", "1000")
        seconds = time.perf_counter() - began
        time.sleep(SETTLE_SECONDS)
        added = self.pss_bytes() - before
        self.call(RUNRIG, "cancel", job.strip())
        return {
            "connected_p50_ms": connected * 1000,
            "million_submit_s": seconds,
            "million_added_mib": added / 2**20,
        }


PEERS: dict[str, type[Peer]] = {
    "xargs": Xargs,
    "slurm": Slurm,
    "hyperqueue": HyperQueue,
    "dask": Dask,
    "runrig": Runrig,
}
