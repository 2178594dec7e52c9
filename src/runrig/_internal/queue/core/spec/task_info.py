"""What an agent is told to run for one attempt."""

import posixpath
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from runrig._internal.auth import task_tokens, task_variables
from runrig._internal.jobs import environment, job_layout, placeholders, threads
from runrig._internal.jobs.constants import UPLOAD_ROOT
from runrig._internal.queue.core.model.job import GangHost, Job, Run
from runrig._internal.queue.core.model.records import JobSpec, Paths
from runrig._internal.queue.core.spec import inputs, sweeps
from runrig.wire import mesos

_CHECK_GRACE_SECONDS = 30
_Variable = mesos.Environment.Variable
_OUT = _Variable("RUNRIG_OUT", value=job_layout.RESULTS, sandbox_directory=True)
_TMPDIR = _Variable("TMPDIR", value=job_layout.TEMPORARY, sandbox_directory=True)
_UNBUFFERED = _Variable("PYTHONUNBUFFERED", value="1")  # Or a kill would lose what was printed.


def task_info(
    run: Run, resources: tuple[mesos.Resource, ...], gang: Sequence[GangHost], task_key: bytes
) -> mesos.TaskInfo:
    """Return the TaskInfo for an attempt. `gang` has the agent of each rank."""
    job, index, attempt = run
    spec = job.spec
    arguments, variables = sweeps.arguments_for(spec, index)
    variables |= _variables(run) | (_gang_variables(run, gang) if spec.shape.nodes else {})
    cpus, gpus = attempt.amounts.cpus / 1000, attempt.amounts.gpus // 1000
    variables |= threads.variables(arguments, spec.script, variables | spec.env, cpus, gpus)
    claims = task_tokens.TaskClaims(run.task_id, attempt.framework_id, attempt.agent_id, spec.user)
    command = mesos.CommandInfo(
        environment=_environment(spec, variables, task_tokens.issue(task_key, claims)),
        shell=False,
        value=arguments[0],
        arguments=arguments,
        user=spec.user,
        working_directory=working_directory(spec),
    )
    return mesos.TaskInfo(
        f"{spec.name}.{index}" if spec.is_array or spec.shape.nodes else spec.name,
        mesos.TaskID(run.task_id),
        mesos.AgentID(attempt.agent_id),
        tuple(_mounted(spec, each) for each in resources) if spec.shape.volumes else resources,
        command=command,
        container=_container(spec, job.image),
        health_check=_health_check(spec, attempt.ports[0]) if spec.check else None,
        max_completion_time=wire_duration(attempt.seconds),
        priority=spec.priority,
        notice_signal=spec.notice,
        gang_id=f"{job.id}.{attempt.number}" if spec.shape.nodes > 1 else None,
        report_peak_memory=True,
        quiet_start=not (spec.tty or spec.stdin),  # Those are attached on the word that it runs.
        job=_job_info(run),
    )


def output_paths(job: Job, index: int, attempt: int) -> Paths | None:
    """Return the paths of stdout, stderr and the results, if any goes to the user's own files."""
    spec = job.spec
    if not (spec.output or spec.error or spec.results):
        return None
    name = spec.name.replace("/", "_") if spec.name.strip(".") else "_"
    filling = {"job": str(job.id), "name": name, "index": str(index), "attempt": str(attempt)}
    output, error, results = (
        placeholders.fill_path(pattern, filling) if pattern else None
        for pattern in (spec.output, spec.error or spec.output, spec.results)
    )
    return output, error, results and posixpath.join(results, str(index))


def _job_info(run: Run) -> mesos.JobInfo:
    """Return what the agent must know of a job's task beyond Mesos's own fields."""
    spec = run.job.spec
    output, error, results = run.attempt.paths or (None, None, None)
    hosts_rendezvous = spec.shape.nodes and run.rank == 0 and "MASTER_PORT" not in spec.env
    return mesos.JobInfo(
        run.job.key,
        is_service=spec.service or None,
        pausable=not spec.shape.volumes or None,  # With a volume it can run nowhere else.
        notice_lead=wire_duration(spec.notice_lead),
        script=spec.script,
        stdin=spec.stdin or None,
        umask=spec.umask,
        stack_limit=spec.stack_limit,
        stdout_path=output,
        stderr_path=error,
        results_path=results,
        upload=spec.send,
        inputs=inputs.of_task(spec, run.rank),
        rendezvous_port=run.attempt.ports[-1] if hosts_rendezvous else None,
        priority_by_operator=bool(spec.priority and spec.priority_by_operator) or None,
    )


def wire_duration(seconds: float | None) -> mesos.DurationInfo | None:
    return mesos.DurationInfo(min(round(seconds * 1e9), 2**63 - 1)) if seconds else None


def working_directory(spec: JobSpec) -> str | None:
    """Return where a job's tasks start.

    None is the sandbox, which is also where a relative volume or mount appears.
    """
    if spec.send:
        return posixpath.normpath(f"{UPLOAD_ROOT}/{spec.cwd or '.'}")
    places = [each.path for each in spec.shape.volumes] + [each.path for each in spec.mounts]
    in_sandbox = spec.image or not all(path.startswith("/") for path in places)
    return spec.cwd or (None if in_sandbox else spec.directory)


def _container_path(spec: JobSpec, path: str) -> str:
    """Return where a volume or a mount goes. A relative path lies in the copy of any upload."""
    return posixpath.join(UPLOAD_ROOT, path) if spec.send else path


def _mounted(spec: JobSpec, resource: mesos.Resource) -> mesos.Resource:
    """Return the resource, which if it is a persistent volume is given its path in the task."""
    if not (resource.disk and (stored := resource.disk.persistence)):
        return resource
    path = next(volume.path for volume in spec.shape.volumes if volume.name == stored.id)
    place = mesos.Volume(mode="RW", container_path=_container_path(spec, path))
    return replace(resource, disk=replace(resource.disk, volume=place))


def _variables(run: Run) -> dict[str, str]:
    spec, attempt = run.job.spec, run.attempt
    cpus = attempt.amounts.cpus / 1000
    variables = {
        "RUNRIG_JOB": str(run.job.id),
        "RUNRIG_ATTEMPT": str(attempt.number),
        "RUNRIG_CPUS": f"{cpus:g}",
    }
    if not attempt.amounts.gpus:  # Otherwise the agent names the devices.
        variables["CUDA_VISIBLE_DEVICES"] = ""
    ports = zip(spec.ports, attempt.ports, strict=False)
    return variables | {environment.port_variable(name): str(port) for name, port in ports}


def _gang_variables(run: Run, gang: Sequence[GangHost]) -> dict[str, str]:
    """Return the variables by which a gang's ranks, and torchrun, find one another."""
    address, port = gang[0].address, str(run.attempt.ports[-1])
    return {
        "RUNRIG_HOSTS": ",".join(each.host for each in gang),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "PET_NNODES": str(len(gang)),
        "PET_NODE_RANK": str(run.rank),
        "PET_NPROC_PER_NODE": str(run.attempt.amounts.gpus // 1000 or 1),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
    }


def _environment(spec: JobSpec, variables: dict[str, str], token: str) -> mesos.Environment:
    """Return a task's environment. Ours override what was carried, and `--env` all but the token.

    That and the owner's values go as secrets, which no state shows.
    """
    carried = {
        name: value
        for name, value in spec.inherited.items()
        if not spec.image or environment.suits_an_image(name)
    }
    ours = (_Variable(name, value=value) for name, value in variables.items())
    places = (_TMPDIR,) if spec.results else (_OUT, _TMPDIR)
    ranked = (
        _UNBUFFERED,
        *_secrets(carried),
        *places,
        *ours,
        *_secrets(spec.env | {task_variables.TOKEN: token}),
    )
    return mesos.Environment(tuple({each.name: each for each in ranked}.values()))


def _secrets(variables: dict[str, str]) -> Iterator[mesos.Environment.Variable]:
    for name, value in variables.items():
        secret = mesos.Secret("VALUE", value=mesos.Secret.Value(value.encode()))
        yield _Variable(name, "SECRET", secret=secret)


def _container(spec: JobSpec, name: str | None) -> mesos.ContainerInfo | None:
    if not (spec.image or spec.mounts or spec.tty):
        return None
    image = mesos.Image("DOCKER", docker=mesos.Image.Docker(name)) if name else None
    mounts = tuple(
        mesos.Volume(
            mode="RO" if mount.read_only else "RW",
            container_path=_container_path(spec, mount.path),
            host_path=mount.host_path,
        )
        for mount in spec.mounts
    )
    size = mesos.TTYInfo.WindowSize(*spec.tty) if isinstance(spec.tty, tuple) else None
    return mesos.ContainerInfo(
        "MESOS",
        mounts,
        mesos=mesos.ContainerInfo.MesosInfo(image) if image else None,
        tty_info=mesos.TTYInfo(size) if spec.tty else None,
    )


def _health_check(spec: JobSpec, port: int) -> mesos.HealthCheck:
    """Return a service's check. Failures count from the first success, or the grace's end."""
    return mesos.HealthCheck(
        delay_seconds=0,
        interval_seconds=1,
        timeout_seconds=5,
        consecutive_failures=3,
        grace_period_seconds=spec.check_grace or _CHECK_GRACE_SECONDS,
        type="HTTP",
        http=mesos.HealthCheck.HTTPCheckInfo(port, path=spec.check),
    )
