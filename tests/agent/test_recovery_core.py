"""What a restarted core makes of its store and of what the supervisor reports."""

import signal
from collections import Counter, defaultdict
from random import Random

import pytest
from msgspec.structs import replace

from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.core import effects, events, stored_state
from runrig._internal.net.link import messages
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES
from tests.agent.rig import FRAMEWORK_ID, Rig, executor_task, grace, status, task_info
from tests.support.builders import duration

FULL = "cannot use agent.sqlite: database or disk is full"
POD = mesos.ExecutorInfo(mesos.ExecutorID("pod"), "DEFAULT", mesos.FrameworkID(FRAMEWORK_ID))


class DurableRig(Rig):
    def __init__(self, **options):
        super().__init__("PARTITION_AWARE", checkpoint=True, **options)

    def settle(self):
        """Let every commit succeed and every status be acknowledged; return the statuses."""
        seen = {}
        while self.commit() or any(isinstance(e, messages.StatusUpdate) for e in self.effects):
            seen |= {item.uuid: item for item in self.statuses()}
        return list(seen.values())

    def flush(self):
        self.wait(0.1)
        return self.settle()

    def started(self, *tasks, **options):
        self.feed(messages.LaunchTasks(self.framework, tasks, **options))
        self.commit()
        (start,) = self.take(effects.StartProcess)
        self.feed(events.ProcessStarted(start.container_id, 100))
        self.settle()
        self.flush()
        return start.container_id

    def restarted(self, *reports, after=0, **options):
        epoch = self.epoch + self.now + after
        return DurableRig(
            store=self.store, reports=reports, epoch=epoch, seed=self.seed + 1, **options
        )

    def checkpoints(self):
        return self.store.keys() - {"id", "declared", "total"}


def group(rig, *names, is_new=True):
    tasks = tuple(replace(task_info(name), executor=POD) for name in names)
    return messages.LaunchGroup(rig.framework, POD, tasks, is_new)


def test_nothing_is_started_or_said_before_the_launch_is_on_disk():
    rig = DurableRig()
    rig.feed(messages.LaunchTasks(rig.framework, (task_info("t"),)))
    assert [type(effect) for effect in rig.effects] == [effects.Commit]
    rig.commit()
    assert [type(effect) for effect in rig.effects] == [effects.StartProcess, messages.StatusUpdate]


def test_a_burst_of_short_tasks_shares_a_few_commits_and_leaves_no_record():
    rig, commits = DurableRig(), 0
    rig.feed(*(messages.LaunchTasks(rig.framework, (task_info(f"t{n}"),)) for n in range(100)))
    while done := rig.commit():
        commits += done
        for start in rig.take(effects.StartProcess):
            name = start.container_id
            rig.feed(events.ProcessStarted(name, 100), events.ProcessEnded(name, 0))
        rig.statuses()
    rig.flush()
    assert commits <= 8
    assert rig.core.context.counts["TASK_FINISHED"] == 100
    assert rig.is_empty()
    assert not rig.checkpoints()


def test_a_framework_that_does_not_checkpoint_costs_no_commit():
    rig = Rig()
    rig.feed(events.ProcessEnded(rig.run("t"), 0))
    assert rig.states() == ["TASK_FINISHED"]
    rig.wait(1)
    assert not rig.commit()


def test_a_task_that_the_supervisor_never_had_is_gone_and_is_not_started():
    rig = DurableRig()
    rig.feed(messages.LaunchTasks(rig.framework, (task_info("t"),)))
    rig.commit()
    heir = rig.restarted()
    last = heir.settle()[-1]
    assert (last.state, last.reason) == ("TASK_GONE", "REASON_AGENT_RESTARTED")
    assert not heir.take(effects.StartProcess)


def test_a_kill_keeps_its_cause_and_its_deadline():
    rig = DurableRig()
    name = rig.started(task_info("t", kill_policy={"grace_period": duration(60)}))
    rig.feed(messages.Preempt(FRAMEWORK_ID, "t", "For role b", 600))
    assert rig.signals() == []
    rig.commit()
    assert rig.signals() == ["TERM"]
    heir = rig.restarted(events.ProcessStarted(name, 100), after=50)
    heir.wait(9.9)
    assert heir.signals() == ["TERM"]
    heir.wait(0.2)
    assert heir.signals() == ["KILL"]
    (last,) = rig.restarted(events.ProcessEnded(name, 0)).settle()
    assert (last.state, last.reason) == ("TASK_KILLED", "REASON_CONTAINER_PREEMPTED")


def test_a_time_limit_and_its_notice_count_from_the_start():
    rig = DurableRig()
    name = rig.started(task_info("t", max_completion_time=duration(300), notice_signal=10))
    heir = rig.restarted(events.ProcessStarted(name, 100), after=200)
    heir.wait(39)
    assert not heir.take(effects.SignalGroup)
    heir.wait(2)
    assert heir.take(effects.SignalGroup) == [effects.SignalGroup(name, 10)]
    heir.wait(60)
    heir.settle()
    heir.commit()
    assert heir.signals() == ["KILL"]
    late = rig.restarted(events.ProcessEnded(name, 0), after=1000)
    assert [item.state for item in late.settle()] == ["TASK_FINISHED"]


def test_a_limitation_is_reported_although_the_agent_died_before_the_end():
    rig = DurableRig()
    name = rig.started(task_info("t"))
    rig.feed(events.LimitExceeded(name, Limitation("REASON_CONTAINER_LIMITATION_DISK", "Too much")))
    rig.settle()
    (last,) = rig.restarted(events.ProcessEnded(name, signal.SIGKILL)).settle()
    assert (last.state, last.reason) == ("TASK_FAILED", "REASON_CONTAINER_LIMITATION_DISK")


def test_the_agent_registers_only_once_its_orphans_have_ended():
    rig = Rig()
    rig.feed(events.ContainersRecovered((events.ProcessStarted("orphan", 7),)))
    rig.feed(events.LinkClosed(), events.LinkOpened())
    assert rig.effects == [effects.SignalProcess("orphan", force=True)]
    rig.feed(events.ProcessEnded("orphan", signal.SIGKILL))
    assert rig.take(messages.Register)
    assert rig.bookkeeping == [effects.ForgetProcess("orphan")]


def test_a_full_disk_fails_a_launch_with_its_cause_and_only_delays_an_end():
    rig = DurableRig()
    name = rig.started(task_info("old"))
    rig.feed(messages.LaunchTasks(rig.framework, (task_info("new"),)))
    rig.commit(FULL)
    last = rig.statuses()[-1]
    assert (last.state, last.message) == ("TASK_FAILED", f"Cannot record the launch: {FULL}")
    assert not rig.take(effects.StartProcess)
    rig.bookkeeping.clear()
    rig.feed(messages.Kill(FRAMEWORK_ID, "old", grace(60)))
    rig.commit(FULL)
    assert rig.signals() == ["TERM"]
    rig.feed(events.ProcessEnded(name, signal.SIGTERM))
    for _ in range(3):
        rig.wait(1)
        assert rig.commit(FULL) == 1
    assert not (rig.statuses() or rig.bookkeeping)
    rig.wait(1)
    assert [item.state for item in rig.settle()] == ["TASK_KILLED"]
    assert rig.bookkeeping == [effects.ForgetProcess(name)]


def test_an_executors_update_is_on_disk_before_it_is_acknowledged_and_is_forwarded_once():
    rig = DurableRig()
    name = rig.started(executor_task("t"), new_executors=("worker",))
    rig.call("SUBSCRIBE")
    rig.settle()
    assert [event.type for event in rig.executor_events()] == ["SUBSCRIBED", "LAUNCH"]
    running = status("t", "TASK_RUNNING")
    rig.call("UPDATE", status=running)
    assert not rig.executor_events()
    rig.commit()
    heir = rig.restarted(events.ProcessStarted(name, 100))
    heir.call("SUBSCRIBE")
    heir.call("UPDATE", status=running)
    assert [item.uuid for item in heir.settle()] == [running.uuid]
    assert [event.type for event in heir.executor_events()] == ["SUBSCRIBED", "ACKNOWLEDGED"]
    heir.wait(30)
    assert not heir.signals()


def test_an_executor_that_does_not_return_is_killed():
    rig = DurableRig()
    name = rig.started(executor_task("t"), new_executors=("worker",))
    rig.call("SUBSCRIBE")
    rig.settle()
    heir = rig.restarted(events.ProcessStarted(name, 100))
    heir.wait(4)
    heir.settle()
    assert heir.signals() == ["KILL"]
    heir.feed(events.ProcessEnded(name, signal.SIGKILL))
    (last,) = heir.settle()
    assert (last.state, last.reason) == ("TASK_GONE", "REASON_EXECUTOR_REREGISTRATION_TIMEOUT")


def test_a_failure_while_the_agent_was_down_kills_only_what_still_runs_of_its_group():
    rig = DurableRig()
    rig.feed(group(rig, "done", "faulty", "running"), group(rig, "other", is_new=False))
    rig.settle()
    ids = {start.task_id: start.container_id for start in rig.take(effects.StartProcess)}
    heir = rig.restarted(
        *(events.ProcessStarted(ids[name], 100) for name in (None, "running", "other")),
        events.ProcessEnded(ids["done"], 0),
        events.ProcessEnded(ids["faulty"], 256),
    )
    states = {item.task_id.value: item.state for item in heir.settle()}
    assert (states["done"], states["faulty"]) == ("TASK_FINISHED", "TASK_FAILED")
    assert heir.take(effects.SignalProcess) == [effects.SignalProcess(ids["running"], force=False)]


@pytest.mark.parametrize("prefix", ["task/", "progress/", "status/", "container/"])
def test_a_damaged_record_is_refused_by_name_or_costs_only_its_task(prefix):
    rig = DurableRig()
    rig.started(task_info("sound"))
    sound = set(rig.store)
    rig.started(task_info("damaged"))
    key = next(key for key in sorted(rig.store.keys() - sound) if key.startswith(prefix))
    rig.store[key] = b"\xc1"
    with pytest.raises(ValueError, match=f"{key}.*--no-strict"):
        stored_state.load(rig.store)
    heir = rig.restarted(strict=False)
    assert [task.task_id.value for task in heir.first_register.tasks] == ["sound"]
    assert not stored_state.load(heir.store).checkpointed.unusable


def test_an_agent_that_has_given_up_its_id_keeps_no_task():
    rig = DurableRig()
    rig.started(task_info("t"))
    rig.feed(events.Stop(for_good=True))
    rig.settle()
    heir = rig.restarted()
    assert not (heir.first_register.tasks or heir.checkpoints())


class Crashes:
    """An agent with a model disk, supervisor and framework, each of which acts at random."""

    def __init__(self, seed):
        self.random, self.rig = Random(seed), DurableRig()
        self.reports, self.task_of, self.runs = {}, {}, Counter()
        self.statuses, self.exits = defaultdict(list), {}
        self.launched = 0

    def launch(self):
        rig, self.launched = self.rig, self.launched + 1
        name = f"t{self.launched}"
        if self.random.random() < 0.3:
            owner = rig.core.frameworks.get(FRAMEWORK_ID)
            rig.feed(group(rig, name, f"{name}b", is_new=not (owner and owner.executors)))
        else:
            rig.feed(messages.LaunchTasks(rig.framework, (task_info(name),)))

    def kill(self):
        if self.statuses:
            name = self.random.choice(sorted(self.statuses))
            self.rig.feed(messages.Kill(FRAMEWORK_ID, name))

    def commit(self):
        self.rig.commit(FULL if self.random.random() < 0.15 else None)

    def supervise(self):
        rig = self.rig
        for start in rig.take(effects.StartProcess):
            name = start.container_id
            if start.kind != "group":
                self.task_of[name] = start.task_id or start.environment["MESOS_EXECUTOR_ID"]
                self.runs[self.task_of[name]] += 1
            self.report(events.ProcessStarted(name, 100))
        for order in rig.take(effects.SignalProcess):
            if order.container_id in self.running():
                self.report(events.ProcessEnded(order.container_id, signal.SIGKILL))
        while rig.bookkeeping:
            if isinstance(order := rig.bookkeeping.pop(), effects.ForgetProcess):
                assert order.container_id not in self.running()
                self.reports.pop(order.container_id, None)

    def finish(self):
        if names := [name for name in self.running() if name in self.task_of]:
            name = self.random.choice(names)
            self.exits[self.task_of[name]] = code = self.random.choice((0, 0, 256))
            self.report(events.ProcessEnded(name, code))

    def deliver(self):
        for item in (update.status for update in self.rig.take(messages.StatusUpdate)):
            if item.uuid:
                self.statuses[item.task_id.value].append(item)
                self.rig.feed(messages.Acknowledge(FRAMEWORK_ID, item.task_id.value, item.uuid))

    def wait(self):
        self.rig.wait(self.random.choice((0.05, 1)))

    def crash(self):
        if self.random.random() < 0.5:  # The commit that was under way reaches the disk.
            for commit in self.rig.take(effects.Commit):
                self.rig.write(commit.writes)
        orphans = {key for key in self.running() if f"container/{key}" not in self.rig.store}
        assert not orphans
        self.rig = self.rig.restarted(*self.reports.values())

    def running(self):
        return [key for key, last in self.reports.items() if type(last) is events.ProcessStarted]

    def report(self, event):
        self.reports[event.container_id] = event
        self.rig.feed(event)

    def heal(self):
        self.launch()
        for _ in range(60):
            self.rig.commit()
            for step in (self.supervise, self.finish, self.deliver, self.wait):
                step()


@pytest.mark.parametrize("seed", range(25))
def test_no_task_runs_twice_and_no_end_is_lost_or_changed_by_any_crash(seed):
    world = Crashes(seed)
    usual = (world.commit, world.supervise, world.deliver, world.finish, world.wait)
    for _ in range(150):
        world.random.choice((*usual * 3, world.launch, world.launch, world.kill, world.crash))()
    world.heal()
    assert set(world.runs.values()) == {1}
    assert world.runs.keys() <= world.statuses.keys()
    for name, statuses in world.statuses.items():
        (end,) = {(s.uuid, s.state) for s in statuses if s.state in TERMINAL_TASK_STATES}
        assert statuses[-1].uuid == end[0]
        assert (end[1] == "TASK_FINISHED") <= (world.exits.get(name) == 0)
        if name in world.exits and end[1] != "TASK_KILLED":
            assert end[1] == ("TASK_FAILED" if world.exits[name] else "TASK_FINISHED")
        order = [("TASK_STARTING", "TASK_RUNNING", end[1]).index(s.state) for s in statuses]
        assert order == sorted(order)
    assert world.rig.is_empty()
    assert not (world.rig.checkpoints() or world.reports)
