"""A cluster that is started with the very lines that `runrig init` prints."""

import getpass
import json
import re
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography import x509

from tests.cli.program import refusal, runrig
from tests.support.builders import quota
from tests.support.secure import framework_of
from tests.support.site import auth_of, credential_of, flags_in, init, start_site
from tests.support.transport import send
from tests.support.waiting import DEADLINE

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def site(new_cluster):
    with new_cluster() as cluster:
        start_site(cluster)
        for name in ("alice", "bob"):  # The master is not restarted for them.
            init(cluster.root / "etc", "--add-user", name)
        yield cluster


@pytest.fixture
def subscribed(site):
    frameworks = []

    def subscribe(name, user=None):
        frameworks.append(framework_of(site, auth_of(site, name), user=user or name).subscribe())
        return frameworks[-1]

    yield subscribe
    for framework in frameworks:
        framework.call("TEARDOWN")


def test_nobody_runs_a_task_as_another_user(subscribed):
    for name in ("bob", "olga"):
        framework = subscribed(name, user="alice")
        status = framework.status(framework.launch(), "TASK_ERROR")
        assert status["reason"] == "REASON_TASK_UNAUTHORIZED"
        framework.send("TEARDOWN")


def test_only_its_owner_and_operators_see_a_task_and_its_output(site, subscribed):
    alice = subscribed("alice")
    alice.run("echo private", task_id=(task := "hers"))
    tunnel = f"/agents/{site.agent.id}"
    path = f"/frameworks/{alice.id}/executors/{task}/runs/latest/stdout"
    for name, allowed in (("alice", True), ("olga", True), ("bob", False)):
        master = site.master.as_user(auth_of(site, name))
        answer = master.request("GET", f"{tunnel}/files/read?path={path}&offset=0")
        assert (answer.status, b"private" in answer.body) == (200 if allowed else 403, allowed)
        for state in ("/state", f"{tunnel}/state"):
            assert (f'"{task}"' in json.dumps(master.get(state))) == allowed, (name, state)


def test_only_operators_manage_the_cluster(site):
    configs = [quota("dev", limits={"cpus": 100})]
    for name, status in (("alice", 403), ("olga", 200), (getpass.getuser(), 200)):
        master = site.master.as_user(auth_of(site, name))
        assert master.call("UPDATE_QUOTA", quota_configs=configs).status == status


def test_a_users_secret_joins_no_agent_and_the_agents_runs_nothing(site):
    assert (
        site.master.as_user(auth_of(site, "olga")).request("GET", "/internal/agent").status == 403
    )
    agent = json.loads((site.root / "etc/agent/credential").read_text())
    framework = framework_of(site, (agent["principal"], agent["secret"]))
    assert "register_frameworks" in framework.connect().wait("ERROR")["message"]


def test_one_file_gives_a_client_and_its_executor_all_that_they_need(site):
    environment = {
        "RUNRIG_MASTER": f"localhost:{site.master.port}",
        "RUNRIG_CREDENTIAL": str(credential_of(site, "alice")),
        "USER": "alice",
    }
    command = [sys.executable, EXAMPLES / "executor_framework.py", "1001"]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=DEADLINE
    )
    assert (result.returncode, result.stdout.split("=")[0]) == (0, "1001 "), result.stderr


def test_a_client_without_the_authority_is_told_what_to_do(site):
    result = runrig("role", "list", f"--master=localhost:{site.master.port}")
    assert (result.returncode != 0, "This port speaks TLS" in result.stderr) == (True, True)


def test_the_agents_certificate_cannot_pose_as_a_master(site):
    with pytest.raises(ssl.SSLCertVerificationError):
        send(site.agent.port, "GET", "/health", None, None, site.master.tls)


def test_a_browser_signs_in_once(site):
    master = site.master.as_user(auth_of(site, "alice"))
    answer = master.request("POST", "/sign-in").json()
    assert (answer["principal"], answer["operator"]) == ("alice", False)
    bearer = {"Authorization": f"Bearer {answer['token']}"}
    assert master.request("GET", "/state", headers=bearer).status == 200
    assert master.request("POST", "/sign-in", headers=bearer).json()["token"] is None


def test_secrets_are_private_and_reach_no_output(site):
    etc = site.root / "etc"
    secrets = (etc / "master/credentials").read_text().split()[1::2]
    shown = [server.log.read_text() for server in site.servers] + [str(site.master.get("/flags"))]
    assert len(secrets) >= 5
    assert not any(secret in text for secret in secrets for text in shown)
    assert [path.name for path in etc.rglob("*") if path.stat().st_mode & 0o77] == ["ca.pem"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--master=localhost"], "exists already, and nothing was changed"),
        (["--add-user=alice"], "alice is a user already"),
        (["--add-user=runrig-metrics"], "a name that Runrig uses itself"),
        (["--add-user=../x"], "not a Unix user's name"),
        (["--master=localhost:1,localhost:2"], "add --zk"),
    ],
)
def test_a_mistake_changes_nothing(site, arguments, cause):
    def contents():
        return {
            path: path.is_file() and path.read_bytes() for path in (site.root / "etc").rglob("*")
        }

    before = contents()
    assert cause in refusal("init", str(site.root / "etc"), *arguments)
    assert contents() == before


def test_three_masters_get_a_line_each_and_no_line_has_the_password(tmp_path):
    masters = "127.0.0.2:1,127.0.0.3:1,127.0.0.4:1"
    output = init(tmp_path, "--master", masters, "--zk=zk://me:hunter2@127.0.0.1:1/runrig")
    lines = flags_in(output, "master")
    assert [f"{line['hostname']}:{line['port']}" for line in lines] == masters.split(",")
    assert "hunter2" in Path(lines[0]["zk"].removeprefix("file://")).read_text()
    assert ("hunter2" in output, flags_in(output, "agent")[0]["master"]) == (False, masters)


def test_zookeeper_gets_a_password_that_only_the_masters_have(tmp_path):
    output = init(tmp_path, "--master=127.0.0.2,127.0.0.3", "--zk=zk://z1,z2:2182/a/b")
    url = (tmp_path / "master/zk").read_text()
    [password] = re.fullmatch(r"zk://runrig:(\w{48})@z1,z2:2182/a/b\n", url).groups()
    output += init(tmp_path, "--renew") + init(tmp_path, "--add-user=alice")
    holders = [
        path for path in tmp_path.rglob("*") if path.is_file() and password in path.read_text()
    ]
    assert (password in output, holders) == (False, [tmp_path / "master/zk"])


def test_the_scrapers_secret_reads_metrics_and_nothing_else(site):
    auth = "runrig-metrics", (site.root / "etc/metrics.secret").read_text().strip()
    for server in site.servers:
        scraper = server.as_user(auth)
        for path in ("/metrics", "/metrics/snapshot"):
            assert scraper.request("GET", path).status == 200
            assert server.as_user((auth[0], "guess")).request("GET", path).status == 401
        for path in ("/state", "/flags", "/files/browse?path=/", "/logging/toggle"):
            assert scraper.request("GET", path).status == 403, (server.name, path)
        assert scraper.call("GET_STATE").status == 403
    for path in ("/jobs", "/sign-in", "/api/v1/scheduler", f"/agents/{site.agent.id}/metrics"):
        assert site.master.as_user(auth).request("POST", path).status == 403, path
    assert site.master.as_user(auth).request("GET", "/internal/agent").status == 403


def test_a_job_is_its_submitters_and_the_operators(site):
    def as_user(name, command, *arguments):
        environment = {"RUNRIG_CREDENTIAL": str(credential_of(site, name))}
        return runrig(
            command, f"--master=localhost:{site.master.port}", *arguments, env=environment
        )

    assert as_user("alice", "run", "--name=hers", "--", "echo", "private").stdout == "private\n"
    assert as_user("olga", "logs", "hers").stdout == "private\n"
    for command in ("logs", "retry", "cancel"):
        result = as_user("bob", command, "hers")
        assert (result.returncode, result.stdout) == (2, "")
    assert "there is no job" in as_user("bob", "submit", "--after=hers", "--", "true").stderr
    assert as_user("alice", "submit", "--after=hers", "--", "true").returncode == 0
    assert as_user("olga", "retry", "hers").returncode == 0
    assert "/dev/pts/" in as_user("alice", "run", "--tty", "--", "tty").stdout


def test_everyone_sees_the_queue_and_nothing_private(site, tmp_path):
    alice, bob = (site.master.as_user(auth_of(site, name)) for name in ("alice", "bob"))
    spec = {
        "name": "folding",
        "command": "echo hush {item}; exit 73",
        "each": ["hush-item"],
        "env": {"HUSH": "hush"},
        "cwd": str(tmp_path),
        "cpus": 0.1,
    }
    job = alice.request("POST", "/jobs/submit", {"jobs": [spec]}).json()["jobs"][0]["id"]
    assert alice.get("/jobs/wait", job="folding", wait=30)["exit_code"] == 73

    routes = ("", "/tasks", "/wait", "/changes", "/glance", "/why")
    answers = [bob.get(f"/jobs{route}", job=job) for route in routes]
    (listed,) = [each for each in answers[0]["jobs"] if each["id"] == job]
    assert (listed["name"], listed["user"], listed["state"]) == ("folding", "alice", "failed")
    paths = ("/state", "/tasks", "/metrics", "/metrics/snapshot", "/ui/api/overview")
    said = json.dumps(answers) + "".join(bob.request("GET", p).body.decode() for p in paths)
    assert not re.findall(rf'(?i)hush|{tmp_path.name}|exit_code": 73|status 73', said)
    assert job not in [each["id"] for each in bob.get("/jobs", outlines=0)["jobs"]]
    assert bob.request("GET", "/jobs/wait?job=folding").status == 404

    as_bob = {"RUNRIG_CREDENTIAL": str(credential_of(site, "bob"))}
    master = f"--master=localhost:{site.master.port}"
    assert "folding" in runrig("status", master, job, env=as_bob).stdout
    refused = runrig("get", master, job, str(tmp_path / "copy"), env=as_bob)
    assert (refused.returncode, "belongs to 'alice'" in refused.stderr) == (2, True)
    assert not (tmp_path / "copy").exists()
    assert "YOUR-TASKS" in runrig("status", master, env=as_bob).stdout

    olga = site.master.as_user(auth_of(site, "olga"))
    olga.request("POST", "/jobs/submit", {"jobs": [{"command": "echo hush", "after": [job]}]})
    _, revived = alice.request("POST", "/jobs/retry", {"job": job}).json()["jobs"]
    assert (revived["user"], revived["outline"], revived["command"]) == ("olga", True, [])


def test_renewal_adds_a_name_under_the_same_key_and_an_authority_that_outlasts_it(tmp_path):
    init(tmp_path, "--master=127.0.0.2")
    before = (tmp_path / "ca.pem").read_bytes()
    init(tmp_path, "--renew", "--master=127.0.0.2,127.0.0.3")
    authority = x509.load_pem_x509_certificate(before)
    reissued = x509.load_pem_x509_certificate((tmp_path / "ca.pem").read_bytes())
    assert (reissued.subject, reissued.public_key()) == (authority.subject, authority.public_key())
    renewed = x509.load_pem_x509_certificate((tmp_path / "master/tls.pem").read_bytes())
    renewed.verify_directly_issued_by(authority)
    names = renewed.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert "127.0.0.3" in [str(name.value) for name in names]
    assert authority.not_valid_after_utc.year - renewed.not_valid_after_utc.year > 10


def test_renewal_with_a_wrong_key_changes_nothing(site, tmp_path):
    init(tmp_path, "--master=localhost")
    before = (tmp_path / "master/tls.pem").read_bytes()
    for key, cause in [((site.root / "etc/ca.key").read_text(), "another cluster"), ("", "no key")]:
        (tmp_path / "ca.key").write_text(key)
        assert cause in refusal("init", str(tmp_path), "--renew", "--master=localhost")
    assert (tmp_path / "master/tls.pem").read_bytes() == before


def test_what_is_sent_reaches_the_task_over_tls(site, tmp_path):
    (tmp_path / "note").write_text("sent\n")
    arguments = f"--master=localhost:{site.master.port}", f"--send={tmp_path}", "--", "cat", "note"
    result = runrig("run", *arguments, env={"RUNRIG_CREDENTIAL": str(credential_of(site, "bob"))})
    assert (result.returncode, result.stdout) == (0, "sent\n"), result.stderr
