"""Reading the options of a submission that name other jobs, and checking them together."""

import graphlib
from itertools import islice
from typing import Any

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.model import dependents
from runrig._internal.queue.core.model.index_set import IndexSet
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import Reference
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import lookup
from runrig._internal.queue.core.spec.building import BadOption

MAX_DEPENDENCIES = 10_000
MAX_SOURCES = 100
# The options, each a field of `JobSpec` too, and how many jobs each may name.
_OPTIONS = {
    "after": MAX_DEPENDENCIES,
    "after_any": MAX_DEPENDENCIES,
    "after_fail": MAX_DEPENDENCIES,
    "after_each": MAX_SOURCES,
    "results_of": MAX_SOURCES,
}
_MOST_RANGES_SHOWN = 4


def resolved(
    queue: QueueState, given: Spec, requester: lookup.Requester, ids: dict[str, int]
) -> dict[str, Any]:
    """Return the spec's fields for these options. `ids` has the submission's jobs, by name."""
    named = {option: names for option in _OPTIONS if (names := getattr(given, option))}
    # A job on its own may follow an earlier one of the same name, so that name is not its own.
    if named and len(ids) == 1 and given.name and lookup.has_name(queue, given.name, requester):
        ids = {}
    fields = {}
    for option, names in named.items():
        if len(names) > _OPTIONS[option]:
            raise BadOption(option, f"{option}: name at most {_OPTIONS[option]:,} jobs")
        found = (_reference(queue, option, str(name), requester, ids) for name in names)
        fields[option] = tuple(dict.fromkeys(found))
    needed = {*fields.get("after", ()), *fields.get("after_each", ())}
    if both := needed.intersection(fields.get("after_fail", ())):
        text = dependents.text_of(both.pop())
        raise BadOption("after_fail", f"after_fail: {text} cannot both succeed and fail")
    return fields


def _reference(
    queue: QueueState, option: str, name: str, requester: lookup.Requester, ids: dict[str, int]
) -> Reference:
    """Return what one name means. The submission's own jobs come first."""
    whole, index = (name, None) if name in ids else lookup.split_index(name)
    if whole in ids:
        job_id = ids[whole]
    else:
        try:
            job, index = lookup.find_in_full(queue, name, requester)
        except Refusal as refusal:
            raise BadOption(option, f"{option}: {refusal}") from None
        job_id = job.id
    if index is not None and option == "after_each":
        raise BadOption(option, f"after_each names a whole job; for one task, use after {name}")
    return job_id if index is None else (job_id, index)


def sources(queue: QueueState, job: Job, new: dict[int, Job]) -> list[Job]:
    """Return the jobs whose results a new job reads. `new` has its submission's jobs, by id."""
    ids = dependents.sources_of(job.spec)
    return list(filter(None, (new.get(each) or history.find_job(queue, each) for each in ids)))


def check_indexes(queue: QueueState, job: Job, new: dict[int, Job]) -> None:
    """Refuse a job that names tasks which do not exist. `new` has its submission's jobs, by id."""
    for option in _OPTIONS:
        for job_id, index in map(dependents.split, getattr(job.spec, option)):
            if index is not None and job_id in new and new[job_id].state_of(index) is None:
                raise BadOption(option, f"{option}: {new[job_id].spec.name!r} has no task {index}")
    for job_id in job.spec.after_each:
        followed = new.get(job_id) or history.find_job(queue, job_id)
        assert followed
        name = repr(followed.spec.name) if job_id in new else f"job {job_id} ({followed.spec.name})"
        if problem := _mismatch(job, followed, name):
            raise BadOption("after_each", f"after_each: {problem}")


def _mismatch(job: Job, followed: Job, name: str) -> str | None:
    """Return why a job cannot follow another, which is called `name`, if it cannot."""
    if job.spec.shape.nodes:
        return "a gang's tasks all start at once; use after or results_of"
    if followed.spec.service:
        return f"{name} is a service, whose tasks never succeed"
    ours, theirs = job.all_indexes(), followed.all_indexes()
    if ours.edges == theirs.edges:
        return None
    if not job.spec.is_array:
        remedy = "give the same array or each, or use results_of for one task that reads them all"
        difference = f"this job has only the index 0 and {name} has {_text(theirs)}"
        return f"the indexes must match, but {difference}; {remedy}"
    extras = (("this job", ours - theirs), ("that one", theirs - ours))
    differences = " and ".join(f"only {owner} has {_text(only)}" for owner, only in extras if only)
    return f"the indexes must match those of {name}, {_text(theirs)}, but {differences}"


def _text(indexes: IndexSet) -> str:
    """Return the first few runs of a set, as `array` takes them."""
    spans = list(islice(indexes.spans(), _MOST_RANGES_SHOWN + 1))
    words = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    return ",".join(words[:_MOST_RANGES_SHOWN] + ["..."] * (len(words) > _MOST_RANGES_SHOWN))


def check_for_cycles(jobs: list[Job]) -> None:
    """Refuse a submission's jobs if they run after one another in a ring."""
    try:
        graphlib.TopologicalSorter({j.id: dependents.named_by(j.spec) for j in jobs}).prepare()
    except graphlib.CycleError as error:
        cycle = [jobs[job_id - jobs[0].id] for job_id in reversed(error.args[1])]
        names = " after ".join(repr(job.spec.name) for job in cycle)
        option = next(
            option
            for option in _OPTIONS
            if cycle[1].id in dependents.ids_of(getattr(cycle[0].spec, option))
        )
        refusal = BadOption(option, f"the dependencies form a cycle: {names}")
        refusal.position = cycle[0].id - jobs[0].id
        raise refusal from None
