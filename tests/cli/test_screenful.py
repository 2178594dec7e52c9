"""A bare `runrig status` of a cluster that is too large for a screen."""

import subprocess
from datetime import timedelta

from runrig.jobs import Client
from tests.cli.operating import Shell
from tests.support.server import RUNRIG
from tests.support.waiting import settles


def test_a_large_cluster_fits_a_screen_and_many_jobs_go_at_once(cluster, tmp_path):
    cluster.start_master()
    shell = Shell(cluster)
    emulate = [*RUNRIG, "emulate", f"--master={shell.master}", "--count=40"]
    emulate += ["--resources=cpus:2;mem:1024;gpus:1", "--attributes=gpu_model:a100"]
    with subprocess.Popen(emulate, stderr=subprocess.DEVNULL) as agents:
        try:
            settles(lambda: len(cluster.master.ok("GET_AGENTS").get("agents", ())), 40)
            jobs = tmp_path / "jobs.toml"
            jobs.write_text("".join(f'[jobs.{"n" * 90}{n}]\ncommand = "x"\n' for n in range(600)))
            for _ in range(2):
                shell.ok("submit", "-f", jobs, "--cpus=64", "--force")
            shown = shell.run("status", COLUMNS="80", LINES="24")
        finally:
            agents.terminate()
    lines = (shown.stdout + shown.stderr).splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    assert lines[1].split() == ["(40", "agents)", "active", "0", "0/80", "0/40G", "0/40", "a100"]
    rows = sum(" waiting " in line for line in lines)
    assert f"not listed: {1200 - rows:,} waiting; see --all" in shown.stderr
    with Client(shell.master) as client:
        assert [job.id for job in client.cancel(state="waiting")] == [*map(str, range(1, 1201))]
        assert client.remove(older_than=timedelta(hours=1)) == []
        assert len(client.remove(name="n*", since=timedelta(hours=1))) == 1200
        assert client.jobs() == []
