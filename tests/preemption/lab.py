"""A job queue whose users share the role "ml", on a master that preempts."""

from runrig._internal.auth.acls import ANYONE
from runrig._internal.jobs import api
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.requests.lookup import Requester
from tests.jobs.rig import Rig
from tests.master.world import ModelFramework
from tests.support.builders import quota

GRACE = 4
OPERATOR = "root"


class Member(ModelFramework):
    """A framework whose principal has authenticated, and is no operator."""

    @property
    def caller(self):
        return ANYONE.acls.caller(self.info["principal"])


class Lab(Rig):
    """Each agent is its resources, or those and its attributes."""

    def __init__(self, *agents, **flags):
        settings = {"preemption_grace": float(GRACE), "preemption_round_limit": 1.0}
        super().__init__(**{"preemption": "on"} | settings | flags)
        for agent in agents or ["cpus:4;mem:4096"]:
            self.agents.append(self.world.agent(*[agent] if isinstance(agent, str) else agent))
        self.settle()

    def role(self, name, guarantees=None, limits=None, **policy):
        """Amounts in the policy are plain maps too."""
        wire = {
            key: quota(name, value)["guarantees"] if isinstance(value, dict) else value
            for key, value in policy.items()
        }
        self.world.quota(name, guarantees, limits, policy=wire)
        self.settle()

    def add(self, user, tasks=1, role="ml", **spec):
        """Submit a job, and let a second pass. Return its id."""

        def submit(core, order, who, answer, now):
            JobQueue.submit(core, order, user, answer, now, who)

        array = {"array": f"1-{tasks}"} if tasks > 1 else {}
        jobs = [{"command": ["work"], "mem": "64M", "role": role} | array | spec]
        who = Requester(user, is_operator=user == OPERATOR)
        (job,) = self._change(submit, api.Submission, {"jobs": jobs}, who)
        self.advance(1)
        return job

    def member(self, user, role="ml", capabilities=("PREEMPTION_AWARE", "DEMAND_DRIVEN")):
        framework = Member(self.world, [role], capabilities, {"principal": user})
        self.world.frameworks.append(framework)
        framework.subscribe()
        self.settle()
        return framework

    def counts(self, *jobs):
        """How many tasks of each are running."""
        return [len(self.running(job)) for job in jobs]

    def losers(self):
        """The job of each task that has been preempted, in rising order."""
        return sorted(int(task.partition(".")[0]) for task in self.world.preempted())

    def asked(self):
        return [part.name for work in self.world.preemptor.notices for part in work.parts]

    def flag_idle(self, job):
        queue = self.world.cluster.frameworks[self.queue.meta.framework_id]
        for task_id in self.running(job):
            self.world.preemptor.workload.set_idle(queue.tasks[task_id].part, True)
