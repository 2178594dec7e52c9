"""Notifications and sample sheets, through the command line."""

import json
import shlex

import psutil
import pytest

from tests.cli.jobs.user import sh
from tests.lab.conftest import Lab
from tests.support.local_users import cluster_open_to_all, needs_root
from tests.support.waiting import eventually

pytestmark = [needs_root, pytest.mark.xdist_group("lab")]


def test_a_sheet_fills_its_columns_for_its_owner_alone(lab, scratch):
    sheet = scratch / "excel.csv"
    sheet.write_bytes(b'\xef\xbb\xbfSample;Reads\r\nA;a.fq\r\n"B";"b 1.fq"\r\n;\r\n')
    job = lab.nobody.submit("--each", sheet, "--columns", "--", "echo", "{sample}={reads}")
    lab.nobody.ok("wait", job)
    assert lab.nobody.ok("logs", f"{job}.2") == "B=b 1.fq\n"
    assert "b 1.fq" in lab.nobody.ok("status", job, "--json")
    assert "b 1.fq" not in lab.www_data.ok("status", job, "--json")
    mistyped = ("--each", sheet, "--columns", "--", "echo", "{raeds}")
    assert "did you mean reads?" in lab.nobody.fails("submit", *mistyped)


def test_a_master_without_a_receiver_refuses_to_notify(lab):
    assert "--notify_command" in lab.nobody.fails("submit", "--notify=end", "--", "true")


def test_a_message_outlives_a_hung_receiver_and_a_killed_master(monkeypatch):
    monkeypatch.chdir("/")
    with cluster_open_to_all() as cluster:
        lab = Lab(cluster, *["cpus:1;mem:2048"] * 2)
        pid, events = cluster.root / "pid", cluster.root / "events"
        lab.master.restart(notify_command=f"echo $$ > {pid}; sleep 100 # hush")
        name = "$(touch x); `a`\n'"
        job = lab.nobody.submit("--notify=fail,end", "--array=1-3", "--name", name, *sh("exit 3"))
        hung = psutil.Process(int(eventually(lambda: pid.exists() and pid.read_text())))
        lab.www_data.ok("run", "--", "true")
        assert "hush" not in json.dumps(lab.master.get("/flags")) + lab.master.log.read_text()
        lab.nobody.ok("rm", job)

        lab.master.restart(notify_command=f"cat >> {shlex.quote(str(events))}")
        event = json.loads(eventually(lambda: events.exists() and events.read_text()))
        assert (event["event"], event["job"], event["name"]) == ("fail", job, name)
        assert (event["user"], event["exit_code"], event["counts"]["failed"]) == ("nobody", 3, 3)
        eventually(lambda: not psutil.wait_procs([hung], 0)[1])
