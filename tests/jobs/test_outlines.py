"""What users see of one another's jobs, and what a name means to whom."""

import msgspec
import pytest

from runrig._internal.auth.acls import Users
from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import agent_api, api
from runrig._internal.queue.core.requests import lookup, outlines, views
from tests.jobs.rig import ANN, Rig

AGENT = "cpus:4;mem:4096;ports:[31000-31009]"
OTHERS = Users(frozenset({"bob"}), all_but=True)
BOB = lookup.Requester("bob", private=OTHERS)
OPERATOR = lookup.Requester("root", is_operator=True)
PRIVATE = {
    "command": ["run", "hush", "{item}"],
    "each": ["hush-1", "hush-2"],
    "env": {"HUSH": "hush"},
    "cwd": "/hush",
    "output": "/hush/{index}",
    "results": "/hush",
    "image": "hush",
    "port": ["hush"],
}
ALL = slice(0, 100)


def text_of(answer):
    return msgspec.json.encode(answer).decode().lower()


def test_no_answer_has_anything_private():
    rig = Rig(AGENT)
    job = rig.submit(name="folding", cpus=2, **PRIVATE)
    rig.exit(f"{job}.1.1", 73)
    queue, target = rig.enter(), rig.target(job)
    answers = [
        views.listing(queue, BOB, api.Selection(), ALL),
        views.tasks(queue, target, (), ALL),
        views.changes(queue, target, 0, False, 10),
        views.waited(queue, target._replace(task=1)),
        api.Why(job=rig.job(job), text=rig.why(f"{job}.1", BOB)),
    ]
    for answer in answers:
        shown = outlines.censored(answer, OTHERS)
        assert "hush" in text_of(answer) and "folding" in text_of(shown)
        assert not any(word in text_of(shown) for word in ("hush", ":73", " 73", target.job.key))
        assert msgspec.json.decode(msgspec.json.encode(shown), type=type(answer)) == shown
        assert outlines.censored(answer, Users(frozenset({"cy"}))) == answer

    page = outlines.censored(answers[1], OTHERS)
    assert (page.job.outline, page.job.user, page.job.cpus) == (True, "ann", 2)
    assert [(task.index, task.state) for task in page.tasks] == [(1, "failed"), (2, "running")]
    assert page.tasks[1].attempts[0].host == rig.agents[0].info.hostname


def test_why_keeps_the_causes_of_anothers_job():
    rig = Rig(AGENT)
    service = rig.submit(service=True)
    rig.exit(f"{service}.0.1", 73)
    unfit = rig.submit(on={"hush": "1"}, force=True)
    rig.resolve = lambda agent, image: agent_api.ImageResolution("unreachable", cause="hush")
    unresolved = rig.submit(image="hush")
    for job, word in ((service, "73"), (unfit, "hush"), (unresolved, "hush")):
        assert word in rig.why(job) and word not in rig.why(job, BOB)


def test_a_name_means_only_ones_own_job_except_to_an_operator():
    rig = Rig(AGENT)
    hers = rig.submit(name="fit")
    for reader in (BOB, lookup.Requester("bob")):
        for reference in ("fit", "fit.0"):
            with pytest.raises(Refusal, match=f"of yours; .* by its id, such as {hers}, of 'ann'"):
                lookup.find(rig.queue, reference, reader)
        assert lookup.find(rig.queue, str(hers), reader).job.id == hers
    with pytest.raises(Refusal, match=r"there is no job 'fit'$"):
        lookup.find(rig.queue, "fit", BOB._replace(hidden=OTHERS))
    with pytest.raises(Refusal, match="after: there is no job 'fit'"):
        rig.submit(user="bob", after=["fit"])
    his = rig.submit(user="bob", name="fit")
    found = [lookup.find(rig.queue, "fit", who).job.id for who in (ANN, BOB, OPERATOR)]
    assert found == [hers, his, his]


def test_only_a_job_that_is_seen_in_full_can_be_followed():
    rig = Rig(AGENT)
    hers, answers = rig.submit(name="fit"), []

    def follow(reference, who):
        order = api.Submission(jobs=(api.Spec(command="work", after=(reference,)),))
        rig.core.submit(order, who.user, answers.append, rig.now, who)
        rig.settle()

    with pytest.raises(Refusal, match="after: job 1 belongs to 'ann'"):
        follow(hers, BOB)
    follow("fit", OPERATOR)
    assert [job.spec.after for (job,) in answers] == [(hers,)]


def test_a_long_queue_does_not_bury_ones_own_jobs():
    rig = Rig(AGENT)
    for user in ("bob", "ann", "ann"):
        rig.submit(user=user)
    listed = views.listing(rig.enter(), BOB, api.Selection(), ALL)
    assert [job.id for job in listed.jobs] == ["1", "3", "2"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["/usr/bin/python3.11", "--token=hush"], "python3.11"),
        ("./fit.sh hush", "fit.sh"),
        ("TOKEN=hush A=/b ./fit --x", "fit"),
        ("cat</data/hush", "cat"),
        (["curl https://example.org/hush"], "curl"),
        (["TOKEN=hush", "fit"], "job"),
        ("TOKEN='a hush b' fit", "job"),
        ("(cd /hush)", "job"),
    ],
)
def test_a_default_name_has_no_argument_and_no_variable(command, name):
    rig = Rig(AGENT)
    assert rig.job(rig.submit(command=command)).name == name
