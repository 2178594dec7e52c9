"""The user's config.toml: what comes before it, whom its secret goes to, and its defaults."""

import tomllib
from pathlib import Path

import pytest

from runrig._internal.auth.login import Credential
from runrig._internal.cli import login
from runrig._internal.jobs.client.defaults import Defaults
from runrig._internal.net.address import Address
from runrig._internal.net.discovery import user_config
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.errors import Refused
from tests.cli.operating import Shell

SAVED = 'master = "a,b"\n[credential]\nprincipal = "ann"\nsecret = "hush"\n'


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("RUNRIG_MASTER")
    path = Path(user_config.config_path())
    path.parent.mkdir()
    return path


def principal(master=None):
    return Masters(master).login_at(Address("a", 5050)).principal


def test_a_flag_comes_before_a_variable_and_that_before_the_file(config, monkeypatch):
    assert str(Masters(None)) == "127.0.0.1:5050"
    config.write_text(SAVED)
    assert (str(Masters(None)), principal()) == ("a:5050,b:5050", "ann")
    config.with_name("bob").write_text("bob secret")
    monkeypatch.setenv("RUNRIG_CREDENTIAL", str(config.with_name("bob")))
    assert principal() == "bob"
    monkeypatch.setenv("RUNRIG_MASTER", "c")
    assert [str(Masters(each)) for each in (None, "d")] == ["c:5050", "d:5050"]


def test_the_credential_goes_only_to_its_own_masters(config):
    config.write_text(SAVED)
    assert [principal(each) for each in ("A:5050", "b,a")] == ["ann"] * 2
    assert [principal(each) for each in ("c", "a:5051", "a,c", "zk://a/b")] == [None] * 4
    config.write_text(SAVED.replace("a,b", "zk://u:p@z/one"))
    assert [principal(each) for each in ("zk://z/one", "zk://z/two", "z")] == ["ann", None, None]


def test_a_credential_for_https_is_never_sent_in_the_clear(config):
    config.write_text(SAVED.replace("a,b", "https://a"))
    assert Masters("a").login_at(Address("a", 5050)).tls


def test_the_file_may_name_a_credentials_file(config):
    config.write_text('master = "a"\ncredential = "ann.txt"\n')
    with pytest.raises(Refused, match=r"config\.toml: credential: cannot read"):
        principal()
    config.with_name("ann.txt").write_text("ann secret")
    assert principal() == "ann"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('\nmaster = "a', "not valid TOML"),
        ("\nmaster = a", "line 2"),
        ('mastr = "a"', "mastr: unknown key; did you mean master"),
        ('time = "1h"', r"go under \[defaults\]"),
        ("master = 5", "master: write an address"),
        ('master = "a b"', "master: 'a b' is not an address"),
        ('credential = "x"', "give master too"),
        ('[defaults]\nmemory = "1G"', "defaults.memory: unknown option; did you mean mem"),
        ('[defaults]\narray = "1-9"', "defaults.array: it belongs to one job"),
        ("[defaults]\ncpus = true", "defaults.cpus: write text or a number"),
    ],
)
def test_a_mistake_is_named(config, text, problem):
    config.write_text(text)
    with pytest.raises(Refused, match=problem):
        Defaults(user_config.load())


def test_an_endless_file_is_refused(config):
    config.symlink_to("/dev/zero")
    with pytest.raises(Refused, match="over the limit"):
        user_config.load()


def test_defaults_lose_to_a_jobs_options_and_skip_those_that_they_do_not_suit(config):
    config.write_text('[defaults]\ntime = "1h"\nretries = 2\ngpu-mem = "9G"\nenv = {A = 1, B = 1}')
    under = Defaults(user_config.load()).under
    job = {"time": "2h", "gpus": "1", "env": {"B": "2"}}
    assert under(job) == job | {"retries": "2", "gpu_mem": "9G", "env": {"A": "1", "B": "2"}}
    assert under({"service": True}).keys() == {"service", "env"}


def test_a_default_grace_goes_only_to_jobs_with_a_check(config):
    config.write_text('[defaults]\ncheck_grace = "5m"')
    under = Defaults(user_config.load()).under
    assert (under({}), under({"check": "/"})["check_grace"]) == ({}, "5m")


@pytest.mark.parametrize("before", ["", 'credential = "old"\n', SAVED + 'ca = "old"\n'])
def test_a_login_replaces_the_old_one_and_keeps_the_rest(config, before):
    config.write_text(f'{before}\n[defaults]\n# Mine.\ntime = "1h"\n')
    text = login._edited(str(config), "c", Credential("bob", 'a"\\b'))
    assert '# Mine.\ntime = "1h"' in text
    assert tomllib.loads(text) == {
        "master": "c",
        "credential": {"principal": "bob", "secret": 'a"\\b'},
        "defaults": {"time": "1h"},
    }
    assert "credential" not in tomllib.loads(login._edited(str(config), "c", None))


def test_a_login_to_ones_own_local_cluster_saves_no_token(config, cluster, monkeypatch):
    ann = Credential("ann", "hush")
    config.with_name("credentials").write_text(ann.as_json())
    cluster.start_master(
        credentials=config.with_name("credentials"),
        authenticate_http_readonly=True,
        authenticate_http_readwrite=True,
        auth=(ann.principal, ann.secret),
    )
    monkeypatch.setattr(login.login, "local_token", lambda host, port: ann)
    master = Shell(cluster).master
    assert login.main(["--master", master]) == 0
    assert tomllib.loads(config.read_text()) == {"master": master}
