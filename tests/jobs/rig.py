"""The queue's core and the master's, with model agents, under one hand-driven clock."""

import asyncio
import itertools
import json

import msgspec

from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL
from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import agent_api, api
from runrig._internal.master.api import explain
from runrig._internal.master.transports.queue_session import QueueSession
from runrig._internal.net.link import messages
from runrig._internal.queue import channel
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.messages import AgentAnswer, Committed, HistoryWritten
from runrig._internal.queue.core.model.state import QueueBounds, QueueSettings
from runrig._internal.queue.core.requests import lookup, views, why
from runrig._internal.queue.history_store import HistoryStore
from runrig.wire import master, mesos
from tests.master.world import World

_TO_QUEUE, _TO_MASTER = map(msgspec.msgpack.Decoder, (channel.ToQueue, channel.ToMaster))
ANN = lookup.Requester("ann")


class Rig:
    """It plays the queue's shell. With `slow_disk`, each commit waits for `finish_commit`."""

    def __init__(self, *agents, bounds=None, receivers=(), **flags):
        self.world = World(**flags)
        self.agents = [self.world.agent(resources) for resources in agents]
        self.bounds, self.receivers = bounds or QueueBounds(), receivers
        self.disk, self.disk_failure, self.slow_disk = {}, None, False
        self.history, self.history_failure, self.slow_history = HistoryStore(None), None, False
        self.session, self.sent, self.received = None, [], []
        self.before_call = lambda call: None
        self.resolve = lambda agent, image: agent_api.ImageResolution("found", "sha256:" + "0" * 64)
        self.has = lambda agent_id, needs: True
        self.delete = lambda agent_id, order: None  # As if the agent were away.
        self._seeds = itertools.count(1)
        self.restart()

    @property
    def now(self):
        return self.world.cluster.now

    def enter(self):
        return self.core.state_at(self.now)

    # The shell

    def restart(self):
        """As after SIGKILL: what was not stored is gone."""
        self.disconnect()
        self._writes = self._rows = None
        self.deliveries = []  # Under way, until a test reports them as `Delivered`.
        settings = QueueSettings(
            next(self._seeds), QUEUE_PRINCIPAL, self.bounds, receivers=self.receivers
        )
        self.core = JobQueue(settings, self.disk, self.now, self.history)
        self.queue, self.session = self.core.state, QueueSession(self.world.master)
        self.settle()

    def restart_master(self):
        self.session = None
        self.world.restart()
        for agent in self.world.agents:
            agent.connect()
        self.restart()

    def disconnect(self):
        if self.session:
            self.session.close()
        self.session = None

    def finish_commit(self):
        if (writes := self._writes) is not None:
            if not self.disk_failure:
                self.disk = {k: v for k, v in (self.disk | writes).items() if v is not None}
            self._writes = None
            self.core.handle(Committed(self.disk_failure), self.now)

    def finish_history_write(self):
        if (rows := self._rows) is not None:
            if not self.history_failure:
                self.history.write(rows)
            self._rows = None
            self.core.handle(HistoryWritten(self.history_failure), self.now)

    def settle(self):
        for _ in range(10_000):
            self.world.settle()
            if not self._tick() and self.core.next_deadline() > self.now:
                return
        raise AssertionError("the queue never comes to rest")

    def advance(self, seconds):
        end = self.now + seconds
        self.settle()
        while self.now < end:
            due = min(each.next_deadline() for each in (self.world.master, self.core, self.session))
            self.world.master.set_time(max(self.now, min(due, end)))
            self.settle()

    def _receive(self):
        """Return whether the master had anything to do or to say."""
        busy = self.session.has_calls_to_make
        self.session.make_calls()
        while message := self.session.poll(self.now):
            self.received.append(message)
            self.core.handle(_TO_QUEUE.decode(msgspec.msgpack.encode(message)), self.now)
            busy = True
        return busy

    def _tick(self):
        busy = self._receive()
        effects = self.core.tick(self.now)
        if effects.subscribe:
            self.session.subscribe(effects.subscribe)
        for call in effects.calls:
            self.before_call(call)
            self.sent.append(call)
        self.session.call(_over_the_channel(channel.SchedulerCallBatch(effects.calls)).calls)
        for question in effects.questions:
            if answer := self._answer(_over_the_channel(question)):
                self.core.handle(answer, self.now)
                busy = True
        self.deliveries += effects.deliveries
        self._writes = effects.writes or self._writes
        if self._writes and not self.slow_disk:
            self.finish_commit()
            busy = True
        self._rows = effects.history_rows or self._rows
        if self._rows and not self.slow_history:
            self.finish_history_write()
            busy = True
        return busy or effects.subscribe or effects.calls

    def _answer(self, question):
        number, agent_id = question.number, question.agent_id
        if question.resolve_image:
            agent = self.queue.inventory.agents[agent_id]
            found = self.resolve(agent, question.resolve_image.image)
            return AgentAnswer(number, resolve_image=found)
        if question.start_check:
            return self.has and AgentAnswer(number, self.has(agent_id, question.start_check))
        if removal := self.delete(agent_id, question.remove_output):
            return AgentAnswer(number, remove_output=removal)
        return AgentAnswer(number, failure="disconnected")

    # What users do

    def begin(self, change, order, who):
        """Call a method of `JobQueue`, and return a list that comes to hold the answer."""
        answers = []
        self._receive()
        change(self.core, order, who, answers.append, self.now)
        self.settle()
        return answers

    def _change(self, change, order_type, fields, who):
        (answer,) = self.begin(
            change, msgspec.json.decode(json.dumps(fields), type=order_type), who
        )
        if isinstance(answer, Refusal):
            raise answer
        return [job.id for job in answer]

    def submit_all(self, *specs, user="ann", **submission):
        jobs = [{"command": ["work"]} | spec for spec in specs]
        return self._change(JobQueue.submit, api.Submission, {"jobs": jobs} | submission, user)

    def submit(self, *, user="ann", force=False, key=None, **spec):
        return self.submit_all({"mem": "64M"} | spec, user=user, force=force, key=key)[0]

    def cancel(self, *jobs, caller=ANN):
        fields = {"jobs": list(map(str, jobs))}
        return self._change(JobQueue.cancel, api.Cancellation, fields, caller)

    def retry(self, job, key=None, **options):
        fields = {"job": str(job), "options": options, "key": key}
        return self._change(JobQueue.retry, api.Retry, fields, ANN)

    def update(self, job, key=None, caller=ANN, **options):
        fields = {"job": str(job), "options": options, "key": key}
        return self._change(JobQueue.update, api.Update, fields, caller)

    def requeue(self, *jobs, key=None, caller=ANN):
        fields = {"jobs": list(map(str, jobs)), "key": key}
        return self._change(JobQueue.requeue, api.Requeue, fields, caller)

    def hold(self, *jobs, caller=ANN, select=None):
        fields = {"jobs": list(map(str, jobs)), "select": select}
        return self._change(JobQueue.hold, api.Holding, fields, caller)

    def release(self, *jobs, caller=ANN, select=None):
        fields = {"jobs": list(map(str, jobs)), "select": select}
        return self._change(JobQueue.release, api.Holding, fields, caller)

    def remove(self, *jobs, caller=ANN, older_than=None):
        order = api.Removal(jobs=tuple(map(str, jobs)), older_than=older_than)
        (answer,) = self.begin(JobQueue.remove, order, caller)
        if isinstance(answer, Refusal):
            raise answer
        return answer

    def target(self, job):
        return lookup.find(self.enter(), str(job), ANN)

    def job(self, job):
        return views.job_view(self.enter(), self.target(job).job)

    def state(self, job):
        return views.waited(self.enter(), self.target(job)).state

    def task(self, job, index=0):
        return views.task_view(self.enter(), self.target(job).job, index)

    def outcomes(self, job, index=0):
        return [attempt.outcome for attempt in self.task(job, index).attempts]

    def why(self, job, caller=ANN):
        self.session.hurry_allocations()
        self.settle()
        target, reasons = self.target(job), ()
        if request := why.question(self.queue, target.job):
            call = master.Call.Explain(mesos.FrameworkID(self.queue.meta.framework_id), request)
            view = self.world.master.view(ANYONE)
            reasons = asyncio.run(explain.explain(view, call))["reasons"]
        return why.answer(self.queue, caller, target, reasons)

    # What tasks do

    def running(self, job=None):
        """Task ids, as the agents have them."""
        ids = [task_id for agent in self.world.agents for _, task_id in agent.running()]
        return [task_id for task_id in ids if job is None or task_id.startswith(f"{job}.")]

    def launched(self, job=None):
        """Every TaskInfo that an agent has been given."""
        orders = (order for agent in self.world.agents for order in agent.obeyed)
        infos = (info for o in orders if isinstance(o, messages.LaunchTasks) for info in o.tasks)
        return [info for info in infos if job is None or info.task_id.value.startswith(f"{job}.")]

    def end(self, task_id, state, settle=True, **fields):
        ((agent, key),) = [
            (agent, key)
            for agent in self.world.agents
            for key in agent.running()
            if key[1] == task_id
        ]
        agent.finish(key, state, **fields)
        if settle:
            self.settle()

    def exit(self, task_id, status=0, wrote=0, **fields):
        state = "TASK_FAILED" if status else "TASK_FINISHED"
        self.end(task_id, state, job_end=job_end(status, wrote), **fields)

    def finish(self, job):
        """Let all of its tasks succeed, one after another."""
        while running := self.running(job):
            self.exit(running[0])


def _over_the_channel(message):
    return _TO_MASTER.decode(msgspec.msgpack.encode(message))


def job_end(exit_code=0, wrote=0, **fields):
    """`wrote` is the size of its log."""
    output = mesos.JobOutput(bool(wrote), wrote, wrote, 0)
    return mesos.JobTaskEnd(exit_code << 8, output=output, **fields)


def variables(info: mesos.TaskInfo):
    return {
        each.name: each.secret.value.data.decode() if each.secret else each.value
        for each in info.command.environment.variables
    }
