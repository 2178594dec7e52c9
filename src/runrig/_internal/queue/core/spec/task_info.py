"""What an agent is told to run for one attempt."""

import posixpath
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from runrig._internal.jobs import environment, job_layout, placeholders, threads
from runrig._internal.jobs.constants import UPLOAD_ROOT
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.records import JobSpec, Paths
from runrig._internal.queue.core.scheduling.pool import Pool
from runrig._internal.queue.core.spec import sweeps
from runrig.wire import mesos

_Variable = mesos.Environment.Variable
_OUT = _Variable("RUNRIG_OUT", value=job_layout.RESULTS, sandbox_directory=True)
_TMPDIR = _Variable("TMPDIR", value=job_layout.TEMPORARY, sandbox_directory=True)
_UNBUFFERED = _Variable("PYTHONUNBUFFERED", value="1")  # Or a kill would lose what was printed.


def task_info(
    run: Run, resources: tuple[mesos.Resource, ...], gang: Sequence[Pool]
) -> mesos.TaskInfo:
    job, index, attempt = run
    plan = job.spec
    arguments, variables = sweeps.arguments_for(plan, index)
    variables |= _variables(run) | (_gang_variables(run, gang) if plan.shape.nodes else {})
    cpus, gpus = attempt.amounts.cpus / 1000, attempt.amounts.gpus // 1000
    variables |= threads.variables(arguments, plan.script, variables | plan.env, cpus, gpus)
    command = mesos.CommandInfo(
        environment=_environment(plan, variables),
        shell=False,
        value=arguments[0],
        arguments=arguments,
        user=plan.user,
        working_directory=working_directory(plan),
    )
    return mesos.TaskInfo(
        f"{plan.name}.{index}" if plan.is_array or plan.shape.nodes else plan.name,
        mesos.TaskID(run.task_id),
        mesos.AgentID(attempt.agent_id),
        tuple(_mounted(plan, each) for each in resources) if plan.shape.volumes else resources,
        command=command,
        container=_container(plan, job.image),
        health_check=_health_check(plan.check, attempt.ports[0]) if plan.check else None,
        max_completion_time=_duration(plan.seconds),
        priority=plan.priority,
        notice_signal=plan.notice,
        gang_id=f"{job.id}.{attempt.number}" if plan.shape.nodes > 1 else None,
        report_peak_memory=True,
        quiet_start=not (plan.tty or plan.stdin),  # Those are attached on the word that it runs.
        job=_job_info(run),
    )


def output_paths(job: Job, index: int, attempt: int) -> Paths | None:
    """Those of stdout, stderr and the results, if any of them goes to the user's own files."""
    plan = job.spec
    if not (plan.output or plan.error or plan.results):
        return None
    name = plan.name.replace("/", "_") if plan.name.strip(".") else "_"
    filling = {"job": str(job.id), "name": name, "index": str(index), "attempt": str(attempt)}
    output, error, results = (
        placeholders.fill_path(pattern, filling) if pattern else None
        for pattern in (plan.output, plan.error or plan.output, plan.results)
    )
    return output, error, results and posixpath.join(results, str(index))


def _job_info(run: Run) -> mesos.JobInfo:
    plan = run.job.spec
    output, error, results = run.attempt.paths or (None, None, None)
    return mesos.JobInfo(
        run.job.key,
        is_service=plan.service or None,
        pausable=not plan.shape.volumes or None,  # With a volume it can run nowhere else.
        notice_lead=_duration(plan.notice_lead),
        script=plan.script,
        stdin=plan.stdin or None,
        umask=plan.umask,
        stack_limit=plan.stack_limit,
        stdout_path=output,
        stderr_path=error,
        results_path=results,
        upload=plan.send,
    )


def _duration(seconds: float | None) -> mesos.DurationInfo | None:
    return mesos.DurationInfo(min(round(seconds * 1e9), 2**63 - 1)) if seconds else None


def working_directory(plan: JobSpec) -> str | None:
    """None is the sandbox, which is also where a relative volume or mount appears."""
    if plan.send:
        return posixpath.normpath(f"{UPLOAD_ROOT}/{plan.cwd or '.'}")
    places = [each.path for each in plan.shape.volumes] + [each.path for each in plan.mounts]
    in_sandbox = plan.image or not all(path.startswith("/") for path in places)
    return plan.cwd or (None if in_sandbox else plan.directory)


def _place(plan: JobSpec, path: str) -> str:
    """A relative path lies in the copy of what was sent, if there is one."""
    return posixpath.join(UPLOAD_ROOT, path) if plan.send else path


def _mounted(plan: JobSpec, resource: mesos.Resource) -> mesos.Resource:
    if not (resource.disk and (stored := resource.disk.persistence)):
        return resource
    path = next(volume.path for volume in plan.shape.volumes if volume.name == stored.id)
    place = mesos.Volume(mode="RW", container_path=_place(plan, path))
    return replace(resource, disk=replace(resource.disk, volume=place))


def _variables(run: Run) -> dict[str, str]:
    plan, attempt = run.job.spec, run.attempt
    cpus = attempt.amounts.cpus / 1000
    variables = {
        "RUNRIG_JOB": str(run.job.id),
        "RUNRIG_ATTEMPT": str(attempt.number),
        "RUNRIG_CPUS": f"{cpus:g}",
    }
    if not attempt.amounts.gpus:  # Otherwise the agent names the devices.
        variables["CUDA_VISIBLE_DEVICES"] = ""
    ports = zip(plan.ports, attempt.ports, strict=False)
    return variables | {environment.port_variable(name): str(port) for name, port in ports}


def _gang_variables(run: Run, gang: Sequence[Pool]) -> dict[str, str]:
    address, port = gang[0].address, str(run.attempt.ports[-1])
    return {
        "RUNRIG_HOSTS": ",".join(pool.host for pool in gang),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "PET_NNODES": str(len(gang)),
        "PET_NODE_RANK": str(run.rank),
        "PET_NPROC_PER_NODE": str(run.attempt.amounts.gpus // 1000 or 1),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
    }


def _environment(plan: JobSpec, variables: dict[str, str]) -> mesos.Environment:
    """Ours override those that were carried, and `--env` overrides all.

    The owner's values go as secrets, which no state shows.
    """
    carried = {
        name: value
        for name, value in plan.inherited.items()
        if not plan.image or environment.suits_an_image(name)
    }
    ours = (_Variable(name, value=value) for name, value in variables.items())
    places = (_TMPDIR,) if plan.results else (_OUT, _TMPDIR)
    ranked = (_UNBUFFERED, *_secrets(carried), *places, *ours, *_secrets(plan.env))
    return mesos.Environment(tuple({each.name: each for each in ranked}.values()))


def _secrets(variables: dict[str, str]) -> Iterator[mesos.Environment.Variable]:
    for name, value in variables.items():
        secret = mesos.Secret("VALUE", value=mesos.Secret.Value(value.encode()))
        yield _Variable(name, "SECRET", secret=secret)


def _container(plan: JobSpec, name: str | None) -> mesos.ContainerInfo | None:
    if not (plan.image or plan.mounts or plan.tty):
        return None
    image = mesos.Image("DOCKER", docker=mesos.Image.Docker(name)) if name else None
    mounts = tuple(
        mesos.Volume(
            mode="RO" if mount.read_only else "RW",
            container_path=_place(plan, mount.path),
            host_path=mount.host_path,
        )
        for mount in plan.mounts
    )
    size = mesos.TTYInfo.WindowSize(*plan.tty) if isinstance(plan.tty, tuple) else None
    return mesos.ContainerInfo(
        "MESOS",
        mounts,
        mesos=mesos.ContainerInfo.MesosInfo(image) if image else None,
        tty_info=mesos.TTYInfo(size) if plan.tty else None,
    )


def _health_check(path: str, port: int) -> mesos.HealthCheck:
    """Failures count from the first success, or from the end of the grace period."""
    return mesos.HealthCheck(
        delay_seconds=0,
        interval_seconds=1,
        timeout_seconds=5,
        consecutive_failures=3,
        grace_period_seconds=30,
        type="HTTP",
        http=mesos.HealthCheck.HTTPCheckInfo(port, path=path),
    )
