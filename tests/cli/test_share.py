"""`runrig share` against a real master."""

import getpass

from tests.cli.operating import Shell


def test_share_shows_the_usage_of_roles_and_users_whose_jobs_have_ended(cluster):
    shell = Shell(cluster.start())
    assert shell.ok("share") == "No role has work, usage or a setting yet.\n"
    shell.ok("role", "set", "vision", "--weight", "3")
    shell.ok("run", "--role", "speech", "--mem", "32M", "--", "sleep", "0.1")

    speech, vision = shell.json("share")["roles"]
    assert (speech["name"], speech["weight_fraction"], speech["usage_fraction"]) == (
        "speech",
        0.25,
        1,
    )
    assert (vision["effective_weight"], vision["usage_counts"], vision["users"]) == (
        0.75,
        False,
        [],
    )
    (user,) = speech["users"]
    assert (user["name"], user["rank"], user["present_share"]) == (getpass.getuser(), 1, 0)
    assert user["share"] > 0 and user["usage"]["cpus"] > 0.09 / 3600

    rows = shell.rows("share", "speech")
    assert rows[1][:7] == ["speech", "1", "0.0%", "1", "25.0%", "100.0%", "25.0%"]
    assert rows[4][:4] == ["speech", getpass.getuser(), "1", "<0.1%"]
    assert rows[4][-1].partition(",")[0].endswith("s")  # Seconds, where hours would round to 0.
    assert shell.fails("share", "visoin").endswith("did you mean vision?")
