"""The queue's core and the master's, with model agents, under one hand-driven clock."""

import asyncio
import itertools
import json
from collections import deque

import msgspec
from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL
from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import agent_api, api
from runrig._internal.master.api import explain, reads
from runrig._internal.net.link import messages
from runrig._internal.queue.core import recovery, ticks
from runrig._internal.queue.core.execution import image_digests
from runrig._internal.queue.core.model.state import QueueBounds, QueueSettings
from runrig._internal.queue.core.requests import control, lookup, retention, submissions, views, why
from runrig._internal.queue.history_store import HistoryStore
from runrig._internal.server.api.documents import v1_slices
from runrig.wire import codec, master, mesos, scheduler
from tests.master.world import Session, World

ANN = lookup.Requester("ann")


class Rig:
    """It plays the queue's shell. With `slow_disk`, each commit waits for `finish_commit`."""

    def __init__(self, *agents, bounds=None, **flags):
        self.world = World(**flags)
        self.world.frameworks.append(self)  # A restart of the master ends `stream`.
        self.agents = [self.world.agent(resources) for resources in agents]
        self.bounds = bounds or QueueBounds()
        self.disk, self.disk_failure, self.slow_disk = {}, None, False
        self.history, self.history_failure, self.slow_history = HistoryStore(None), None, False
        self.stream, self.offers, self.sent = None, {}, []
        self.before_call = lambda call: None
        self.resolve = lambda agent, image: agent_api.ImageResolution("found", "sha256:" + "0" * 64)
        self.has = lambda agent_id, needs: True
        self._seeds = itertools.count(1)
        self.restart()

    @property
    def now(self):
        return self.world.cluster.now

    def enter(self):
        self.queue.now = self.now
        return self.queue

    # The shell

    def restart(self):
        """As after SIGKILL: what was not stored is gone."""
        self.disconnect()
        self._events, self._writes, self._rows, self._info = deque(), None, None, None
        settings = QueueSettings(next(self._seeds), QUEUE_PRINCIPAL, self.bounds)
        self.queue = recovery.recover(settings, self.disk, self.now, self.history)
        self.settle()

    def restart_master(self):
        self.world.restart()
        for agent in self.world.agents:
            agent.connect()
        self.restart()

    def disconnect(self):
        if self.stream:
            self.stream.hang_up()
        self.stream = None

    def receive(self, event):
        self._events.append(event)

    def finish_commit(self):
        if (writes := self._writes) is not None:
            if not self.disk_failure:
                self.disk = {k: v for k, v in (self.disk | writes).items() if v is not None}
            self._writes = None
            ticks.stored(self.enter(), self.disk_failure)

    def finish_history_write(self):
        if (rows := self._rows) is not None:
            if not self.history_failure:
                self.history.write(rows)
            self._rows = None
            ticks.history_written(self.enter(), self.history_failure)

    def settle(self):
        for _ in range(10_000):
            self.world.settle()
            if not self._turn() and ticks.next_deadline(self.queue) > self.now:
                return
        raise AssertionError("the queue never comes to rest")

    def advance(self, seconds):
        end = self.now + seconds
        self.settle()
        while self.now < end:
            due = self.world.master.next_deadline(), ticks.next_deadline(self.queue)
            self.world.master.set_time(max(self.now, min(*due, end)))
            self.settle()

    def _turn(self):
        busy = bool(self._events)
        while self._events:
            if (event := self._events.popleft()).error:
                ticks.subscription_refused(self.enter(), event.error.message)
            else:
                ticks.on_event(self.enter(), event)
        effects = ticks.tick(self.enter())
        if effects.subscribe:
            self._subscribe(effects.subscribe)
        for call in effects.calls:
            self._send(call)
        if effects.take_inventory:
            self.take_inventory()
        for question in image_digests.questions(self.queue):
            answers, busy = [], True
            while agents := image_digests.whom_to_ask(question, answers):
                answers += [self.resolve(agent, question.image) for agent in agents]
            image_digests.answered(self.enter(), question, answers)
        for inquiry in effects.inquiries if self.has else ():
            answers, busy = {a: self.has(a, inquiry.needs) for a in inquiry.agent_ids}, True
            ticks.answered(self.enter(), inquiry, answers)
        self._writes = effects.writes or self._writes
        if self._writes and not self.slow_disk:
            self.finish_commit()
            busy = True
        self._rows = effects.history_rows or self._rows
        if self._rows and not self.slow_history:
            self.finish_history_write()
            busy = True
        return busy or effects.subscribe or effects.calls

    def _subscribe(self, info):
        self.disconnect()
        self._info, self.stream = (
            info,
            Session(self.world, self, ANYONE.acls.caller(QUEUE_PRINCIPAL)),
        )
        self.stream.subscribe(scheduler.Call.Subscribe(info))

    def _send(self, call):
        if self.stream and self.stream.is_subscribed:
            self.before_call(call)
            self.sent.append(call)
            call = replace(call, framework_id=self._info.id)
            self.stream.call(codec.decode(scheduler.Call, codec.encode(call)))
            self.world.settle()  # An answer comes only once the call has taken effect.

    def take_inventory(self):
        agents, accounts = self._read("GET_AGENTS"), self._read("GET_ACCOUNTS")
        ticks.lost_agents_listed(self.enter(), self._read("GET_LOST_AGENTS").agents)
        ticks.inventory_taken(self.enter(), agents, accounts.roles)

    def _read(self, kind):
        document = {kind.lower(): reads.BY_CALL[kind](self.world.master.view(ANYONE))}
        body = b"".join(v1_slices(master.Response, document, codec.JSON))
        return getattr(codec.decode(master.Response, body), kind.lower())

    # What users do

    def begin(self, change, order, who):
        """Returns a list that comes to hold the answer."""
        answers = []
        self.take_inventory()
        change(self.enter(), order, who, answers.append)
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
        return self._change(submissions.submit, api.Submission, {"jobs": jobs} | submission, user)

    def submit(self, *, user="ann", force=False, key=None, **spec):
        return self.submit_all({"mem": "64M"} | spec, user=user, force=force, key=key)[0]

    def cancel(self, *jobs, caller=ANN):
        fields = {"jobs": list(map(str, jobs))}
        return self._change(control.cancel, api.Cancellation, fields, caller)

    def retry(self, job, key=None, **options):
        fields = {"job": str(job), "options": options, "key": key}
        return self._change(control.retry, api.Retry, fields, ANN)

    def remove(self, *jobs, caller=ANN, older_than=None):
        order = api.Removal(jobs=tuple(map(str, jobs)), older_than=older_than)
        (answer,) = self.begin(retention.remove, order, caller)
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
        self.take_inventory()
        target, reasons = self.target(job), ()
        if request := why.question(self.queue, target.job):
            call = master.Call.Explain(self._info.id, request)
            sight = self.world.master.view(ANYONE)
            reasons = asyncio.run(explain.explain(sight, call))["reasons"]
        return why.answer(self.queue, caller, target, reasons)

    # What tasks do

    def running(self, job=None):
        """Task ids, as the agents have them."""
        ids = [task_id for agent in self.world.agents for _, task_id in agent.running()]
        return [task_id for task_id in ids if job is None or task_id.startswith(f"{job}.")]

    def launched(self, job=None):
        """Every TaskInfo that an agent has been given."""
        orders = (order for agent in self.world.agents for order in agent.obeyed)
        infos = (info for o in orders if isinstance(o, messages.Launch) for info in o.tasks)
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


def job_end(exit_code=0, wrote=0, **fields):
    """`wrote` is the size of its log."""
    output = mesos.JobOutput(bool(wrote), wrote, wrote, 0)
    return mesos.JobTaskEnd(exit_code << 8, output=output, **fields)


def variables(info: mesos.TaskInfo):
    return {
        each.name: each.secret.value.data.decode() if each.secret else each.value
        for each in info.command.environment.variables
    }
