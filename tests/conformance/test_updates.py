"""Reliable status updates and reconciliation."""

import pytest

from tests.support.builders import b64, ident
from tests.support.waiting import eventually, settles


@pytest.fixture
def manual(cluster):
    """A framework that acknowledges nothing by itself."""
    return cluster.start().framework(ack=False)


def test_update_is_sent_again_until_acknowledged(manual):
    task = manual.launch()
    first = manual.status(task)
    wrong = first | {"uuid": b64(bytes(6) + b"\x40\x00\x80" + bytes(7))}
    assert manual.ack(wrong).status == 202
    again = manual.status(task)
    assert (again["uuid"], again["state"]) == (first["uuid"], first["state"])


def test_later_updates_wait_in_order_behind_an_unacknowledged_one(manual, tmp_path):
    task = manual.launch(f"touch {tmp_path}/done")
    status = manual.status(task)
    eventually((tmp_path / "done").exists)
    manual.expect_none("UPDATE", lambda update: update["status"]["uuid"] != status["uuid"])
    states = [status["state"]]
    while status["state"] != "TASK_FINISHED":
        assert manual.ack(status).status == 202
        status = manual.status(task, where=lambda s: s["state"] not in states)
        states.append(status["state"])
    assert states[-2:] == ["TASK_RUNNING", "TASK_FINISHED"]


def test_finished_task_frees_resources_at_once_but_completes_on_acknowledgement(cluster, manual):
    task = manual.launch("true", cpus=4)
    while (status := manual.status(task))["state"] != "TASK_FINISHED":
        manual.ack(status)
    manual.offer(cpus=4)
    assert cluster.tasks() == {task: "TASK_FINISHED"}
    assert manual.reconcile(task)["state"] == "TASK_FINISHED"
    manual.ack(status)
    settles(lambda: cluster.tasks("completed_tasks"), {task: "TASK_FINISHED"})
    assert cluster.tasks() == {}


def test_acknowledgement_with_a_malformed_uuid_is_a_bad_request(manual):
    status = manual.status(manual.launch())
    assert manual.ack(status | {"uuid": b64(b"short")}).status == 400


def test_explicit_reconciliation_reports_the_latest_state_without_a_uuid(cluster, framework):
    status = framework.reconcile(framework.start())
    assert (status["state"], status["source"]) == ("TASK_RUNNING", "SOURCE_MASTER")
    assert status["agent_id"] == ident(cluster.agent.id)
    assert "uuid" not in status


def test_implicit_reconciliation_covers_only_the_frameworks_live_tasks(cluster, framework):
    done = framework.run("true")
    live = [framework.start(), framework.start()]
    settles(lambda: cluster.tasks("completed_tasks"), {done: "TASK_FINISHED"})
    framework.send("SUPPRESS")
    cluster.start_agent()
    cluster.framework().start()

    def reconciled(update):
        return update["status"].get("reason") == "REASON_RECONCILIATION"

    framework.send("RECONCILE", tasks=[])
    answers = [framework.wait("UPDATE", reconciled)["status"] for _ in live]
    states = {status["task_id"]["value"]: status["state"] for status in answers}
    assert states == dict.fromkeys(live, "TASK_RUNNING")
    framework.expect_none("UPDATE", reconciled)


@pytest.mark.parametrize(
    ("capabilities", "on_known_agent", "otherwise"),
    [([], "TASK_LOST", "TASK_LOST"), (["PARTITION_AWARE"], "TASK_GONE", "TASK_UNKNOWN")],
    ids=["classic", "partition-aware"],
)
def test_answer_for_an_unknown_task_depends_on_its_agent(
    cluster, capabilities, on_known_agent, otherwise
):
    framework = cluster.start().framework(capabilities=capabilities)
    assert framework.reconcile("ghost", cluster.agent.id)["state"] == on_known_agent
    assert framework.reconcile("ghost", "no-such-agent")["state"] == otherwise
    assert framework.reconcile("ghost")["state"] == otherwise
