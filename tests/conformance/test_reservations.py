"""Static and dynamic reservations, and feedback on operations."""

from tests.support.builders import (
    ident,
    labels,
    launch,
    reserved,
    scalar,
    tagged,
    task_info,
    with_id,
)
from tests.support.resources import amount
from tests.support.waiting import FOREVER, settles

CPU = reserved(scalar("cpus", 1))
MEM = reserved(scalar("mem", 128))


def reserve(*resources):
    return tagged("RESERVE", resources=list(resources))


def unreserve(*resources):
    return tagged("UNRESERVE", resources=list(resources))


def reserved_cpus(offer):
    return [r for r in offer.resources if r["name"] == "cpus" and r.get("reservations")]


def test_static_reservation_is_offered_to_its_role_alone(cluster):
    cluster.start("cpus:1;mem:256;disk:256;cpus(dev):3;mem(dev):512")
    outsider = cluster.framework(["other"])
    outsider.offer(cpus=1)
    outsider.expect_no_offer(cpus=1.001)
    (cpus,) = reserved_cpus(cluster.framework().offer(cpus=3))
    assert cpus["reservations"] == [{"type": "STATIC", "role": "dev"}]
    assert "role" not in cpus


def test_dynamic_reservation_outlives_its_framework_until_unreserved(cluster, framework):
    framework.accept(framework.offer(cpus=4), reserve(CPU, MEM))
    (cpus,) = reserved_cpus(framework.offer(reserved_cpus))
    assert cpus["reservations"] == CPU["reservations"]
    framework.send("TEARDOWN")
    outsider = cluster.framework(["other"])
    outsider.offer(cpus=3)
    outsider.expect_no_offer(cpus=3.001)
    heir = cluster.framework()
    offer = heir.offer(reserved_cpus, mem=128)
    heir.accept(offer, unreserve(CPU, MEM), refuse=FOREVER)
    heir.send("TEARDOWN")
    outsider.offer(cpus=4, mem=1024)


def test_reserve_and_launch_chain_in_one_accept(cluster, framework):
    offer = framework.offer(cpus=4)
    task = task_info(offer.agent_id, task_id="tenant", resources=[CPU, MEM])
    framework.accept(offer, reserve(CPU, MEM), launch(task))
    framework.status("tenant", "TASK_RUNNING")
    assert framework.offer(cpus=3).amount("cpus", "*") == 3
    assert cluster.operate("UNRESERVE_RESOURCES", resources=[CPU]) == 409


def test_reservations_with_different_labels_stay_apart(framework):
    red, blue = (reserved(scalar("cpus", 1), labels=labels(team=t)) for t in ("red", "blue"))
    framework.accept(framework.offer(cpus=4), reserve(red, blue))
    offer = framework.offer(lambda offer: len(reserved_cpus(offer)) == 2, cpus=4)
    framework.accept(offer, with_id(unreserve(CPU), "unlabelled"), unreserve(red))
    assert framework.operation_status("unlabelled")["state"] == "OPERATION_ERROR"
    (left,) = reserved_cpus(framework.offer(cpus=4))
    assert left["reservations"] == blue["reservations"]


def test_child_role_refines_its_parents_reservation_and_gives_it_back(cluster):
    framework = cluster.start("cpus:0;cpus(eng):4;mem:1024;disk:1024").framework(["eng/web"])
    refined = reserved(reserved(scalar("cpus", 1), "eng", "STATIC"), "eng/web")
    framework.accept(framework.offer(cpus=4), reserve(refined))
    offer = framework.offer(cpus=4)
    assert (offer.amount("cpus", "eng"), offer.amount("cpus", "eng/web")) == (3, 1)
    assert refined["reservations"] in [r["reservations"] for r in reserved_cpus(offer)]
    framework.accept(offer, unreserve(refined))
    assert framework.offer(cpus=4).amount("cpus", "eng") == 4


def test_framework_without_refinement_reserves_and_is_offered_in_the_old_format(cluster):
    framework = cluster.start().framework(base=(), principal="alice")
    old = scalar("cpus", 1, role="dev", reservation={"principal": "alice"})
    framework.accept(framework.offer(cpus=4), reserve(old))
    offer = framework.offer(cpus=4)
    cpus = {r["role"]: r for r in offer.resources if r["name"] == "cpus"}
    assert cpus["dev"]["reservation"] == {"principal": "alice"}
    assert "reservation" not in cpus["*"]
    (stack,) = [r["reservations"] for r in cluster.total() if r.get("reservations")]
    assert stack == [{"type": "DYNAMIC", "role": "dev", "principal": "alice"}]
    framework.run("true", offer=offer, resources=[old, scalar("mem", 64, role="*")])


def test_refined_reservations_are_hidden_from_frameworks_without_the_capability(cluster):
    cluster.start()
    parent = reserved(scalar("cpus", 1), "eng")
    for resource in (parent, reserved(parent, "eng/web")):
        assert cluster.operate("RESERVE_RESOURCES", resources=[resource]) == 202
    old = cluster.framework(["eng/web"], base=["MULTI_ROLE"])
    old.offer(cpus=3)
    old.expect_no_offer(cpus=3.001)
    assert cluster.framework(["eng/web"]).offer(cpus=1).amount("cpus", "eng/web") == 1


def test_invalid_reservation_operations_report_an_error_and_change_nothing(cluster):
    framework = cluster.start("cpus:3;cpus(dev):1;mem:1024;disk:1024").framework()
    cases = {
        "for-another-role": reserve(reserved(scalar("cpus", 1), "other")),
        "more-than-offered": reserve(reserved(scalar("cpus", 5))),
        "without-a-reservation": reserve(scalar("cpus", 1)),
        "never-reserved": unreserve(MEM),
        "static": unreserve(reserved(scalar("cpus", 1), kind="STATIC")),
    }
    for name, operation in cases.items():
        framework.accept(framework.offer(cpus=4), with_id(operation, name))
        status = framework.operation_status(name)
        assert (status["state"], "uuid" in status) == ("OPERATION_ERROR", False), name
    assert amount(cluster.total(), "cpus", "dev") == 1


def test_operation_feedback_is_repeated_until_acknowledged(cluster):
    framework = cluster.start().framework(ack=False)
    framework.accept(framework.offer(cpus=4), with_id(reserve(CPU), "op"))
    status = framework.operation_status("op")
    assert (status["state"], status["agent_id"]) == ("OPERATION_FINISHED", ident(cluster.agent.id))
    assert framework.operation_status("op")["uuid"] == status["uuid"]
    (operation,) = cluster.master.ok("GET_OPERATIONS")["operations"]
    assert operation["info"]["id"] == ident("op")
    assert framework.ack(status).status == 202
    settles(lambda: cluster.master.ok("GET_OPERATIONS").get("operations", []), [])


def test_operations_can_be_reconciled(cluster):
    framework = cluster.start().framework(ack=False)
    framework.accept(framework.offer(cpus=4), with_id(reserve(CPU), "known"))
    framework.operation_status("known")
    asked = [{"operation_id": ident(name)} for name in ("known", "ghost")]
    framework.send("RECONCILE_OPERATIONS", operations=asked)
    answers = [
        framework.wait("UPDATE_OPERATION_STATUS", lambda u: "uuid" not in u["status"])["status"]
        for _ in asked
    ]
    states = {status["operation_id"]["value"]: status["state"] for status in answers}
    assert states == {"known": "OPERATION_FINISHED", "ghost": "OPERATION_UNKNOWN"}


def test_operator_reservation_rescinds_the_offers_it_needs(cluster, framework):
    offer = framework.offer(cpus=4)
    assert cluster.operate("RESERVE_RESOURCES", resources=[CPU]) == 202
    assert framework.wait("RESCIND")["offer_id"] in offer.ids
    assert framework.offer(cpus=4).amount("cpus", "dev") == 1
    assert cluster.operate("UNRESERVE_RESOURCES", resources=[CPU]) == 202
    settles(lambda: amount(cluster.total(), "cpus", "*"), 4)


def test_operator_reservation_errors_are_bad_requests_or_conflicts(cluster):
    cluster.start()
    elsewhere = {"agent_id": ident("no-such-agent"), "resources": [CPU]}
    assert cluster.master.call("RESERVE_RESOURCES", **elsewhere).status == 400
    assert cluster.operate("RESERVE_RESOURCES", resources=[scalar("cpus", 1)]) == 400
    assert cluster.operate("RESERVE_RESOURCES", resources=[reserved(scalar("cpus", 5))]) == 409
    assert cluster.operate("UNRESERVE_RESOURCES", resources=[CPU]) == 409
