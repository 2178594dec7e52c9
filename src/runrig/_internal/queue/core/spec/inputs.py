"""Which results a job's tasks find in `$RUNRIG_IN`, and where in it.

The jobs that `after_each` and `results_of` name are its sources. One source fills `$RUNRIG_IN`
itself, and several get a directory each. A task's agent is told only which tasks to read, so the
launch is small however many those are.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode
from runrig._internal.queue.core.model import dependents
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import JobSpec
from runrig._internal.queue.core.spec.building import BadOption
from runrig.wire import mesos

_LONGEST_NAME_BYTES = 255


def with_sources(spec: JobSpec, sources: Sequence[Job]) -> JobSpec:
    """Return a new job's spec with its sources' directories, or refuse a source of another user.

    The directories are stored, so that renaming a source does not move what the command reads.
    """
    for source in sources:
        if source.spec.user != spec.user:
            option = "after_each" if source.id in spec.after_each else "results_of"
            raise BadOption(
                option,
                f"{option}: job {source.id} belongs to {source.spec.user!r}, and a task can read"
                " only its own user's results; to wait for that job, use after",
                ErrorCode.FORBIDDEN,
            )
    if len(sources) < 2:
        return spec
    taken = Counter(name for source in sources for name in {source.spec.name, str(source.id)})
    directories = {}
    for source in sources:
        is_usable = taken[name := source.spec.name] == 1 and _is_file_name(name)
        directories[source.id] = name if is_usable else str(source.id)
    return replace(spec, input_directories=directories)


def of_task(spec: JobSpec, index: int) -> tuple[mesos.JobInput, ...]:
    """Return what the agent is to copy for one task. No results are in it twice."""
    if not spec.has_inputs:
        return ()
    by_index = dependents.ids_of(spec.results_of)
    named = dict.fromkeys((*spec.results_of, *((job_id, index) for job_id in spec.after_each)))
    inputs = []
    for reference in named:
        job_id, task = dependents.split(reference)
        if task is None or job_id not in named:
            directory = spec.input_directories.get(job_id)
            tasks = dependents.text_of(reference)
            inputs.append(mesos.JobInput(tasks, directory, job_id in by_index or None))
    return tuple(inputs)


def _is_file_name(name: str) -> bool:
    return "/" not in name and name not in (".", "..") and len(name.encode()) <= _LONGEST_NAME_BYTES
