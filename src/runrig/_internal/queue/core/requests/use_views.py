"""What jobs and attempts really use, as the API shows it."""

from runrig._internal.jobs import api
from runrig._internal.queue.core.model.job import Job, Run
from runrig.wire import mesos


def job_use(job: Job) -> api.Use | None:
    """Return the sum over the job's running tasks that have been measured."""
    if not job.use:
        return None
    amounts = job.use.amounts
    return _rounded(
        amounts.get("cpus"), amounts.get("mem"), job.use.gpu_utilization, amounts.get("gpu_mem")
    )


def attempt_use(run: Run) -> api.Use | None:
    """Return an attempt's latest figures, or once it has ended those of its whole run."""
    attempt, use = run.attempt, run.attempt.use
    if use is None:
        return None
    if attempt.ended_at is None:
        return _rounded(use.cpus, use.mem, use.gpu_utilization, use.gpu_mem, use.cpu_seconds)
    seconds = attempt.ended_at - (attempt.started_at or attempt.launched_at)
    return _rounded(
        _ratio(use.cpu_seconds, seconds),
        attempt.peak_memory / 2**20 if attempt.peak_memory else None,
        _ratio(use.gpu_seconds, (use.measured_gpu_seconds or 0) / 100),
        use.peak_gpu_mem,
        use.cpu_seconds,
    )


def job_idle_gpus(job: Job) -> api.IdleGpus | None:
    """Return the flags of the job's tasks as one."""
    return _merged(list(job.idle_gpus.values())) if job.idle_gpus else None


def attempt_idle_gpus(run: Run) -> api.IdleGpus | None:
    flag = run.job.idle_gpus.get(run.rank) if run.attempt.ended_at is None else None
    return _merged([flag]) if flag else None


def _merged(flags: list[mesos.IdleGpus]) -> api.IdleGpus:
    return api.IdleGpus(
        tasks=len(flags),
        since=min(flag.since for flag in flags),
        ends_at=min((flag.ends_at for flag in flags if flag.ends_at), default=None),
    )


def _ratio(total: float | None, seconds: float) -> float | None:
    return total / seconds if total is not None and seconds > 0 else None


def _rounded(
    cpus: float | None,
    mem: float | None,
    gpu_utilization: float | None,
    gpu_mem: float | None,
    cpu_seconds: float | None = None,
) -> api.Use:
    return api.Use(
        cpus=cpus and round(cpus, 3),
        mem_mb=mem and round(mem, 1),
        gpu_utilization=gpu_utilization and round(gpu_utilization, 1),
        gpu_mem_mb=gpu_mem and round(gpu_mem, 1),
        cpu_seconds=cpu_seconds and round(cpu_seconds, 3),
    )
