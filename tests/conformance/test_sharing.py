"""Dominant resource fairness, weights and the role hierarchy."""

from tests.support.framework import compete

EIGHT_CPUS = "cpus:8;mem:4096;disk:1024"
UNIT = (1, 64)


def test_dominant_shares_are_equalised_across_roles(cluster):
    cluster.start_master()
    memory_hungry, cpu_hungry = cluster.framework(["a"]), cluster.framework(["b"])
    cluster.start_agent("cpus:12;mem:1200;disk:1024")
    assert compete({memory_hungry: (1, 200), cpu_hungry: (4, 100)}) == [4, 2]


def test_frameworks_in_one_role_split_that_roles_share(cluster):
    cluster.start_master()
    frameworks = [cluster.framework([role]) for role in ("shared", "shared", "alone")]
    cluster.start_agent(EIGHT_CPUS)
    assert compete(dict.fromkeys(frameworks, UNIT)) == [2, 2, 4]


def test_weights_scale_a_roles_share(cluster):
    cluster.start_master().ok("UPDATE_WEIGHTS", weight_infos=[{"role": "heavy", "weight": 3}])
    frameworks = [cluster.framework([role]) for role in ("light", "heavy")]
    cluster.start_agent(EIGHT_CPUS)
    assert compete(dict.fromkeys(frameworks, UNIT)) == [2, 6]


def test_child_roles_split_their_parents_share(cluster):
    cluster.start_master()
    frameworks = [cluster.framework([role]) for role in ("eng/web", "eng/db", "sales")]
    cluster.start_agent(EIGHT_CPUS)
    assert compete(dict.fromkeys(frameworks, UNIT)) == [2, 2, 4]


def test_weights_are_read_and_written_through_both_apis(cluster):
    master = cluster.start_master()
    master.ok("UPDATE_WEIGHTS", weight_infos=[{"role": "a", "weight": 2.5}])
    assert master.request("PUT", "/weights", [{"role": "b", "weight": 4}]).status == 200
    for invalid in ({"role": "a", "weight": 0}, {"role": "bad role", "weight": 1}):
        assert master.call("UPDATE_WEIGHTS", weight_infos=[invalid]).status == 400
    for weights in (master.get("/weights"), master.ok("GET_WEIGHTS")["weight_infos"]):
        assert {w["role"]: w["weight"] for w in weights} == {"a": 2.5, "b": 4}
