import signal

import pytest

from runrig.client import command_task, scalars, totals
from runrig.wire import codec, mesos

OFFER = mesos.Offer(mesos.OfferID("o"), mesos.FrameworkID("f"), mesos.AgentID("a"), "host")


def test_totals_add_up_exactly_and_count_ranges_and_sets():
    spans = mesos.Value.Ranges((mesos.Value.Range(80, 80), mesos.Value.Range(90, 99)))
    resources = [
        *scalars(cpus=0.1, mem=64),
        *scalars(cpus=0.2),
        mesos.Resource("ports", "RANGES", ranges=spans),
        mesos.Resource("bays", "SET", set=mesos.Value.Set(("a", "b"))),
    ]
    assert totals(resources) == {"cpus": 0.3, "mem": 64, "ports": 11, "bays": 2}
    assert totals(resources)["gpus"] == 0


def test_totals_tell_reservations_apart_in_both_formats():
    def cpus(amount, **fields):
        return mesos.Resource("cpus", "SCALAR", scalar=mesos.Value.Scalar(amount), **fields)

    stack = (mesos.Resource.ReservationInfo("STATIC", "dev"),)
    resources = [cpus(1), cpus(2, role="*"), cpus(4, role="dev"), cpus(8, reservations=stack)]
    found = [totals(resources, reserved_for=role)["cpus"] for role in (None, "*", "dev", "other")]
    assert found == [15, 3, 12, 0]


@pytest.mark.parametrize("media_type", [codec.JSON, codec.PROTOBUF])
def test_a_task_carries_what_preemption_needs(media_type):
    task = command_task(
        OFFER, "t", "true", resources=(), priority=-1, notice_signal=signal.SIGINT, gang_id="g"
    )
    sent = codec.decode(mesos.TaskInfo, codec.encode(task, media_type), media_type)
    assert (sent.priority, sent.notice_signal, sent.gang_id) == (-1, 2, "g")


def test_only_a_string_is_read_by_a_shell():
    assert command_task(OFFER, "t", "echo $A", resources=()).command == mesos.CommandInfo(
        value="echo $A"
    )
    assert command_task(OFFER, "t", ["echo", "$A"], resources=()).command == mesos.CommandInfo(
        shell=False, value="echo", arguments=("echo", "$A")
    )
    with pytest.raises(ValueError, match="empty"):
        command_task(OFFER, "t", [], resources=())
