"""Random users, tasks and faults, with the queue's rules checked at every step."""

import contextlib
import random
from collections import Counter

import msgspec
import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.constants import EVERY_USER
from runrig._internal.jobs.options.structs import Options, Spec, UpdateOptions
from runrig._internal.net.http_server.messages import http_status
from runrig._internal.queue.core import audit
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.records import Task
from runrig._internal.queue.core.model.state import QueueBounds
from runrig._internal.queue.core.requests import lookup, views
from runrig._internal.queue.core.scheduling import planner
from tests.jobs.rig import Rig, job_end

AGENT = "cpus:4;mem:4096;ports:[31000-31002]"
OPERATOR = lookup.Requester("root", is_operator=True)


class Scene:
    def __init__(self, seed):
        self.random = random.Random(seed)
        bounds = (
            QueueBounds(ended_jobs=3, ended_tasks=10, attempts=2) if seed % 2 else QueueBounds()
        )
        self.rig = Rig(
            *[AGENT] * 3, bounds=bounds, receivers=("url",), preemption="on", preemption_grace=3.0
        )
        self.rig.world.quota("owner", {"cpus": 4})
        self.rig.before_call = self.check_call
        self.answers = []  # To submissions.
        self.removed = set()  # Jobs whose removal was begun.
        self.succeeded = set()  # Tasks whose success the queue has stored.

    def step(self):
        actions = {
            self.submit: 5,
            self.end_a_task: 14,
            self.wait: 5,
            self.revise: 3,
            self.change: 3,
            self.change_the_disk: 2,
            self.rig.finish_commit: 4,
            self.rig.finish_history_write: 2,
            self.rig.restart: 1,
            self.rig.restart_master: 0.5,
            self.disturb_an_agent: 1,
        }
        self.random.choices(list(actions), list(actions.values()))[0]()
        self.rig.settle()
        audit.check(self.rig.queue)
        planner.estimates(self.rig.enter())

    def submit(self):
        choice, user = self.random.choice, self.random.choice(["ann", "bob"])
        kinds = [
            {},
            {"array": "1-6"},
            {"array": "1-6", "parallel": 2},
            {"nodes": 2, "until_rank": choice([None, 0])},
            {"port": ("p",)},
        ]
        spec = Spec(
            command=("work",),
            role=choice(["default", "default", "owner"]),
            cpus=choice([0.5, 1, 1, 3]),
            mem="64M",
            retries=choice([0, 1]),
            priority=choice([0, 0, 1]),
            time=choice([None, "20s"]),
            notice=choice([None, "USR1"]),
            no_requeue=choice([False, False, True]),
            begin=choice([None, None, None, "5s"]),
            notify=choice([None, ("start", "end")]),
            **(kind := choice(kinds)),
            **self.dependencies(user, is_array="array" in kind),
        )
        order = api.Submission(jobs=(spec,), force=True)
        self.answers.append(self.rig.begin(JobQueue.submit, order, user))

    def dependencies(self, user, *, is_array):
        jobs = self.rig.queue.jobs.values()
        arrays = [job.id for job in jobs if job.spec.is_array and job.spec.user == user]
        if arrays and is_array and self.random.random() < 0.7:
            return {"after_each": (str(self.random.choice(arrays)),)}
        named = [*(str(job.id) for job in jobs), *(f"{job_id}.1" for job_id in arrays)]
        option = self.random.choice(["after", "after", "after_any", "after_fail"])
        return (
            {option: (self.random.choice(named),)} if named and self.random.random() < 0.4 else {}
        )

    def change(self):
        if jobs := list(self.rig.queue.unfinished):
            job = str(self.random.choice(jobs))
            options = self.random.choice([{"time": "+9s"}, {"cpus": 2}, {"begin": "3s"}])
            change, order = self.random.choice(
                [
                    (JobQueue.hold, api.Holding(jobs=(job,))),
                    (JobQueue.release, api.Holding(jobs=(job,))),
                    (JobQueue.requeue, api.Requeue(jobs=(job,))),
                    (JobQueue.update, api.Update(job=job, options=UpdateOptions(**options))),
                ]
            )
            with contextlib.suppress(Refusal):
                self.rig.begin(change, order, OPERATOR)

    def revise(self):
        if jobs := range(1, self.rig.queue.meta.next_job):
            job = f"{self.random.choice(jobs)}{self.random.choice(['', '', '.1'])}"
            change, order = self.random.choice(
                [
                    (JobQueue.cancel, api.Cancellation(jobs=(job,))),
                    (JobQueue.retry, api.Retry(job=job)),
                    (JobQueue.remove, api.Removal(jobs=(job.partition(".")[0],))),
                    (
                        JobQueue.retry,
                        api.Retry(job=job, options=Options(role="b"), force=True),
                    ),
                ]
            )
            try:
                self.rig.begin(change, order, OPERATOR)
            except Refusal as refusal:
                assert http_status(refusal.code) in (404, 409)
            else:
                self.removed.update(map(int, order.jobs) if change is JobQueue.remove else ())

    def end_a_task(self):
        if running := self.rig.running():
            self.rig.exit(self.random.choice(running), self.random.choice([0, 0, 0, 1]), wrote=10)

    def wait(self):
        self.rig.advance(self.random.choice([0.1, 2, 6]))

    def change_the_disk(self):
        self.rig.slow_disk = self.random.random() < 0.4
        self.rig.disk_failure = "full" if self.random.random() < 0.2 else None
        self.rig.slow_history = self.random.random() < 0.4
        self.rig.history_failure = "full" if self.random.random() < 0.2 else None

    def disturb_an_agent(self):
        agent = self.random.choice(self.rig.agents)
        self.random.choice([agent.crash, agent.disconnect])()
        self.rig.advance(self.random.choice([1, 1, 100]))
        for key in agent.running():
            if self.random.random() < 0.5:
                agent.finish(key, job_end=job_end(wrote=10))
        agent.connect()

    def stored(self, task_id):
        job, index, _ = task_id.split(".")
        record = self.rig.disk.get(f"task/{job}/{index}")
        return record and msgspec.msgpack.decode(record, type=Task)

    def check_call(self, call):
        for operation in call.accept.operations if call.accept else ():
            for task_id in (info.task_id.value for info in operation.launch.task_infos):
                task, (name, _, number) = self.stored(task_id), task_id.rpartition(".")
                assert task.attempts[-1].number >= int(number), "launched before it was stored"
                assert name not in self.succeeded, "it has succeeded already"
        if call.acknowledge and (task := self.stored(task_id := call.acknowledge.task_id.value)):
            name, _, number = task_id.rpartition(".")
            if task.state == "succeeded":
                self.succeeded.add(name)
            if task.attempts[-1].number == int(number) and self.is_terminal(call.acknowledge.uuid):
                assert task.attempts[-1].outcome, "acknowledged before it was stored"

    def is_terminal(self, uuid):
        statuses = (s for agent in self.rig.agents for held in agent.updates.values() for s in held)
        return any(status.uuid == uuid and status.state != "TASK_RUNNING" for status in statuses)

    def heal(self):
        rig = self.rig
        rig.slow_disk, rig.disk_failure = False, None
        rig.slow_history, rig.history_failure = False, None
        for _ in range(200):
            rig.advance(3)
            rig.release(caller=OPERATOR, select={"owner": EVERY_USER})
            for task_id in rig.running():
                if task_id in rig.running():
                    rig.exit(task_id)
            if not (rig.queue.unfinished or rig.running()):
                return
        raise AssertionError([rig.why(job) for job in rig.queue.unfinished])


@pytest.mark.parametrize("seed", range(12))
def test_nothing_is_lost_or_run_twice_and_every_job_ends(seed):
    scene = Scene(seed)
    rig = scene.rig
    for _ in range(150):
        scene.step()
    scene.heal()
    rig.advance(6)  # For the history to catch up.
    accepted = [
        answer[0][0].id for answer in scene.answers if answer and isinstance(answer[0], list)
    ]
    kept = set(accepted) - scene.removed
    before = {job: rig.job(job) for job in kept}
    rig.restart()
    assert {job: rig.job(job) for job in kept} == before and len(set(accepted)) == len(accepted)
    for info in rig.launched():
        job, index, number = map(int, info.task_id.value.split("."))
        if job in kept:
            task = views.task_view(rig.queue, rig.target(job).job, index, number)
            assert [attempt.task_id for attempt in task.attempts] == [info.task_id.value]
            is_alone = before[job].kind != "gang"
            assert task.state == "succeeded" or not (
                is_alone and task.attempts[0].outcome == "succeeded"
            )
    assert max(Counter(info.task_id.value for info in rig.launched()).values()) == 1
