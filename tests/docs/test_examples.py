"""The manual's examples, taken from its pages and run on a real cluster."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.cli.program import started
from tests.docs.pages import ROOT, block
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE, eventually

pytestmark = pytest.mark.xdist_group("manual")


@pytest.fixture(scope="module")
def site(new_cluster):
    with new_cluster() as cluster:
        cluster.start_master()
        for host in ("node7", "node8"):
            cluster.start_agent("cpus:64;mem:262144;disk:99999;ports:[31700-31799]", hostname=host)
        yield cluster


@pytest.fixture
def sh(site, tmp_path):
    """Runs a script until a command fails, as a user in a clone of the repository would."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "fit.py").write_text("import sys; print('fitted', sys.argv[-1])")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"

    def run(script, master=f"{HOST}:{site.master.port}"):
        result = subprocess.run(
            ["bash", "-ec", script],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "RUNRIG_MASTER": master},
            capture_output=True,
            text=True,
            timeout=4 * DEADLINE,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def python(page, containing):
    return f"python -c {shlex.quote(block(page, 'python', containing))}"


def test_the_readmes_first_steps(sh, tmp_path):
    steps = block("README.md", "sh", "runrig submit")
    steps = steps.replace("# exits with 1", "&& exit 9 || test $? = 1 #")
    with started("local", "--port=0", f"--work_dir={tmp_path}/state") as local:
        sh(steps, master=local.stdout.readline().strip())
    assert (tmp_path / "results/7/r").read_text() == "420\n"
    assert {path.name for path in tmp_path.glob("results/[!.]*")} == {*"12345678", "tasks.csv"}


def test_a_sweep(sh, tmp_path):
    with (tmp_path / "fit.py").open("a") as program:
        program.write("; import os; sys.exit(os.environ['RUNRIG_ATTEMPT'] == '1')")
    steps = block("docs/jobs.md", "sh", "--array 1-500").replace("1-500", "6-7")
    assert "fitted 7\n" in sh(steps.replace("# a progress bar", "&& exit 9 || test $? = 1 #"))


def test_output_in_the_users_files(sh, tmp_path):
    sh(block("docs/jobs.md", "sh", "--output").replace("1-9", "6-7") + "runrig wait fit")
    assert (tmp_path / "logs/fit-7.log").read_text() == "fitted 7\n"


def test_a_job_file(sh, tmp_path):
    (tmp_path / "jobs.toml").write_text(block("docs/jobs.md", "toml", "[jobs.sweep]"))
    output = sh("runrig submit --force -f jobs.toml; runrig wait sweep; runrig cancel train")
    assert "6 succeeded" in output


def test_a_pipeline(sh, tmp_path):
    output = sh(block("docs/pipelines.md", "sh", "--after-each"))
    assert "(align) failed" in output and output.endswith("1\n2\n3\n4\n")
    (tmp_path / "stages.toml").write_text(block("docs/pipelines.md", "toml", "after_each"))
    output = sh("runrig submit -f stages.toml; runrig wait merge; runrig logs merge")
    assert output.endswith("1\n2\n3\n4\n")


def test_a_service(sh):
    sh(block("docs/jobs.md", "sh", "--service"))
    eventually(lambda: " healthy" in sh("runrig status docs"))
    sh("runrig cancel docs")


def test_jobs_from_python(sh):
    output = sh(python("docs/jobs.md", "as_completed").replace("1-500", "1-2"))
    assert "2 succeeded 0 fitted 2" in output


def test_setting_roles(sh):
    script = block("docs/sharing.md", "sh", "--guarantee")
    assert "cpus=64" in sh(script.replace("gpus=16", "gpus=16 --force"))  # It has no GPUs.
    sh(block("docs/sharing.md", "sh", "--preemptible"))


def test_a_role_file_and_a_reservation(sh, site, tmp_path):
    (tmp_path / "roles.toml").write_text(block("docs/sharing.md", "toml", "[roles.eng]"))
    sh(f"runrig role apply roles.toml; {python('docs/sharing.md', 'reserve')}")
    assert site.roles()["eng"]["weight"] == 2
    eventually(lambda: site.roles()["eng/ml"]["reserved"]["cpus"] == 2)
    sh("runrig role remove eng/ml eng")


def test_draining(sh):
    assert "drained" in sh(block("docs/sharing.md", "sh", "undrain"))


def test_a_volumes_life(sh):
    assert "50G" in sh(block("docs/volumes.md", "sh", "volume create"))
    assert "db" not in sh("runrig volume list")


def test_the_example_frameworks(sh):
    script = block("docs/frameworks.md", "sh", "framework.py").replace("runrig local &", "")
    output = sh(script.replace("/tmp/checkpoints 600 100", "$PWD/checkpoints 2 1"))
    assert "2026 = 2 x 1013" in output
    assert output.count("TASK_FINISHED") == 4


def test_a_scheduler_and_an_operator(sh):
    assert sh(python("docs/frameworks.md", '"hello"')) == "TASK_FINISHED\n"
    assert "vision 2.0" in sh(python("docs/frameworks.md", "update_weights"))


def test_a_simulation_prints_what_the_page_shows(sh):
    page = "docs/simulation.md"
    assert sh(block(page, "sh", "cat > jobs.csv")) == block(page, "", "CPU HOURS")
