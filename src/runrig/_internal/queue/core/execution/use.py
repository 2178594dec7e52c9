"""Keeping what running attempts really use, as the master passes it on.

It is never a reason to store anything, since the next report tells it again. An attempt's final
totals come in its last status, and are stored with its end.
"""

from runrig._internal.queue.core.model.job import Run
from runrig._internal.queue.core.model.messages import UseChanged
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.resources.use import UseSum


def on_changed(queue: QueueState, changed: UseChanged) -> None:
    for task_id, (use, flag) in changed.tasks.items():
        if (run := queue.runs.get(task_id)) is None:
            continue
        job, index, attempt = run
        is_news = flag != job.idle_gpus.get(index)
        forget(run)
        attempt.use = job.live_use[index] = use
        job.use = job.use or UseSum()
        job.use.add(use, attempt.amounts.gpus // 1000)
        if flag:
            job.idle_gpus[index] = flag
        if is_news:
            queue.publish(job, index, job.tasks[index])


def forget(run: Run) -> None:
    """Take an attempt's figures out of its job's. The attempt keeps them."""
    job, index, attempt = run
    if job.use is not None and (use := job.live_use.pop(index, None)):
        job.use.add(use, attempt.amounts.gpus // 1000, -1)
        job.idle_gpus.pop(index, None)
