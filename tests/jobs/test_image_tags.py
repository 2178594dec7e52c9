"""A job's image tag is resolved once, and all its attempts run that digest."""

import pytest

from runrig._internal.jobs.agent_api import ImageResolution
from runrig._internal.queue.core import audit
from runrig._internal.queue.core.execution import image_digests
from tests.jobs.rig import Rig

ONE, TWO = (f"sha256:{digit * 64}" for digit in "12")
AGENT = "cpus:2;mem:1024"
MISSING = ImageResolution("refused", cause="Cannot pull the image app: manifest unknown")
DOWN = ImageResolution("unreachable", cause="Cannot pull the image app: connection refused")


def rig_with(count):
    rig = Rig(*[AGENT] * count)
    rig.asked, rig.answers = [], [ImageResolution("found", ONE)]

    def resolve(agent, image):
        """Each agent has its own answer, or else the last."""
        position = list(rig.queue.inventory.agents).index(agent.id)
        rig.asked.append(position)
        return rig.answers[min(position, len(rig.answers) - 1)]

    rig.resolve = resolve
    return rig


@pytest.fixture
def rig():
    yield (rig := rig_with(2))
    audit.check(rig.queue)


def images(rig, job):
    return [info.container.mesos.image.docker.name for info in rig.launched(job)]


def test_tasks_retries_and_restarts_keep_the_digest_and_a_new_job_gets_the_new_one(rig):
    old = rig.submit(image="app:1", array="1-2", parallel=1, retries=1)
    rig.answers = [ImageResolution("found", TWO)]
    rig.exit(rig.running(old)[0], 1)
    rig.restart_master()
    rig.advance(5)
    rig.finish(old)
    gang = rig.submit(image="app:1", nodes=2)
    assert images(rig, old) == [f"app:1@{ONE}"] * 3
    assert images(rig, gang) == [f"app:1@{TWO}"] * 2
    assert (rig.job(old).image, rig.job(old).image_digest, rig.asked) == ("app:1", ONE, [0, 0])


def test_no_task_starts_until_the_digest_is_stored(rig):
    def break_the_disk(agent, image):
        rig.disk_failure = "full"
        return ImageResolution("found", ONE)

    resolve, rig.resolve = rig.resolve, break_the_disk
    job = rig.submit(image="app")
    rig.advance(3)
    assert not rig.launched()
    rig.resolve, rig.answers, rig.disk_failure = resolve, [ImageResolution("found", TWO)], None
    rig.restart()
    rig.advance(3)
    assert images(rig, job) == [f"app@{TWO}"]


def test_a_job_gets_the_image_that_its_dependency_built(rig):
    rig.answers = [MISSING]
    build = rig.submit()
    job = rig.submit(image="app", after=[build])
    rig.answers = [ImageResolution("found", TWO)]
    rig.finish(build)
    assert images(rig, job) == [f"app@{TWO}"]


def test_jobs_that_come_together_share_a_question_and_a_digest_needs_none(rig):
    specs = [{"image": "app", "cpus": 0.1, "mem": f"{size}M"} for size in (32, 32, 64)]
    *jobs, exact = rig.submit_all(*specs, specs[0] | {"image": f"app@{TWO}"})
    assert [rig.job(job).image_digest for job in (*jobs, exact)] == [ONE, ONE, ONE, TWO]
    assert (images(rig, exact), rig.asked) == ([f"app@{TWO}"], [0])


def test_retry_keeps_the_digest_unless_it_names_the_image(rig):
    job = rig.submit(image="app")
    rig.answers = [ImageResolution("found", TWO)]
    for options in ({}, {"image": "app"}):
        rig.exit(rig.running(job)[0], 1)
        rig.retry(job, **options)
    assert sorted(images(rig, job)) == [f"app@{ONE}", f"app@{ONE}", f"app@{TWO}"]


def test_a_missing_image_fails_the_whole_job_at_once_and_retry_looks_again(rig):
    rig.answers = [MISSING]
    job = rig.submit(image="app", array="1-1000", retries=5)
    after = rig.submit(after=[job])
    view, task = rig.job(job), rig.task(job, 7)
    assert (view.counts["failed"], view.exit_code, rig.state(after)) == (1000, 125, "skipped")
    assert "manifest unknown" in view.cause
    assert (task.cause, task.exit_code, task.record_missing) == (view.cause, 125, False)
    assert not rig.launched()
    rig.answers = [ImageResolution("found", ONE)]
    rig.retry(job)
    assert rig.running(job) and rig.job(job).cause is None


@pytest.mark.parametrize(
    ("answers", "asked", "digest"),
    [
        ([MISSING], 9, None),
        (
            [ImageResolution("unable", cause="no skopeo")] * 11 + [ImageResolution("found", ONE)],
            12,
            ONE,
        ),
        ([ImageResolution("unable", cause="no skopeo")], 12, None),
        ([MISSING, ImageResolution("away"), ImageResolution("found", ONE)], 9, ONE),
        ([ImageResolution("cached", TWO), DOWN, ImageResolution("found", ONE), DOWN], 9, ONE),
        (
            [
                ImageResolution("cached", ONE, seen_at=1),
                ImageResolution("cached", TWO, seen_at=2),
                DOWN,
            ],
            9,
            TWO,
        ),
    ],
)
def test_other_agents_are_asked_when_one_cannot_tell(answers, asked, digest):
    rig = rig_with(12)
    rig.answers = answers
    view = rig.job(rig.submit(image="app"))
    assert (len(rig.asked), view.image_digest) == (asked, digest)
    assert view.state == ("running" if digest else "failed")
    assert bool(view.image_cached_on) == (digest == TWO)


def test_an_unreachable_registry_is_waited_for_but_not_for_good(rig):
    rig.answers = [DOWN]
    job, service = rig.submit(image="app"), rig.submit(image="app", service=True)
    rig.advance(image_digests.REGISTRY_TIMEOUT_SECONDS - 1)
    assert "waits for an agent to look up the image app: cannot pull" in rig.why(job)
    rig.advance(image_digests.REGISTRY_TIMEOUT_SECONDS)
    assert (rig.state(job), rig.state(service)) == ("failed", "waiting")
    rig.answers = [ImageResolution("found", ONE)]
    rig.advance(60)
    assert images(rig, service) == [f"app@{ONE}"]


def test_a_job_waits_for_an_agent_that_can_answer_and_can_be_cancelled_meanwhile():
    rig = rig_with(0)
    job, other = (rig.submit(image="app", force=True) for _ in range(2))
    assert rig.job(job).cause == "cannot fit: the cluster has no agent"
    rig.answers = [ImageResolution("away", cause="The agent is disconnected")]
    rig.world.agent(AGENT)
    rig.advance(300)
    assert "the agent is disconnected" in rig.why(job)
    rig.cancel(other)
    rig.answers = [ImageResolution("found", ONE)]
    rig.advance(5)
    assert (rig.state(job), rig.state(other)) == ("running", "cancelled")
    assert not rig.queue.digest_lookups.by_key
