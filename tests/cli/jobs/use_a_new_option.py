"""What test_option_table.py runs in a copy of the project whose table has the option `nice`."""

import json
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.cli.commands import COMMANDS
from runrig._internal.cli.status import job_heading
from runrig._internal.jobs.client.queue import QueueClient
from runrig.jobs import Client, Job
from tests.jobs.rig import Rig
from tools.command_lines import command_lines


def sent_by(submit):
    """The options of the one job that would have gone to the queue."""
    with mock.patch.object(
        QueueClient, "_post", return_value={"jobs": [{"id": "1", "name": "a"}]}
    ) as post:
        submit()
    (job,) = json.loads(post.call_args.args[1])["jobs"]
    return job


def command(*words):
    return lambda: COMMANDS["submit"].load()(["--master", "127.0.0.1:1", *words])


Path("jobs.toml").write_text('[jobs.a]\ncommand = "true"\nnice = 5\n')
assert sent_by(command("--nice", "5", "--", "true"))["nice"] == "5"
assert sent_by(command("-f", "jobs.toml"))["nice"] == "5"
assert sent_by(lambda: Client("127.0.0.1:1").submit("true", nice=5))["nice"] == "5"
assert "nice=N: be kind" in Client.submit.__doc__ and "nice=N: be kind" in Job.retry.__doc__
for name in ("submit", "run", "retry"):  # The reference is made of these.
    assert "--nice N" in [option.form for option in command_lines()[name].options()]

rig = Rig()
with pytest.raises(Refusal, match="nice '20': write a whole number from 0 to 19"):
    rig.submit(nice="20", force=True)
job = rig.submit(nice="5", force=True)
rig.retry(job, nice=7)
rig.restart()
assert rig.target(job).job.spec.nice == 7
view = json.loads(msgspec.json.encode(rig.job(job)))
assert view["nice"] == 7 and "--nice 7" in job_heading(view, None)
