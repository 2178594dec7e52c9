"""An agent's core with one task of a job."""

from msgspec.structs import replace

from runrig._internal.agent.core import effects, events
from runrig._internal.net.link import messages
from runrig.wire import mesos
from tests.agent.rig import FRAMEWORK_ID, task_info
from tests.agent.test_recovery_core import DurableRig

LEASE_SECONDS = 60.0
LONE, SEVERAL = ("a:5050",), ("a:5050", "b:5050")


def exit_code(code):
    return code << 8


def _duration(seconds):
    return None if seconds is None else mesos.DurationInfo(int(seconds * 1e9))


def job_task(limit=None, notice=None, lead=None, **fields):
    return replace(
        task_info("1.0.1", **fields),
        job=mesos.JobInfo("1-ab", pausable=True, notice_lead=_duration(lead)),
        max_completion_time=_duration(limit),
        notice_signal=notice,
        quiet_start=True,
    )


class JobRig(DurableRig):
    """Its store never fails. Statuses gather in `seen`, and are acknowledged with `resumes`."""

    container, resumes = None, False

    def __init__(self, **options):
        self.seen = []
        super().__init__(**options)

    def statuses(self):
        updates = self.take(messages.StatusUpdate)
        for status in (update.status for update in updates):
            if status not in self.seen:
                self.seen.append(status)
            task_id = status.task_id.value
            self.feed(messages.Acknowledge(FRAMEWORK_ID, task_id, status.uuid, self.resumes))
        return [update.status for update in updates]

    def tell(self, *happenings):
        self.feed(*happenings)
        self.settle()

    def pass_time(self, seconds):
        end = self.now + seconds
        while self.core.next_deadline() <= end:
            self.wait(max(self.core.next_deadline() - self.now, 0))
            self.settle()
        self.now = end

    def starting(self, **fields):
        self.tell(messages.LaunchTasks(self.framework, (job_task(**fields),)))
        (self.order,) = self.take(effects.StartProcess)
        self.container = self.order.container_id
        return self

    def running(self, **fields):
        self.starting(**fields).tell(self.alive())
        self.pass_time(1)
        return self

    def alive(self):
        return events.ProcessStarted(self.container, 100)

    def ended(self, wait_status, **fields):
        fields = {"exited_at": self.epoch + self.now} | fields
        return events.ProcessEnded(self.container, wait_status, **fields)

    def end(self, wait_status, **fields):
        self.tell(self.ended(wait_status, **fields))
        return self.last_outcome()

    def last_outcome(self):
        return self.seen[-1].state, self.seen[-1].reason

    def restarted(self, *reports, after=0):
        epoch = self.epoch + self.now + after
        again = JobRig(store=self.store, reports=reports, epoch=epoch, seed=self.seed + 1)
        again.container = self.container
        again.settle()
        return again

    def hear(self, masters=LONE, age=0):
        self.tell(messages.LeaseRenewal(self.now - age, LEASE_SECONDS, masters))

    def notices(self):
        return [effect.number for effect in self.take(effects.NotifyProcesses)]
