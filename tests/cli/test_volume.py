"""`runrig volume` against a real master and agents."""

import pytest

from tests.cli.operating import Shell
from tests.client.stand_in import Answer, StandIn, forwarding
from tests.support.builders import labels, reserved, scalar, scalars, volume
from tests.support.resources import amount, volumes
from tests.support.secure import ALICE, secret_file, start_secure_master
from tests.support.waiting import eventually


@pytest.fixture
def shell(cluster):
    return Shell(cluster.start())


def held(cluster, role="default", agent=None):
    """An agent's volumes, and the disk that is reserved for the role there."""
    total = cluster.total(agent)
    return volumes(total), amount(total, "disk", role)


def offered_volume(framework):
    offer = framework.offer(lambda offer: offer.volumes, cpus=1, mem=64)
    return {"offer": offer, "extra": [r for r in offer.resources if volumes([r])]}


def sourced(kind, root, size):
    root.mkdir()
    return scalar("disk", size, disk={"source": {"type": kind, kind.lower(): {"root": str(root)}}})


def test_a_volume_keeps_its_data_and_holds_just_its_own_disk(cluster, shell):
    framework = cluster.framework(["default"])
    shell.ok("volume", "create", "db", "100M")
    assert held(cluster) == ({"db": 100}, 100)
    framework.run("head -c 3000000 /dev/urandom > db/file", **offered_volume(framework))
    eventually(lambda: not cluster.agent_entry().get("allocated_resources"))

    assert shell.ok("volume", "grow", "db", "0.5G") == "db: 100M -> 512M\n"
    assert held(cluster) == ({"db": 512}, 512)
    assert "holds" in shell.fails("volume", "shrink", "db", "1M")
    assert held(cluster) == ({"db": 512}, 512)
    shell.ok("volume", "shrink", "db", "10M")
    assert held(cluster) == ({"db": 10}, 10)
    assert shell.rows("volume", "list")[1][:5] == [
        "db",
        "default",
        "agent1.localhost",
        "10M",
        "root",
    ]

    framework.offer(lambda offer: offer.volumes == {"db": 10})
    framework.run("test -s db/file", **offered_volume(framework))
    eventually(lambda: not cluster.agent_entry().get("allocated_resources"))
    shell.ok("volume", "destroy", "db")
    assert held(cluster) == ({}, 0)
    assert shell.json("volume", "list") == {"volumes": []}


def test_a_volume_in_use_is_left_alone(cluster, shell):
    shell.ok("volume", "create", "db", "100M", RUNRIG_ROLE="dev")
    framework = cluster.framework()
    framework.start(**offered_volume(framework))
    assert shell.json("volume", "list")["volumes"][0]["state"] == "allocated"
    for words in (["grow", "db", "200M"], ["shrink", "db", "50M"], ["destroy", "db"]):
        assert "in use" in shell.fails("volume", *words)
    assert held(cluster, "dev") == ({"db": 100}, 100)


def test_disk_that_others_reserved_is_never_given_back(cluster, shell):
    theirs = reserved(scalar("disk", 300), labels=labels(owner="framework"))
    assert cluster.operate("RESERVE_RESOURCES", resources=[theirs]) == 202
    shell.ok("volume", "create", "mine", "100M", "--role", "dev")
    assert held(cluster, "dev") == ({"mine": 100}, 400)
    assert cluster.operate("CREATE_VOLUMES", volumes=[volume(theirs, "theirs")]) == 202
    shell.ok("volume", "shrink", "theirs", "50M")
    shell.ok("volume", "grow", "theirs", "200M")
    assert held(cluster, "dev") == ({"mine": 100, "theirs": 200}, 400)
    shell.ok("volume", "destroy", "theirs")
    shell.ok("volume", "destroy", "mine")
    assert held(cluster, "dev") == ({}, 300)


def test_a_static_reservation_is_used_by_its_role_and_refined_for_a_sub_role(cluster):
    shell = Shell(cluster.start("cpus:1;mem:64;disk(eng):500"))
    shell.ok("volume", "create", "a", "100M", "--role", "eng")
    shell.ok("volume", "create", "b", "100M", "--role", "eng/ml")
    shell.ok("volume", "grow", "b", "150M")
    assert "allows at most 350M" in shell.fails("volume", "grow", "a", "351M")
    assert "no disk has 1M free for role 'default'" in shell.fails("volume", "create", "c", "1M")
    shell.ok("volume", "destroy", "a")
    shell.ok("volume", "destroy", "b")
    assert held(cluster, "eng") == ({}, 500)


def test_a_mount_disk_is_the_last_choice_and_goes_whole(cluster, tmp_path):
    disks = [sourced("PATH", tmp_path / "path", 200), sourced("MOUNT", tmp_path / "mount", 400)]
    shell = Shell(cluster.start([*scalars(cpus=1, mem=64, disk=100), *disks]))
    shell.ok("volume", "create", "a", "150M")
    shell.ok("volume", "create", "b", "80M")
    assert "400M (a whole MOUNT disk)" in shell.ok("volume", "create", "c", "80M")
    listed = [(v["disk"], v["root"], v["size"]) for v in shell.json("volume", "list")["volumes"]]
    assert listed == [
        ("PATH", str(tmp_path / "path"), 150),
        ("root", None, 80),
        ("MOUNT", str(tmp_path / "mount"), 400),
    ]
    assert "the most is 50M" in shell.fails("volume", "create", "d", "80M")
    assert "MOUNT" in shell.fails("volume", "shrink", "c", "80M")
    assert "allows at most 200M" in shell.fails("volume", "grow", "a", "201M")
    shell.ok("volume", "grow", "a", "200M")
    shell.ok("volume", "destroy", "c")
    assert held(cluster) == ({"a": 200, "b": 80}, 280)


def test_agents_are_chosen_by_room_and_an_ambiguous_name_says_how_to_choose(cluster, shell):
    roomy = cluster.start_agent("cpus:1;mem:64;disk:2048")
    assert roomy.hostname in shell.ok("volume", "create", "db", "10M")
    assert "already has" in shell.fails("volume", "create", "db", "1M", "--agent", cluster.agent.id)
    shell.ok("drain", roomy.hostname)
    assert cluster.agent.hostname in shell.ok("volume", "create", "db", "20M", "--role", "b")
    message = shell.fails("volume", "destroy", "db")
    assert "'--role b --agent agent1.localhost' or '--role default --agent agent2" in message
    assert "in role 'c'" in shell.fails("volume", "destroy", "db", RUNRIG_ROLE="c")
    shell.ok("volume", "destroy", "db", "--agent", roomy.hostname)
    assert [v["role"] for v in shell.json("volume", "list")["volumes"]] == ["b"]


def test_a_refused_change_leaves_no_reservation(cluster, shell):
    shell.ok("volume", "create", "db", "100M")
    no = Answer(409, b"The disk is broken")
    with StandIn(forwarding(cluster.master, CREATE_VOLUMES=no, GROW_VOLUME=no)) as master:
        for words in (["create", "new", "200M"], ["grow", "db", "200M"]):
            assert "The disk is broken" in shell.fails("volume", *words, "--master", master.address)
    assert held(cluster) == ({"db": 100}, 100)


@pytest.mark.parametrize(
    ("lost", "words", "outcome"),
    [
        ("CREATE_VOLUMES", ["create", "new", "900M"], ({"db": 100, "new": 900}, 1000)),
        ("GROW_VOLUME", ["grow", "db", "900M"], ({"db": 900}, 900)),
        ("UNRESERVE_RESOURCES", ["shrink", "db", "50M"], ({"db": 50}, 50)),
        ("UNRESERVE_RESOURCES", ["destroy", "db"], ({}, 0)),
    ],
)
def test_a_command_that_was_cut_short_is_finished_by_running_it_again(
    cluster, shell, lost, words, outcome
):
    shell.ok("volume", "create", "db", "100M")
    with StandIn(forwarding(cluster.master, **{lost: Answer(503)})) as master:
        assert "run this again" in shell.fails("volume", "--master", master.address, *words, code=3)
    shell.ok("volume", *words)
    assert held(cluster) == outcome


def test_bad_requests_are_refused_with_their_cause(cluster, shell):
    shell.ok("volume", "create", "db", "100M")
    cases = {
        ("create", "new", "50"): "with its unit",
        ("create", "new", "0G"): "above 0",
        ("create", "../up", "1M"): "a slash",
        ("create", "new", "1M", "--role=*"): "other than '*'",
        ("create", "new", "1M", "--agent=nowhere"): "no agent",
        ("grow", "db", "50M"): "volume shrink",
        ("shrink", "db", "200M"): "volume grow",
        ("destroy", "typo"): "no volume 'typo'",
    }
    for words, cause in cases.items():
        assert cause in shell.fails("volume", *words), words
    assert held(cluster) == ({"db": 100}, 100)


def test_under_authentication_a_volume_names_its_maker(cluster, tmp_path):
    start_secure_master(cluster)
    cluster.start_agent()
    secret_file(credential := tmp_path / "credential", " ".join(ALICE))
    for words in (("create", "db", "100M"), ("grow", "db", "200M")):
        Shell(cluster).ok("volume", *words, RUNRIG_CREDENTIAL=str(credential))
    (made,) = [resource for resource in cluster.total() if volumes([resource])]
    assert (
        made["disk"]["persistence"]["principal"] == made["reservations"][0]["principal"] == "alice"
    )
