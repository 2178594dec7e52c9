import json
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from runrig import __version__
from runrig._internal.cli.commands import COMMANDS
from runrig._internal.cli.simulate import faults
from tests.cli.program import refusal, runrig, started
from tests.support.waiting import DEADLINE


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help(command):
    assert f"\n  {command} " in runrig("--help").stdout
    result = runrig(command, "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith(f"usage: runrig {command}")


def test_help_may_precede_the_command():
    assert runrig("help", "role", "set").stdout.startswith("usage: runrig role set")


def test_a_full_disk_under_stdout_is_one_line():
    with open("/dev/full", "w") as full, started("master", "--help", stdout=full) as process:
        assert process.stderr.read() == "runrig master: cannot write (No space left on device)\n"
        assert process.wait(DEADLINE) == 2


def test_a_servers_help_has_forms_and_defaults():
    text = " ".join(runrig("master", "--help").stdout.split())
    assert "--port=N The port to listen on; 0 takes a free one. Default: 5050" in text
    assert "--[no-]root_submissions" in text


@pytest.mark.parametrize("command", [(), ("master",)])
def test_version(command):
    assert runrig(*command, "--version").stdout == f"runrig {__version__}\n"


@pytest.mark.parametrize(
    ("command", "expected"),
    [("mastr", "did you mean master?"), ("sbatch", "see --help")],
)
def test_what_is_no_command(command, expected):
    assert expected in refusal(command)


@pytest.mark.parametrize("option", [["--master=a:b"], ["--master", "a:b"]])
def test_master_may_precede_the_command(option):
    assert refusal(*option, "emulate") == refusal("emulate", *option)


@pytest.mark.parametrize("module", ["argparse", "msgspec", "uvloop"])
@pytest.mark.parametrize("command", ["master --port=0 --registry=in_memory", "run --local -- true"])
def test_ctrl_c_during_an_import_leaves_no_traceback(command, module):
    script = f"""
import os, signal, sys
program = os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, details):
    if event == "import" and details[0] == "{module}":
        os.kill(program, signal.SIGINT)
sys.addaudithook(interrupt)
import runrig.__main__
"""
    argv = [sys.executable, "-c", script, *command.split()]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=DEADLINE)
    assert (result.returncode, result.stderr) == (130, "")


def test_the_program_imports_no_server_or_schema_before_a_command_is_chosen():
    script = "import sys, runrig._internal.cli.dispatch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"asyncio", "msgspec", "http.client"} & set(modules)


def test_the_fault_simulators_progress_stays_out_of_its_document(monkeypatch, capsys):
    quiet_run = SimpleNamespace(tasks=1, faults=Counter(), violation=None)
    monkeypatch.setattr(faults, "_results", lambda options: [quiet_run] * options.runs)
    monkeypatch.setattr(faults.logging, "disable", lambda: None)
    assert faults.main(["--faults", "--runs=20", "--json"]) == 0
    output, notes = capsys.readouterr()
    assert json.loads(output)["runs"] == 20
    assert "20 of 20 runs" in notes
