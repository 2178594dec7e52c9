"""The table of job options: what follows from it, and `resource`, which needs no server."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from runrig._internal.jobs.api import Submission
from runrig._internal.jobs.client.specs import OptionError, spec_of
from runrig._internal.jobs.options.structs import Options, Spec
from runrig._internal.jobs.options.table import OPTIONS
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.spec.building import BadOption, new_spec, with_options
from tools import render_job_options, render_page_types

ROOT = Path(__file__).parents[3]
NEW_ENTRY = 'Option("nice", integer(0, 19), "N", "be kind", default=0, changes="waiting"),'


def test_what_is_generated_from_the_table_is_current():
    generated = render_job_options.render()
    generated[render_page_types.DESTINATION] = render_page_types.render()
    stale = [path.name for path, content in generated.items() if path.read_text() != content]
    assert stale == [], "make reference"


def test_a_plain_option_is_one_entry(tmp_path):
    """In a copy of the project whose only change by hand is one more entry."""
    for part in ("src", "tools", "tests/jobs", "tests/master", "tests/support"):
        shutil.copytree(ROOT / part, tmp_path / part)
    for file in ("docs/jobs.md", "web/src/queue-types.ts", "tests/__init__.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, tmp_path / file)
    table = tmp_path / "src/runrig/_internal/jobs/options/table.py"
    table.write_text(table.read_text().replace("_TABLE = (\n", f"_TABLE = (\n{NEW_ENTRY}\n"))

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}/src:{tmp_path}"}
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    python("-m", "tools.render_job_options")
    python("-m", "tools.render_page_types")
    assert "| `--nice N` | Be kind | Yes |" in (tmp_path / "docs/jobs.md").read_text()
    assert "  nice: number;" in (tmp_path / "web/src/queue-types.ts").read_text()
    python("-P", str(Path(__file__).with_name("use_a_new_option.py")))


def test_a_spec_that_the_release_stored_opens_whole():
    shape = {
        "amounts": [500, 64000, 1000],
        "on": [["rack", "a"]],
        "volumes": [{"name": "db", "path": "data", "host": "h"}],
        "ports": 1,
        "nodes": 2,
    }
    stored = {"shape": shape, "submitted_at": 1.5, "command": ["a", "b"], "tty": [24, 80]}
    stored |= dict.fromkeys(
        ["name", "user", "role", "key", "check", "image", "directory", "cwd", "send"], "text"
    )
    stored |= dict.fromkeys(("output", "error", "results"), "/path")
    stored |= dict.fromkeys(
        ["parallel", "retries", "priority", "notice", "umask", "stack_limit"], 7
    )
    stored |= dict.fromkeys(("is_array", "service", "no_requeue", "stdin"), True)
    stored |= {name: [3] for name in ("after", "after_any", "replaces")}
    stored |= {"items": ["x"], "grid": [["lr", ["1"]]], "ports": ["http"], "script": b"true"}
    stored |= {"seconds": 60.0, "notice_lead": 5.0, "env": {"A": "1"}, "inherited": {"B": "2"}}
    stored |= {"mounts": [{"host_path": "/h", "path": "p", "read_only": True}]}
    spec = msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=JobSpec)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec)) == stored


def test_what_is_written_in_the_table_is_what_a_job_without_options_has():
    spec = built()
    assert (spec.role, spec.shape.amounts.cpus) == (
        OPTIONS["role"].default,
        OPTIONS["cpus"].default,
    )
    written = msgspec.msgpack.decode(msgspec.msgpack.encode(spec))
    assert list(written) == ["name", "user", "role", "command", "shape", "submitted_at"]


def built(**options):
    given = msgspec.convert(spec_of({"command": ["true"], **options}), Spec)
    return new_spec(given, Submission(jobs=(given,)), "ann", 0)[0]


@pytest.mark.parametrize(
    "given",
    [["licence=1.5", "disk=2G", "fpga=0"], {"disk": "2048M", "licence": 1.5}],
)
def test_resources_are_stored_in_thousandths(given):
    assert built(resource=given).shape.scalars == (("disk", 2_048_000), ("licence", 1500))


def test_a_retry_changes_only_the_resources_that_it_names():
    spec = built(resource={"a": 1, "b": 2, "c": 3})
    changed = with_options(spec, Options(resource={"a": 0, "b": "5", "d": 1}), 0)
    assert changed.shape.scalars == (("b", 5000), ("c", 3000), ("d", 1000))
    assert with_options(spec, Options(mem="2G"), 0).shape.scalars == spec.shape.scalars
    with pytest.raises(BadOption, match="at most 64"):
        with_options(spec, Options(resource={f"r{number}": 1 for number in range(62)}), 0)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("licence", "as in licence=1"),
        ("=1", "as in licence=1"),
        (["a=1", "a=2"], "'a' is given twice"),
        ({"a": True}, "not true"),
        ("cpus=2", "use --cpus"),
        ("mem=2G", "use --mem"),
        ("gpus=1", "use --gpus"),
        ("ports=2", "not a scalar; ask for each with --port"),
        ("a b=1", "not a resource's name"),
        ("a(dev)=1", "not a resource's name"),
        ("x" * 65 + "=1", "at most 64 bytes"),
        ("disk=100", "with its unit"),
        ("disk=2000T", "at most 953T"),
        *[
            (f"a={amount}", "write one number from 0.001")
            for amount in ("", "-1", "0.0001", "nan", "inf", "1e10", "1G", "1,b=2", "[1-5]")
        ],
    ],
)
def test_a_bad_resource_is_refused_with_its_cause(given, problem):
    with pytest.raises((OptionError, BadOption), match=problem) as raised:
        built(resource=given)
    assert raised.value.option == "resource"
