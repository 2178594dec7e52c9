"""Role files as editors save them and as people mistype them."""

import pytest

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.cluster.role_settings import RoleSettings, read_role_file

FILE = """\
# The équipe's share
[roles.vision]
weight = 2
guarantee = { cpus = 64, mem = "256G" }

[roles."vision/dev".limit]
gpus = 0

[roles.batch]
preemptible = false
grace = "1m30s"
min_run = "0s"

[roles.ml]
members = ["bo", "@vision", "ann"]
user_limit = { gpus = 2, "gpus:A100" = 1 }
max_time = "3d"
default_time = "4h"
budget = { gpus = "500h", cpus = "5000000h", mem = "2Gh" }
user_budget = { gpus = "90m" }
budget_period = "1w"
idle_gpu_limit = "2h"
"""
ROLES = {
    "vision": RoleSettings(2, {"cpus": 64, "mem": 262144}),
    "vision/dev": RoleSettings(limit={"gpus": 0}),
    "batch": RoleSettings(preemptible=False, grace=90, min_run=0),
    "ml": RoleSettings(
        members=("@vision", "ann", "bo"),
        user_limit={"gpus": 2, "gpus:a100": 1},
        max_time=3 * 86400,
        default_time=4 * 3600,
        budget={"gpus": 500 * 3600, "cpus": 5_000_000 * 3600, "mem": 2048 * 3600},
        user_budget={"gpus": 5400},
        budget_period=7 * 86400,
        idle_gpu_limit=7200,
    ),
}
SAVED = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "roles.toml").write_bytes(content)
        return read_role_file(path)

    return read


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_the_result_is_the_same_however_the_file_was_saved(read, save):
    assert read(save(FILE)) == ROLES


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(
    ("right", "wrong", "line", "cause"),
    [
        ("weight", "wieght", 3, "unknown key; did you mean weight?"),
        ("[roles.vision]", "[role.vision]", 2, "did you mean roles?"),
        ("weight = 2", "weight = 0", 3, "above 0"),
        ("weight = 2", "weight = true", 3, "above 0"),
        ("weight = 2", "weight = [\n2,\n]", 3, "above 0"),
        ("weight = 2", "weight 2", 3, "not valid TOML"),
        ("weight = 2", 'preemptible = "no"', 3, "true or false"),
        ("weight = 2", "grace = 30", 3, "with its unit"),
        ("weight = 2", 'min_run = "-1s"', 3, "with its unit"),
        ("weight = 2", 'min-run = "1s"', 3, "did you mean min_run?"),
        ("weight = 2", "limit = { cpus = 8 }", 4, "above the limit of 8"),
        ("weight = 2", "limit = 8", 3, "must be a table"),
        ('"256G"', "256", 4, "with its unit"),
        ("vision/dev", "vision dev", 6, "a space"),
        ("gpus = 0", "gpus = inf", 7, "from 0"),
        ("gpus = 0", '"\\u001b[2J" = -1', 7, "\\x1b[2J"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, save, right, wrong, line, cause):
    with pytest.raises(CommandError) as caught:
        read(save(FILE.replace(right, wrong)))
    assert f"line {line}" in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FILE.encode("utf-16"), "line 1: not UTF-8"),
        (b"\n\n" + FILE.encode("cp1252"), "line 3: not UTF-8"),
        (b"", "names no role"),
        (b"roles = " + b"[" * 10_000, "not valid TOML"),
    ],
    ids=["utf-16", "cp1252", "empty", "deep"],
)
def test_an_unusable_file_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(CommandError, match=cause):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(CommandError, match=r"cannot read .*absent\.toml: No such file"):
        read_role_file(tmp_path / "absent.toml")
