"""`runrig role` against a real master."""

import pytest

from tests.cli.operating import Shell
from tests.client.stand_in import StandIn, forwarding
from tests.support.builders import quota

FILE = """\
[roles.eng]
weight = 2
guarantee = { cpus = 3, mem = "512M" }

[roles."eng/ml"]
guarantee = { cpus = 2, mem = "0.25G" }
limit = { gpus = 0 }
"""
CHANGES = [
    "eng: weight 1 -> 2",
    "eng: guarantee none -> cpus=3,mem=512M",
    "eng/ml: guarantee none -> cpus=2,mem=256M",
    "eng/ml: limit none -> gpus=0",
]


@pytest.fixture
def shell(cluster):
    return Shell(cluster.start())


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "roles.toml"
    path.write_text(FILE)
    return path


def stored(cluster):
    """The master's weights other than 1, and its quota."""
    weights = cluster.master.ok("GET_WEIGHTS").get("weight_infos", [])
    configs = cluster.master.ok("GET_QUOTA")["status"].get("configs", [])
    return (
        {info["role"]: info["weight"] for info in weights if info["weight"] != 1},
        sorted(configs, key=lambda config: config["role"]),
    )


def test_set_changes_only_what_is_named(cluster, shell):
    shell.ok("role", "set", "a", "--weight=2", "--guarantee=cpus=1,mem=0.5G", "--limit=cpus=3")
    assert shell.ok("role", "set", "a", "--limit", "mem=1G") == "a: limit cpus=3 -> cpus=3,mem=1G\n"
    both = quota("a", {"cpus": 1, "mem": 512}, {"cpus": 3, "mem": 1024})
    assert stored(cluster) == ({"a": 2}, [both])
    shell.ok("role", "set", "a", "--guarantee", "none", "--limit", "cpus=none")
    assert stored(cluster) == ({"a": 2}, [quota("a", limits={"mem": 1024})])
    assert shell.ok("role", "set", "a", "--weight", "2") == "No changes.\n"


def test_list_shows_settings_and_consumption(cluster, shell):
    shell.ok("role", "set", "dev", "--weight", "1.5", "--limit", "cpus=2,mem=1.5G", "--grace=90s")
    cluster.framework().start(cpus=1, mem=128)
    rows = shell.rows("role", "list")
    assert (
        " ".join(rows[0]) == "ROLE WEIGHT GUARANTEE LIMIT PREEMPTIBLE GRACE MIN_RUN KEEP CONSUMED"
    )
    assert [
        "dev",
        "1.5",
        "-",
        "cpus=2,mem=1.5G",
        "-",
        "90secs",
        "-",
        "-",
        "cpus=1,mem=128M",
    ] in rows
    (role,) = [role for role in shell.json("role", "list")["roles"] if role["name"] == "dev"]
    assert (role["limit"], role["allocated"]) == ({"cpus": 2, "mem": 1536}, {"cpus": 1, "mem": 128})
    assert (role["preemptible"], role["grace"], role["min_run"]) == (None, 90, None)


def test_keep_is_stored_and_shown_until_it_is_inherited_again(cluster, shell, file):
    assert shell.ok("role", "set", "a", "--keep", "30d") == "a: keep inherited -> 30days\n"
    shell.ok("role", "set", "a", "--limit=cpus=3")
    cluster.master.restart()
    assert stored(cluster)[1] == [quota("a", limits={"cpus": 3}) | {"keep_seconds": 30 * 86400}]
    assert ["a", "1", "-", "cpus=3", "-", "-", "-", "30days", "-"] in shell.rows("role", "list")
    assert "--keep" in shell.fails("role", "set", "a", "--keep=0s")
    file.write_text('[roles.a]\nkeep = "2h"\n')
    shell.ok("role", "apply", file)
    assert stored(cluster)[1] == [{"role": "a", "keep_seconds": 7200}]
    assert cluster.master.ok("GET_QUOTA")["status"].get("infos", []) == []
    shell.ok("role", "set", "a", "--keep=inherit")
    assert stored(cluster)[1] == []


def test_preemption_settings_are_kept_until_they_are_inherited_again(cluster, shell):
    assert shell.ok("role", "set", "a", "--preemptible=false", "--grace=0s", "--min_run=5m") == (
        "a: preemptible inherited -> false\na: grace inherited -> 0ns\n"
        "a: min_run inherited -> 5mins\n"
    )
    shell.ok("role", "set", "a", "--limit=cpus=3", "--weight=2")
    cluster.master.restart()
    own = {"preemptible": False, "grace_seconds": 0, "min_run_seconds": 300}
    assert stored(cluster) == ({"a": 2}, [quota("a", limits={"cpus": 3}) | own])
    shell.ok("role", "set", "a", "--preemptible=true", "--grace=inherit", "--limit=none")
    assert stored(cluster)[1] == [{"role": "a", "preemptible": True, "min_run_seconds": 300}]
    shell.ok("role", "remove", "a")
    assert stored(cluster) == ({}, [])


def test_remove_resets_all_the_roles_or_none(cluster, shell, file):
    shell.ok("role", "apply", file)
    before = stored(cluster)
    assert "no role 'typo'" in shell.fails("role", "remove", "eng/ml", "typo")
    assert "eng" in shell.fails("role", "remove", "eng")
    assert stored(cluster) == before
    shell.ok("role", "remove", "eng", "eng/ml")
    assert stored(cluster) == ({}, [])


def test_apply_prints_its_changes_and_touches_only_the_roles_named(cluster, shell, file):
    shell.ok("role", "set", "other", "--weight", "5", "--limit", "cpus=1")
    before = stored(cluster)
    dry = shell.ok("role", "apply", file, "--dry_run").splitlines()
    assert dry == [*CHANGES, "Dry run: nothing was changed."]
    assert stored(cluster) == before

    assert shell.ok("role", "apply", file).splitlines() == CHANGES
    assert stored(cluster) == (
        {"eng": 2, "other": 5},
        [
            quota("eng", {"cpus": 3, "mem": 512}),
            quota("eng/ml", {"cpus": 2, "mem": 256}, {"gpus": 0}),
            quota("other", limits={"cpus": 1}),
        ],
    )
    assert shell.json("role", "apply", file) == {"changes": [], "applied": True}

    file.write_text(FILE.replace("weight = 2\n", ""))
    assert shell.ok("role", "apply", file) == "eng: weight 2 -> 1\n"


def test_the_masters_refusal_is_passed_on_and_nothing_is_applied(cluster, shell, file):
    file.write_text(FILE.replace("cpus = 2", "cpus = 4"))
    configs = [quota("eng", {"cpus": 3, "mem": 512}), quota("eng/ml", {"cpus": 4, "mem": 256})]
    cause = cluster.master.call("UPDATE_QUOTA", quota_configs=configs).body.decode().strip()
    assert shell.fails("role", "apply", file) == f"runrig role: {cause}"
    assert stored(cluster) == ({}, [])


def test_a_change_that_came_between_is_kept(cluster, shell):
    forward, rival = forwarding(cluster.master), [quota("a", limits={"cpus": 1})]

    def answer(call):
        if call["type"] == "UPDATE_ROLES" and rival:
            cluster.master.ok("UPDATE_QUOTA", quota_configs=[rival.pop()])
        return forward(call)

    with StandIn(answer) as master:
        shell.ok("role", "set", "a", "--max-time", "3d", "--master", master.address)
    limited = quota("a", limits={"cpus": 1})
    assert stored(cluster) == ({}, [limited | {"policy": {"max_seconds": 3 * 86400}}])


def test_an_unknown_member_gets_the_nearest_and_nothing_changes(cluster, shell):
    message = shell.fails("role", "set", "a", "--weight", "2", "--members", "root,@roott")
    assert "no group 'roott'; the nearest is '@root'" in message
    assert stored(cluster) == ({}, [])
    shell.ok("role", "set", "a", "--members", "next-year", "--force")
    assert shell.ok("role", "set", "a", "--add-members", "root") == (
        "a: members next-year -> next-year,root\n"
    )
    assert "admit anyone" in shell.fails("role", "set", "a", "--remove-members", "root,next-year")


def test_force_allows_a_guarantee_beyond_the_cluster(cluster, shell):
    assert "force" in shell.fails("role", "set", "a", "--guarantee", "cpus=64")
    shell.ok("role", "set", "a", "--guarantee", "cpus=64", "--force")
    assert stored(cluster) == ({}, [quota("a", {"cpus": 64})])


def test_doubtful_quota_is_applied_with_a_warning(shell):
    assert shell.run("role", "set", "a", "--guarantee", "cpus=1").stderr == ""
    result = shell.run("role", "set", "b", "--guarantee", "cpus=1,mem=64M", "--limit", "tpus=1")
    assert result.returncode == 0
    assert "the guarantee of a omits mem, which that of b names" in result.stderr
    assert "no agent has a scalar resource named 'tpus'" in result.stderr
    assert shell.run("role", "set", "a", "--weight", "2").stderr == ""


def test_bad_options_are_refused_by_name(cluster, shell):
    cases = {
        (): "say what to set",
        ("--weight=0",): "above 0",
        ("--weight=nan",): "above 0",
        ("--limit=mem=512",): "with its unit",
        ("--limit=cpus=-1",): "from 0",
        ("--limit=cpus:4",): "NAME=AMOUNT",
        ("--limit=cpus=1,cpus=2",): "twice",
        ("--preemptible=no",): "true or false, or inherit",
        ("--grace", "30"): "with its unit",
        ("--min-run=-1s",): "with its unit",
    }
    for options, cause in cases.items():
        assert cause in shell.fails("role", "set", "a", *options), options
    assert "a space" in shell.fails("role", "set", "a b", "--weight=2")
    assert stored(cluster) == ({}, [])


def test_a_limit_on_ports_is_warned_about(shell):
    result = shell.run("role", "set", "eng", "--limit=ports=10")
    assert "no agent has a scalar resource named 'ports'" in result.stderr
