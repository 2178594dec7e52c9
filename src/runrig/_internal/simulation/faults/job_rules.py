"""What must hold of the tasks of jobs, judged by what their processes really did.

A task that was told to stop is no success unless it says that it is done. A success stands. No
task runs twice at once, and none is paused or given up without need.
"""

from collections import defaultdict

from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.simulation.faults.checker import require
from runrig._internal.simulation.faults.machine import Machine
from runrig._internal.simulation.faults.masters import MasterGroup
from runrig._internal.simulation.faults.oracle import Oracle, TaskFacts
from runrig.wire import mesos
from runrig.wire.scheduler import Call


def task_of(attempt_id: str) -> str:
    """Return JOB.INDEX of an attempt's id, which is JOB.INDEX.ATTEMPT."""
    return attempt_id.rpartition(".")[0]


class JobRules:
    """Checks each start and each pause of a job's process, on every machine."""

    def __init__(self, masters: MasterGroup, machines: list[Machine], oracle: Oracle) -> None:
        self._masters = masters
        self._machines = {machine.host: machine for machine in machines}
        self._oracle = oracle
        self._attempts: defaultdict[str, dict[str, TaskFacts]] = defaultdict(
            dict
        )  # Those that ran.
        for machine in machines:
            machine.supervisor.run_watchers.append(self._check_run)
            machine.supervisor.on_lapse = self._check_pause

    def _check_run(self, name: str) -> None:
        attempts = self._attempts[task_of(name)]
        attempts[name] = facts = self._oracle.tasks[name]
        for other, earlier in attempts.items():
            if earlier is not facts:
                require(
                    not facts.is_once_only, f"{name} was started after {other}, with --no-requeue"
                )
                is_busy = earlier.is_running and not earlier.is_paused
                require(
                    not is_busy or self._may_overlap(earlier) or self._may_overlap(facts),
                    f"the attempts {other} and {name} run at once",
                )

    def _may_overlap(self, facts: TaskFacts) -> bool:
        """Return whether the attempt may run beside another.

        An agent cannot tell a lone master that is out of reach from one that is down.
        """
        if ("gone", facts.agent_id) in self._oracle.settings:
            return True
        network = self._machines[facts.host].network
        return self._masters.is_lone and network.disturbed_until(facts.host) >= facts.started_at

    def _check_pause(self, name: str) -> None:
        masters, machine = self._masters, self._machines[self._oracle.tasks[name].host]
        incarnation, lease = machine.agent.incarnation, masters.config.lease_seconds
        began = incarnation.clock.now - lease
        is_served = masters.is_lone or machine.network.cut_until[machine.host] < began
        if incarnation.awake_since < began and is_served:
            require(
                masters.vacant_since > began + lease / 2,
                f"{name} was paused in an outage of"
                f" {'its lone master' if masters.is_lone else 'ZooKeeper'}",
            )


class QueueRules:
    """Checks one incarnation's calls against what it has heard, which may die with it."""

    def __init__(self, queue: QueueState, oracle: Oracle) -> None:
        self._queue = queue
        self._oracle = oracle
        self._last_attempts: dict[str, int] = {}  # Of each task, when its success was heard.
        self._to_resume: set[bytes] = set()  # The uuids of statuses that say `paused`.

    def note_status(self, status: mesos.TaskStatus) -> None:
        """Check and remember a status, before the queue acts on it."""
        name = status.task_id.value
        facts = self._oracle.tasks[name]
        facts.heard.append(status)
        is_success = status.state == "TASK_FINISHED"
        require(
            not is_success or facts.outcome == "TASK_FINISHED",
            f"{name} is reported as a success, though it had failed or been told to stop",
        )
        if not (is_success or status.paused):
            return
        job_id, index, number = map(int, name.split("."))
        job = history.find_job(self._queue, job_id)
        task = history.find_task(self._queue, job, index) if job else None
        if not job or not task or job.spec.shape.nodes:
            return
        last = task.attempts[-1]
        if is_success:
            self._last_attempts.setdefault(task_of(name), last.number)
        elif status.uuid and last.number == number and not last.stop:
            is_wanted = task.state in ("waiting", "running") and last.outcome in (None, "lost")
            if is_wanted and facts.is_paused and not facts.was_told_to_end:
                self._to_resume.add(status.uuid)

    def check_call(self, call: Call) -> None:
        """Check that a call resumes what it should, and launches nothing that it should not."""
        if (receipt := call.acknowledge) and receipt.uuid in self._to_resume:
            self._to_resume.remove(receipt.uuid)
            name = receipt.task_id.value
            require(receipt.resume, f"{name} is not resumed, though nothing has replaced it")
        operations = call.accept.operations if call.accept else ()
        for info in (info for each in operations if each.launch for info in each.launch.task_infos):
            task, _, number = info.task_id.value.rpartition(".")
            require(
                int(number) <= self._last_attempts.get(task, int(number)),
                f"{info.task_id.value} is launched, though the queue knows that it has succeeded",
            )
            if run := self._queue.runs.get(info.task_id.value):
                self._check_deferrals(run)

    def _check_deferrals(self, run: Run) -> None:
        deferrals = self._oracle.deferrals
        for each in (*deferrals[run.job.id], *deferrals[run.job.spec.key or ""]):
            require(
                not each.since < run.attempt.launched_at < each.until,
                f"{run.task_id} is launched while its job is {each.reason}",
            )
