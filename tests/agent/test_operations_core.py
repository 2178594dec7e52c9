"""Operations and what an agent remembers, with the disk's answers given by hand."""

import itertools

import msgspec
import pytest

from runrig._internal.agent.core import effects, events, stored_state
from runrig._internal.base.errors import StartupError
from runrig._internal.net.link import messages
from runrig._internal.resources import from_wire
from runrig.wire import mesos
from tests.agent.rig import AGENT_ID, FRAMEWORK_ID, Rig, agent_info, task_info
from tests.support.builders import reserved, scalar, tagged, volume, with_id

_uuids = itertools.count(1)


def sized(size):
    return volume(reserved(scalar("disk", size), kind="STATIC"))


CREATE = tagged("CREATE", volumes=[sized(64)])
DESTROY = tagged("DESTROY", volumes=[sized(64)])
SHRINK = tagged("SHRINK_VOLUME", volume=sized(64), target=sized(16))


def order(operation):
    message = msgspec.convert(operation, mesos.Offer.Operation)
    return messages.ApplyOperation(next(_uuids).to_bytes(16), message, FRAMEWORK_ID)


def change_storage(rig, failure=None):
    (change,) = rig.take(effects.ChangeStorage)
    rig.feed(events.EffectDone(change.effect_id, failure))
    return change


def sizes(messages):
    return {kind.volume_id: kind.size / 1000 for kind in from_wire(messages) if kind.volume_id}


def states(rig):
    return [update.status.state for update in rig.take(messages.OperationUpdate)]


@pytest.fixture
def rig():
    """An agent with a volume of 64 MB."""
    rig = Rig()
    rig.feed(order(CREATE))
    change_storage(rig)
    rig.commit()
    assert states(rig) == ["OPERATION_FINISHED"]
    return rig


def test_nothing_is_confirmed_or_launched_until_the_operation_is_durable():
    rig = Rig()
    rig.feed(order(CREATE))
    assert rig.launch(task_info("t", extra=[sized(64)])) is None
    rig.feed(messages.Kill(FRAMEWORK_ID, "t"))
    change_storage(rig)
    assert [type(effect) for effect in rig.effects] == [effects.Commit]
    rig.commit()
    assert states(rig) == ["OPERATION_FINISHED"]
    assert len(rig.take(effects.StartProcess)) == 1
    assert rig.signals() == ["TERM"]


def test_a_slow_resize_holds_up_registering_but_no_launch(rig):
    rig.feed(order(SHRINK))
    rig.run("t")
    rig.feed(events.LinkClosed(), events.LinkOpened())
    assert not rig.take(messages.Register)
    change_storage(rig)
    rig.commit()
    assert sizes(rig.take(messages.Register)[0].total) == {"vol": 16}


def test_feedback_is_repeated_through_a_restart_until_acknowledged(rig):
    shrink = order(with_id(SHRINK, "shrink"))
    rig.feed(shrink)
    change_storage(rig)
    rig.commit()
    rig.wait(10)
    first, again = rig.take(messages.OperationUpdate)
    rig = Rig(store=rig.store)
    assert [operation.uuid.value for operation in rig.first_register.operations] == [shrink.uuid]
    assert rig.take(messages.OperationUpdate) == [first] == [again]
    rig.feed(messages.AcknowledgeOperation(shrink.uuid))
    rig.commit()
    assert rig.is_empty()
    assert not Rig(store=rig.store).first_register.operations


@pytest.mark.parametrize(("storage", "store"), [("It holds too much", None), (None, "Disk full")])
def test_a_failed_resize_leaves_the_old_size_and_the_link(rig, storage, store):
    rig.feed(order(SHRINK))
    change_storage(rig, storage)
    rig.commit(store)
    (update,) = rig.effects
    assert (update.status.state, update.status.message) == ("OPERATION_FAILED", storage or store)
    assert sizes(rig.connect().total) == sizes(Rig(store=rig.store).first_register.total)
    assert sizes(rig.connect().total) == {"vol": 64}


def test_a_failure_that_the_master_did_not_expect_makes_the_agent_register_again():
    rig = Rig()
    rig.feed(order(CREATE))
    rig.launch(task_info("t", extra=[sized(64)]))
    change_storage(rig, "Read-only file system")
    rig.commit()
    assert states(rig) == ["OPERATION_FAILED"]
    assert rig.effects == [effects.HangUp()]
    register = rig.connect()
    assert (sizes(register.total), register.tasks) == ({}, ())


@pytest.mark.parametrize("operation", [DESTROY, SHRINK])
def test_a_volume_in_use_is_left_alone(rig, operation):
    rig.run("t", extra=[sized(64)])
    rig.feed(order(operation))
    rig.commit()
    assert states(rig) == ["OPERATION_FAILED"]
    assert not rig.take(effects.ChangeStorage)


def test_data_is_erased_only_after_destroy_is_durable_and_again_after_a_crash(rig):
    rig.feed(order(DESTROY))
    assert not rig.take(effects.ChangeStorage)
    assert not Rig(store=rig.store).take(effects.ChangeStorage)
    rig.commit()
    assert rig.take(effects.ChangeStorage)[0].erase
    rig = Rig(store=rig.store)
    assert [kind.volume_id for kind in change_storage(rig).erase] == ["vol"]
    rig.commit()
    assert not Rig(store=rig.store).take(effects.ChangeStorage)


def test_a_volume_created_again_is_erased_first_and_never_afterwards(rig):
    rig.feed(order(DESTROY))
    rig.commit()
    change_storage(rig, "Input/output error")
    rig.feed(order(CREATE))
    change = change_storage(rig)
    assert change.erase == change.create
    rig.commit()
    restarted = Rig(store=rig.store)
    assert sizes(restarted.first_register.total) == {"vol": 64}
    assert not restarted.take(effects.ChangeStorage)


def reconfigure(rig, resources, policy):
    memory, writes = stored_state.reconfigure(
        stored_state.load(rig.store), agent_info(resources), policy
    )
    rig.write(writes)
    assert stored_state.load(rig.store) == memory
    return memory


def test_more_resources_keep_the_id_and_the_volumes(rig):
    memory = reconfigure(rig, "cpus:8;mem:1024;disk(dev):2048", "additive")
    assert memory.agent_id == AGENT_ID
    assert str(memory.total.where(lambda kind: kind.volume_id)) == "disk(dev)[vol]:64"
    assert memory.total.scalars == {"cpus": 8000, "mem": 1024_000, "disk": 2048_000}


def test_fewer_resources_need_a_new_id_and_keep_the_volumes(rig):
    fewer = "cpus:1;mem:1024;disk(dev):64"
    with pytest.raises(StartupError, match=r"lacks cpus:3;disk\(dev\):960.*policy=any"):
        reconfigure(rig, fewer, "additive")
    memory = reconfigure(rig, fewer, "any")
    assert (memory.agent_id, str(memory.total)) == (None, "cpus:1;mem:1024;disk(dev)[vol]:64")


def test_no_policy_takes_away_a_volumes_disk(rig):
    with pytest.raises(StartupError, match=r"lacks disk\(dev\):4, which its reservations"):
        reconfigure(rig, "cpus:4;mem:1024;disk(dev):60", "any")


def test_the_equal_policy_refuses_even_more(rig):
    with pytest.raises(StartupError, match="differ from when it last ran"):
        reconfigure(rig, "cpus:8;mem:1024;disk(dev):1024", "equal")
