"""Sandboxes and volumes stay their owners', among users who share a role and a group."""

import pwd
import shutil
import subprocess

import pytest

from runrig._internal.agent.host.users import account_for
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.agent.storage.volume_owners import VolumeOwners, initial_policy
from runrig._internal.agent.storage.volumes import DirectoryVolumes, VolumeError, VolumeRefused
from runrig._internal.resources import ResourceKind
from runrig._internal.resources.conversions import labels_for_volume
from runrig.wire import mesos
from tests.cli.operating import Shell
from tests.support.local_users import called_by, cluster_open_to_all, framework_run_by, needs_root
from tests.support.resources import volumes
from tests.support.waiting import eventually

pytestmark = [needs_root, pytest.mark.xdist_group("ownership")]
OWNER, OTHER = "nobody", "daemon"


@pytest.fixture(scope="module")
def site():
    with cluster_open_to_all() as cluster:
        cluster.shell = Shell(cluster.start())
        yield cluster


def submit(site, user, script, **options):
    job = {"command": ["sh", "-c", script], "cpus": 0.1} | options
    body = {"jobs": [job], "force": True}
    return called_by(user, site.master).request("POST", "/jobs/submit", body)


def ended(site, answer):
    assert answer.status == 200, answer
    number = answer.json()["jobs"][0]["id"]

    def look():
        (job,) = (each for each in site.master.get("/jobs")["jobs"] if each["id"] == number)
        return job["state"] in ("succeeded", "failed") and job

    return eventually(look)


def owners(site):
    return {row[0]: " ".join(row[6:]) for row in site.shell.rows("volume", "list")[1:]}


def read_in_the_owners_group(*paths):
    group = pwd.getpwnam(OWNER).pw_gid
    words = ["cat", *paths]
    return subprocess.run(
        words, user=OTHER, group=group, extra_groups=[], capture_output=True
    ).stdout


def test_the_owners_group_cannot_read_a_sandbox(site):
    script = (
        "cd $MESOS_SANDBOX; echo private | tee out/r s tmp/t;"
        " until [ -e go ]; do sleep 0.05; done; chmod 755 ."
    )
    answer = submit(site, OWNER, script)
    (last,) = eventually(lambda: list(site.agent.work_dir.glob("jobs/*/*/tmp/t")))
    sandbox = last.parents[1]
    files = [sandbox / name for name in ("stdout", "out/r", "s", "tmp/t")]
    eventually(lambda: all(file.read_text() for file in files))
    assert read_in_the_owners_group(*files) == b""
    (sandbox / "go").touch()
    assert ended(site, answer)["state"] == "succeeded"
    assert read_in_the_owners_group(*files) == b""


def test_sandboxes_that_an_earlier_release_left_are_closed(cluster):
    work_dir = cluster.root / "earlier"
    old = "slaves/S0/frameworks/{}/executors/1.0.1/runs/r"
    places = ["jobs/1-0123456789abcdef/1.0.1", old.format("jobs-01234567"), old.format("F0")]
    for place in places:
        (work_dir / place).mkdir(0o750, parents=True)
        (work_dir / place / "stdout").write_text("private")
    cluster.start_master()
    cluster.start_agent(work_dir=work_dir)
    eventually(lambda: (work_dir / "meta/sandboxes-closed").exists())
    assert [(work_dir / place).stat().st_mode & 0o777 for place in places] == [0o700, 0o700, 0o750]


def test_a_volume_is_its_first_users(site):
    site.shell.ok("volume", "create", "first", "8M")
    assert owners(site)["first"] == "(first user)"
    use = {"volume": ["first:data"]}
    assert ended(site, submit(site, OWNER, "echo private > data/f", **use))["state"] == "succeeded"
    refused = submit(site, OTHER, "cat data/f", **use)
    assert (refused.status, b"belongs to 'nobody'" in refused.body) == (403, True)

    theirs = framework_run_by(OTHER, site, ["default"]).subscribe()
    offer = theirs.offer(lambda offer: "first" in offer.volumes, cpus=1)
    wanted = [each for each in offer.resources if "first" in volumes([each])]
    task = theirs.launch("cat first/f", offer=offer, extra=wanted)
    assert "belongs to 'nobody'" in theirs.status(task, "TASK_FAILED")["message"]
    theirs.send("TEARDOWN")

    assert ended(site, submit(site, "root", "cat data/f", **use))["state"] == "succeeded"
    assert (site.agent.work_dir / "volumes/roles/default/first").owner() == OWNER
    assert owners(site)["first"] == OWNER


def test_a_job_that_waited_for_what_became_anothers_volume_fails_once(site):
    waiting = submit(site, OTHER, "true", volume=["late:data"], retries=3)
    site.shell.ok("volume", "create", "late", "8M", "--owner", OWNER)
    job = ended(site, waiting)
    (task,) = site.master.get("/jobs/tasks", job=job["id"])["tasks"]
    assert (job["state"], task["attempt"]) == ("failed", 1), task
    assert "belongs to 'nobody'" in task["cause"]
    retry = called_by(OTHER, site.master).request("POST", "/jobs/retry", {"job": str(job["id"])})
    assert retry.status == 403


def test_a_volume_for_the_role_is_open_to_each_of_its_users(site):
    site.shell.ok("volume", "create", "common", "8M", "--for-role")
    for user in (OWNER, OTHER):
        job = ended(site, submit(site, user, f"touch data/{user}", volume=["common:data"]))
        assert job["state"] == "succeeded"
    assert owners(site)["common"] == "(role)"


def test_a_wrong_owner_is_refused(site):
    create = ("volume", "create", "wrong", "8M", "--owner")
    assert "cannot run tasks as 'no-such-user'" in site.shell.fails(*create, "no-such-user")
    assert "not allowed with" in site.shell.fails(*create, OWNER, "--for-role")
    assert "wrong" not in volumes(site.total())


class Disk:
    """One volume of an agent's, without the agent."""

    def __init__(self, work_dir, path="data", labels=None):
        reservation = mesos.Resource.ReservationInfo("DYNAMIC", "dev", labels=labels)
        stored = mesos.Resource.DiskInfo.Persistence("db")
        info = mesos.Resource.DiskInfo(stored, mesos.Volume(mode="RW", container_path=path))
        self.volume = ResourceKind.of("disk", "SCALAR", (reservation,), info, 8000)
        self.work_dir, self.storage = work_dir, DirectoryVolumes(work_dir)
        self.storage.create(self.volume)
        self.directory = self.storage.directory(self.volume)

    def create(self, ownership=None, by_framework=False):
        policy = initial_policy(ownership, by_framework=by_framework)
        account = account_for(policy.user or "", True)
        VolumeOwners(self.work_dir, self.storage).create(self.volume, policy, account)

    def is_given_to(self, user, *, job, switch_user=True):
        """By an agent that has just started."""
        sandboxes, account = Sandboxes(self.work_dir, self.storage), account_for(user, switch_user)
        sandboxes.volume_owners.recover([self.volume])
        sandbox = f"{self.work_dir}/{'jobs/1-0123456789abcdef/t' if job else 'containers/c'}"
        sandboxes.create(sandbox, account)
        before = self.directory.owner()
        try:
            sandboxes.link(sandbox, (self.volume,), user, account)
        except VolumeRefused:
            assert self.directory.owner() == before
            return False
        finally:
            sandboxes.remove(sandbox)
        assert self.directory.owner() == (user if switch_user else "root")
        return True


@pytest.mark.parametrize("made", [{"path": "db"}, {"labels": labels_for_volume("db")}])
def test_a_volume_of_an_earlier_release_is_its_directorys_owners(tmp_path, made):
    disk = Disk(tmp_path, **made)
    assert not disk.is_given_to(OWNER, job=True)
    shutil.chown(disk.directory, OWNER)
    for job in (True, False):
        assert [disk.is_given_to(user, job=job) for user in (OTHER, OWNER)] == [False, True]


@pytest.mark.parametrize("has_record", [True, False])
def test_a_frameworks_volume_goes_to_any_framework_but_to_no_other_users_job(tmp_path, has_record):
    disk = Disk(tmp_path)
    if has_record:
        disk.create(by_framework=True)
    assert not disk.is_given_to(OTHER, job=True)
    assert disk.is_given_to(OTHER, job=False)
    assert disk.is_given_to(OWNER, job=False)
    assert [disk.is_given_to(user, job=True) for user in (OTHER, OWNER)] == [False, True]


@pytest.mark.parametrize("by_a_job", [True, False])
def test_an_operators_volume_follows_the_rule_of_its_first_task(tmp_path, by_a_job):
    disk = Disk(tmp_path)
    disk.create()
    assert disk.is_given_to(OWNER, job=by_a_job)
    assert not disk.is_given_to(OTHER, job=True)
    assert disk.is_given_to(OTHER, job=False) != by_a_job


@pytest.mark.parametrize("switch_user", [True, False])
def test_a_named_owner_comes_before_a_first_user(tmp_path, switch_user):
    disk = Disk(tmp_path)
    disk.create(mesos.VolumeOwnership(OWNER))
    given = [disk.is_given_to(user, job=True, switch_user=switch_user) for user in (OTHER, OWNER)]
    assert given == [False, True]


@pytest.mark.parametrize("has_data", [True, False])
def test_a_directory_that_is_made_a_volume_again_keeps_its_owner_with_its_data(tmp_path, has_data):
    disk = Disk(tmp_path)
    (disk.directory / ("data" if has_data else "lost+found")).mkdir()
    shutil.chown(disk.directory, OWNER)
    disk.create(mesos.VolumeOwnership())
    assert disk.is_given_to(OTHER, job=True) != has_data


def test_a_damaged_record_opens_a_volume_to_nobody(tmp_path):
    disk = Disk(tmp_path)
    disk.create(mesos.VolumeOwnership())
    (tmp_path / "meta/volumes/dev/db").write_text("{")
    with pytest.raises(VolumeError, match="Cannot tell whose"):
        disk.is_given_to(OTHER, job=True)
