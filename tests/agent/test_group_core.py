"""Task groups on the agent's core, and who may enter their containers."""

import math
import signal

import pytest
from msgspec.structs import replace

from runrig._internal.agent.api.container_api import authorize, authorize_launch
from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.core import effects, events
from runrig._internal.auth.acls.callers import Acls, Caller
from runrig._internal.base.errors import Refusal
from runrig._internal.net.link import messages
from runrig.wire import mesos
from tests.agent.rig import FRAMEWORK_ID, Rig, executor_task, task_info
from tests.agent.test_recovery_core import POD


def start_group(rig, *tasks):
    """The containers by task id, and the executor's under None."""
    members = tuple(replace(task, executor=POD) for task in tasks)
    rig.feed(messages.LaunchGroup(rig.framework, POD, members, True))
    starts = {start.task_id: start for start in rig.take(effects.StartProcess)}
    rig.feed(*(events.ProcessStarted(start.container_id, 100) for start in starts.values()))
    rig.statuses()
    return starts


def test_the_executor_holds_the_sum_of_its_live_tasks_and_ends_with_the_last():
    rig, limits = Rig(), {"cpus": {"value": 2}, "mem": {"value": math.inf}}
    starts = start_group(rig, task_info("a", limits=limits), task_info("b"))
    assert (starts[None].limits, starts["b"].limits) == ({"cpus": 2.5, "mem": math.inf}, {})
    rig.feed(events.ProcessEnded(starts["a"].container_id, 0))
    (update,) = (item for item in rig.bookkeeping if isinstance(item, effects.UpdateContainer))
    assert (update.resources.scalars["cpus"], update.limits, rig.signals()) == (500, {}, [])
    rig.feed(events.ProcessEnded(starts["b"].container_id, 0))
    assert rig.signals() == ["KILL"]
    rig.feed(events.ProcessEnded(starts[None].container_id, None))
    assert rig.take(messages.ExecutorExited) == [messages.ExecutorExited(FRAMEWORK_ID, "pod", 0)]
    assert rig.states() == ["TASK_FINISHED"] * 2
    assert rig.is_empty()


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("TASK_KILLED", "REASON_CONTAINER_PREEMPTED"),
        ("TASK_FAILED", "REASON_CONTAINER_LIMITATION_DISK"),
    ],
)
def test_all_tasks_of_a_group_report_why_it_was_ended(state, reason):
    rig = Rig()
    starts = start_group(rig, task_info("a"), task_info("b"))
    if state == "TASK_KILLED":
        rig.feed(messages.Preempt(FRAMEWORK_ID, "a", "For role b", 10))
    else:
        rig.feed(events.LimitExceeded(starts[None].container_id, Limitation(reason, "Too much")))
    rig.feed(*(events.ProcessEnded(starts[name].container_id, signal.SIGKILL) for name in "ab"))
    assert rig.outcomes() == [(state, reason)] * 2


def test_a_group_that_is_killed_before_its_custom_executor_has_it_ends_whole():
    rig, tasks = Rig(), (executor_task("a"), executor_task("b"))
    rig.feed(messages.LaunchGroup(rig.framework, tasks[0].executor, tasks, True))
    rig.feed(messages.Kill(FRAMEWORK_ID, "a"))
    assert rig.outcomes() == [("TASK_KILLED", "REASON_TASK_KILLED_DURING_LAUNCH")] * 2
    assert rig.signals() == ["KILL"]


def test_an_executors_token_reaches_no_other_user():
    rig, as_root = Rig(), mesos.CommandInfo(value="work", user="root")
    starts = start_group(rig, task_info("own"), replace(task_info("root"), command=as_root))
    pod, own, root = (rig.core.find_container(start.container_id) for start in starts.values())
    token = Caller(None, Acls(permissive=False), container=pod.id)
    rights = "attach_containers_input", "launch_standalone_containers"
    authorize(token, own, *rights)
    authorize_launch(token, own, "alice", is_session=True)
    with pytest.raises(Refusal, match="for 'root'"):
        authorize(token, root, *rights)
    with pytest.raises(Refusal, match="for 'root'"):
        authorize_launch(token, own, "root", is_session=True)
