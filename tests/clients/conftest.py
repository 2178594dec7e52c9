"""Fixtures that run a client's driver against a fresh cluster."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import RESOURCES
from tests.support.transport import HOST
from tests.support.waiting import settles

DRIVERS = Path(__file__).resolve().with_name("drivers")
CLIENTS = Path(os.environ.get("CLIENTS_DIR", DRIVERS.parents[2] / ".clients")).absolute()
TIMEOUT = 180  # seconds allowed for one driver


def _installed(part, program, needs):
    if not (CLIENTS / f"{part}.installed").exists():
        pytest.skip(f"the third-party {part} clients are not installed; they need {needs}")
    return CLIENTS / program


@pytest.fixture
def run_python_driver(drive):
    python = _installed("python", "venv/bin/python", "Python 3.11, its headers and a C compiler")
    return lambda name: drive(python, DRIVERS / f"{name}.py")


@pytest.fixture
def jupyter_python():
    return _installed("jupyter", "jupyter/bin/python", "Python 3.11")


@pytest.fixture
def go_scheduler():
    return _installed("go", "go_scheduler", "Debian 12's package repository")


@pytest.fixture
def drive(cluster, monkeypatch):
    """Starts a cluster and runs a driver, with the master's address as its last argument."""
    # Set for the servers too, in case they pass their environment on to executors.
    folder = cluster.root / "driver"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)

    def run(*command, resources=RESOURCES, **variables):
        # Some clients resolve the host names that they are told.
        cluster.start_master(hostname=HOST)
        cluster.start_agent(resources, hostname=HOST)

        variables |= {"PYTHONPATH": DRIVERS, "PYTHONDONTWRITEBYTECODE": 1, "PYTHONUNBUFFERED": 1}
        log = cluster.root / "driver.log"
        try:
            with log.open("wb") as sink:
                process = subprocess.run(
                    [*command, f"{HOST}:{cluster.master.port}"],
                    cwd=folder,
                    env=os.environ | {name: str(value) for name, value in variables.items()},
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                    timeout=TIMEOUT,
                )
        finally:
            output = log.read_text(errors="replace")
            print(output)
        assert process.returncode == 0 and "PASS" in output.splitlines(), "the driver failed"

        # Every driver ends by tearing its framework down, which both servers must outlive.
        settles(cluster.frameworks, {})
        assert cluster.frameworks("completed_frameworks")
        assert cluster.agent.call("GET_HEALTH").status == 200

    return run
