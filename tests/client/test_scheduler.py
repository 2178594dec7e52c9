"""A framework's life on a healthy cluster."""

import threading

import pytest
from msgspec.structs import replace

from runrig.client import Operator, Refused, Scheduler, Unreachable, scalars, totals
from runrig.wire import maintenance, mesos
from runrig.wire.scheduler import Call
from tests.client.reading import Reader, framework_info, subscribed
from tests.support.builders import SLEEP
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE, FOREVER, settles


def acknowledgements(proxy):
    return proxy.sent.count(b'"ACKNOWLEDGE"')


@pytest.mark.parametrize("protobuf", [False, True], ids=["json", "protobuf"])
def test_a_task_runs_and_the_framework_is_torn_down(cluster, master, tmp_path, protobuf):
    made = tmp_path / "made by $A task"
    with subscribed(master, protobuf=protobuf) as (scheduler, events):
        events.launch(["touch", str(made)])
        events.status("TASK_FINISHED")
        scheduler.teardown()
        assert list(scheduler.events()) == []
    assert made.exists()
    assert list(cluster.frameworks("completed_frameworks")) == [scheduler.framework.id.value]


def test_an_update_is_acknowledged_only_after_it_was_handled(proxy):
    with subscribed(proxy.address) as (scheduler, events):
        task = events.launch(SLEEP)
        events.wait("UPDATE")
        assert acknowledgements(proxy) == 0
        scheduler.kill(task.task_id, grace_seconds=0)
        events.status("TASK_KILLED")
        updates = sum(event.type == "UPDATE" for event in events.seen)
        assert acknowledgements(proxy) == updates - 1
    assert acknowledgements(proxy) == updates


def test_an_update_whose_handling_failed_goes_to_the_next_scheduler(master):
    with pytest.raises(KeyError), subscribed(master) as (failed, events):
        events.launch("true")
        status = events.status("TASK_FINISHED")
        raise KeyError
    with subscribed(master, failed.framework) as (_, events):
        assert events.wait("UPDATE", lambda update: update.status.uuid).status.uuid == status.uuid


def test_acknowledging_can_be_left_to_the_framework(cluster, proxy):
    with subscribed(proxy.address, acknowledge=False) as (scheduler, events):
        task = events.launch("true")
        status = events.wait("UPDATE").status
        scheduler.reconcile([task])
        made_up = events.wait("UPDATE", lambda update: not update.status.uuid).status
        scheduler.acknowledge(made_up)
        assert acknowledgements(proxy) == 0
        while status.state != "TASK_FINISHED":
            scheduler.acknowledge(status)
            status = events.wait("UPDATE").status
        scheduler.acknowledge(status)
    settles(lambda: cluster.tasks("completed_tasks"), {"task": "TASK_FINISHED"})


def test_operations_report_back_and_are_acknowledged(cluster, master):
    def operations():
        return len(cluster.master.ok("GET_OPERATIONS").get("operations", []))

    stack = (mesos.Resource.ReservationInfo("DYNAMIC", "dev"),)
    reserve = mesos.Offer.Operation.Reserve(
        resources=(replace(*scalars(cpus=1), reservations=stack),)
    )
    operation = mesos.Offer.Operation("RESERVE", mesos.OperationID("op"), reserve=reserve)
    with subscribed(master) as (scheduler, events):
        scheduler.accept(events.offer(), [operation])
        assert events.wait("UPDATE_OPERATION_STATUS").status.state == "OPERATION_FINISHED"
        assert operations() == 1
        scheduler.reconcile_operations([Call.ReconcileOperations.Operation(mesos.OperationID("x"))])
        assert events.wait("UPDATE_OPERATION_STATUS").status.state == "OPERATION_UNKNOWN"
        settles(operations, 0)


def test_suppression_and_filters_are_lifted_apart_or_together(cluster, master):
    def offered():
        return len(cluster.frameworks()[scheduler.framework.id.value].get("offers", []))

    with subscribed(master, suppressed_roles=["dev"]) as (scheduler, events):
        assert offered() == 0
        scheduler.unsuppress()
        offer = events.offer()
        scheduler.suppress("dev")
        scheduler.decline(offer, refuse_seconds=FOREVER)
        scheduler.unsuppress("dev")
        assert offered() == 0
        scheduler.clear_filters(agent_ids=[offer.agent_id])
        offer = events.offer()
        scheduler.suppress()
        scheduler.decline(offer, refuse_seconds=FOREVER)
        scheduler.revive()
        assert totals(events.offer().resources)["cpus"] == 4
        with pytest.raises(ValueError, match="'other'"):
            scheduler.suppress("other")


def test_updating_the_framework_keeps_the_suppression_of_remaining_roles(master):
    info = framework_info("a", "b")
    with subscribed(master, info, suppressed_roles=["a", "b"]) as (scheduler, events):
        scheduler.update_framework(replace(info, roles=("b", "c")))
        assert events.wait("OFFERS").offers[0].allocation_info.role == "c"
        with pytest.raises(Refused) as caught:
            scheduler.update_framework(replace(info, checkpoint=True))
        assert caught.value.status == 400
        assert scheduler.framework.roles == ("b", "c")


@pytest.mark.parametrize("answer", ["accept", "decline"])
def test_inverse_offers_are_answered(cluster, master, answer):
    def answers():
        (machine,) = operator.maintenance_status().draining_machines
        return [status.status for status in machine.statuses]

    machine = mesos.MachineID(cluster.agent.hostname, HOST)
    window = maintenance.Window(mesos.Unavailability(mesos.TimeInfo(2**62)), (machine,))
    with subscribed(master) as (scheduler, events), Operator(master) as operator:
        events.launch(SLEEP)
        events.status("TASK_RUNNING")
        operator.update_maintenance_schedule(maintenance.Schedule((window,)))
        offers = events.wait("INVERSE_OFFERS").inverse_offers
        getattr(scheduler, f"{answer}_inverse_offers")(offers, refuse_seconds=FOREVER)
        settles(answers, [answer.upper()])


def test_an_invalid_framework_is_refused_and_not_retried(master):
    with (
        Scheduler(framework_info("bad role"), master) as scheduler,
        pytest.raises(Refused, match="bad role"),
    ):
        Reader(scheduler).wait("SUBSCRIBED")


def test_a_scheduler_that_another_replaces_does_not_fight_back(master):
    with subscribed(master) as (old, old_events), subscribed(master, old.framework) as (_, events):
        with pytest.raises(Refused, match="failed over"):
            old_events.wait("SUBSCRIBED")
        assert list(old.events()) == []
        assert events.offer()


def test_a_call_before_subscribing_is_not_sent(proxy):
    with Scheduler(framework_info(), proxy.address) as scheduler:
        with pytest.raises(Unreachable, match="not subscribed") as caught:
            scheduler.kill(mesos.TaskID("task"))
        assert (caught.value.outcome_unknown, proxy.sent) == (False, b"")


@pytest.mark.parametrize("master_is", ["running", "stopped", "absent"])
def test_close_from_another_thread_ends_the_events(cluster, master, master_is):
    if master_is == "stopped":
        cluster.master.pause()
    elif master_is == "absent":
        cluster.master.kill()
    scheduler, ended = Scheduler(framework_info(), master, timeout=FOREVER), []
    thread = threading.Thread(target=lambda: ended.append(list(scheduler.events())), daemon=True)
    thread.start()
    thread.join(0.3)
    assert not ended
    scheduler.close()
    thread.join(DEADLINE)
    assert len(ended) == 1


def test_teardown_from_another_thread_is_no_disconnection(master):
    disconnections = []
    with subscribed(master) as (scheduler, _):
        thread = threading.Thread(target=scheduler.teardown)
        thread.start()
        list(scheduler.events(on_disconnect=disconnections.append))
        thread.join()
    assert disconnections == []
