"""A real Jupyter server, reached through `runrig forward`."""

import json
import os
import subprocess

from tests.cli.jobs.user import User
from tests.clients.conftest import DRIVERS, TIMEOUT
from tests.support.server import RUNRIG
from tests.support.waiting import eventually

TOKEN = "only-for-this-test"


def test_a_cell_runs_over_a_websocket(cluster, jupyter_python, tmp_path):
    cluster.start_master()
    port = cluster.free_port()
    cluster.start_agent(f"cpus:2;mem:2048;ports:[{port}-{port}]")
    user = User(cluster)
    server = (
        f"exec {jupyter_python} -m jupyter_server --allow-root --ip 127.0.0.1"
        " --port $RUNRIG_PORT_HTTP --ServerApp.port_retries=0"
    )
    job = user.submit(
        *("--service", "--port", "http", "--check", "/api", "--check-grace", "5m"),
        *("--cwd", tmp_path, "--env", f"HOME={tmp_path}", "--env", f"JUPYTER_TOKEN={TOKEN}"),
        *("--", "sh", "-c", server),
    )
    eventually(lambda: any(each["healthy"] for each in user.tasks(job)[0]["attempts"]), TIMEOUT)

    command = [*RUNRIG, "forward", job, "http", "--json", "--master", user.master]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as forward:
        try:
            address = f"localhost:{json.loads(forward.stdout.readline())['local_port']}"
            assert address != f"localhost:{port}"
            cell = "import os; int(os.environ['RUNRIG_JOB']) + 41"
            driver = [jupyter_python, DRIVERS / "jupyter_cell.py", address, TOKEN, cell]
            direct = {
                name: value for name, value in os.environ.items() if "proxy" not in name.lower()
            }
            assert subprocess.check_output(driver, env=direct, timeout=TIMEOUT) == b"42\n"
            user.ok("cancel", job)
            assert forward.wait(TIMEOUT) == 0
        finally:
            forward.kill()
