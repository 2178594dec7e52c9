"""Which notifications the queue's core sends, and how it gets each one delivered."""

import json

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.queue.core.execution.notifications import GIVE_UP_SECONDS, MOST_AT_ONCE
from runrig._internal.queue.core.model.messages import Delivered
from runrig._internal.queue.core.model.state import QueueBounds
from runrig._internal.queue.core.requests.lookup import Requester
from tests.jobs.rig import Rig

AGENT = "cpus:4;mem:4096"


@pytest.fixture
def rig():
    return Rig(AGENT, receivers=("command",))


def deliver(rig, failure=None):
    """End the deliveries that are under way, and return their events."""
    taken, rig.deliveries = rig.deliveries, []
    for delivery in taken:
        rig.core.handle(Delivered(delivery, failure), rig.now)
    rig.settle()
    return [json.loads(delivery.event) for delivery in taken]


def told(rig):
    return [(event["event"], event["state"]) for event in deliver(rig)]


def stored(rig):
    return [key for key in rig.disk if key.startswith("notification/")]


def end_some(rig, count, user="ann"):
    jobs = rig.submit_all(*[{"notify": ["end"], "cpus": 99}] * count, user=user, force=True)
    rig.cancel(*jobs, caller=Requester(user))


@pytest.mark.parametrize(
    ("notify", "status", "expected"),
    [
        ("fail,end", 3, [("fail", "failed")]),
        ("fail,end", 0, [("end", "succeeded")]),
        ("END", 3, [("end", "failed")]),
        ("fail", 0, []),
        ("end,none", 3, []),
        ("start, fail", 3, [("start", "running"), ("fail", "failed")]),
    ],
)
def test_an_array_with_retries_sends_one_message_for_an_occasion(rig, notify, status, expected):
    job = rig.submit(notify=[notify], array="1-3", parallel=1, retries=1)
    while running := rig.running(job):
        rig.exit(running[0], status)
    assert told(rig) == expected
    assert not stored(rig)


def test_a_success_that_is_heard_late_corrects_the_message(rig):
    rig.submit(notify=["fail,end"], no_requeue=True)
    rig.agents[0].disconnect()
    rig.advance(1000)
    assert told(rig) == [("fail", "failed")]
    rig.exit("1.0.1")
    rig.agents[0].connect()
    rig.advance(1)
    assert told(rig) == [("end", "succeeded")]


def test_the_event_names_failed_tasks_and_holds_no_secret(rig):
    secrets = {"env": {"TOKEN": "hush"}, "command": ["work", "--key=hush"]}
    job = rig.submit(notify=["fail"], name="a\nb", each=["x", "$(y)" * 99], **secrets)
    rig.exit(f"{job}.2.1", 3)
    assert not rig.deliveries
    rig.exit(f"{job}.1.1")
    assert rig.deliveries[0].event.count(b"\n") == 1 and b"hush" not in rig.deliveries[0].event
    (event,) = deliver(rig)
    assert (event["job"], event["name"], event["exit_code"]) == (str(job), "a\nb", 3)
    assert [(each["index"], each["item"]) for each in event["failed_tasks"]] == [(2, "$(y)" * 50)]


def test_a_cancel_is_no_failure_but_a_skip_is(rig):
    first = rig.submit(notify=["fail"], cpus=99, force=True)
    rig.submit(notify=["fail"], after=[first])
    rig.cancel(first)
    assert told(rig) == [("fail", "skipped")]


def test_a_skipped_job_is_bad_news_unless_it_awaited_a_failure(rig):
    first = rig.submit(array="1-2")
    rig.submit(notify=["fail"], after_fail=[f"{first}.1"])
    rig.submit(notify=["fail"], array="1-2", after_each=[first])
    rig.exit(f"{first}.1.1")
    rig.exit(f"{first}.2.1", 1)
    rig.finish(first + 2)
    assert [event["cause"] for event in deliver(rig)] == [f"task {first}.2 (work) failed"]


def test_update_changes_what_a_running_job_will_send(rig):
    silenced, asked = rig.submit(notify=["end"]), rig.submit()
    rig.update(silenced, notify=["none"])
    rig.update(asked, notify=["end"])
    rig.finish(silenced)
    rig.finish(asked)
    assert [event["job"] for event in deliver(rig)] == [str(asked)]


def test_a_retry_is_news_and_a_restart_is_not(rig):
    job = rig.submit(notify=["start", "fail"])
    events = deliver(rig)
    rig.restart()
    rig.exit(f"{job}.0.1", 1)
    events += deliver(rig)
    rig.restart()
    rig.retry(job)
    rig.exit(f"{job}.0.2", 1)
    events += deliver(rig)
    assert [event["event"] for event in events] == ["start", "fail", "start", "fail"]
    assert len({event["event_id"] for event in events}) == 4


def test_it_is_stored_with_the_end_and_outlives_a_crash_and_the_job(rig):
    job = rig.submit(notify=["end"])
    rig.slow_disk = True
    rig.exit(f"{job}.0.1")
    assert not rig.deliveries
    rig.finish_commit()
    assert stored(rig)
    rig.slow_disk = False
    rig.remove(job)
    (before,) = rig.deliveries
    rig.restart()
    assert rig.deliveries == [before]
    deliver(rig)
    rig.restart()
    assert not rig.deliveries


def test_only_the_receiver_that_failed_gets_it_again():
    rig = Rig(AGENT, receivers=("command", "url"))
    end_some(rig, 1)
    command, url = rig.deliveries
    rig.deliveries = [command]
    deliver(rig)
    rig.restart()
    assert rig.deliveries == [url]


def test_failures_are_repeated_ever_more_slowly_and_then_given_up():
    rig = Rig(receivers=("url",))
    end_some(rig, 1)
    for pause in (1, 2, 4):
        deliver(rig, "it answered 500")
        rig.advance(pause - 0.1)
        assert not rig.deliveries
        rig.advance(0.2)
        assert rig.deliveries
    rig.world.master.set_time(rig.now + GIVE_UP_SECONDS)
    deliver(rig, "it answered 500")
    assert not stored(rig)


def test_a_hung_receiver_holds_up_no_job_and_users_take_turns(rig):
    end_some(rig, 5 * MOST_AT_ONCE)
    end_some(rig, 1, "bob")
    assert len(rig.deliveries) == MOST_AT_ONCE
    rig.finish(job := rig.submit())
    assert rig.state(job) == "succeeded"
    deliver(rig)
    assert [event["user"] for event in deliver(rig)][:3] == ["ann", "bob", "ann"]


def test_a_full_outbox_still_has_room_for_another_user():
    rig = Rig(AGENT, receivers=("url",), bounds=QueueBounds(notifications=3))
    end_some(rig, 5)
    end_some(rig, 1, "bob")
    assert [event["user"] for event in deliver(rig)] == ["ann", "ann", "ann", "bob"]


def test_a_master_without_receivers_refuses_the_option_and_keeps_what_is_due(rig):
    job = rig.submit(notify=["end"])
    rig.receivers = ()
    rig.restart()
    with pytest.raises(Refusal, match="--notify_command or --notify_url"):
        rig.submit(notify=["end"])
    rig.finish(job)
    rig.receivers = ("url",)
    rig.restart()
    assert told(rig) == [("end", "succeeded")]


@pytest.mark.parametrize("notify", ["", "fial", "ann@example.org"])
def test_an_unknown_occasion_is_refused(rig, notify):
    with pytest.raises(Refusal, match="start, fail and end"):
        rig.submit(notify=[notify])
