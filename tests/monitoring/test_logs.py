"""One line for each event, as text or JSON."""

import json
import subprocess
import sys

from tests.support.waiting import eventually

HOSTILE = "a\nERROR forged\x1b[2J\u2028é"
PROGRAM = f"""
import sys
from runrig._internal.base import logs
logs.configure("master", "INFO", style=sys.argv[1])
log = logs.Logger("runrig.test")
log.info(
    "100% of task {{task_id!r}} of framework {{framework_id}} took {{:.1f}} s on {{agent_id}}",
    2, task_id={HOSTILE!r}, framework_id="F1", agent_id="A1",
)
log.info("Plain: {{}}", {HOSTILE!r})
log.error("Failed", exc_info=ValueError("one\\ntwo"))
"""


def logged(style):
    done = subprocess.run([sys.executable, "-c", PROGRAM, style], capture_output=True, check=True)
    return done.stderr.decode().splitlines()


def test_no_name_or_traceback_can_break_a_line_of_text():
    _, plain, failure = logged("text")
    assert plain.endswith(r"INFO runrig.test: Plain: a\nERROR forged\x1b[2J\u2028é")
    assert failure.endswith(r"Failed\nValueError: one\ntwo")


def test_json_has_a_field_for_each_id():
    event, plain, failure = map(json.loads, logged("json"))
    assert (event["task_id"], event["framework_id"], event["agent_id"]) == (HOSTILE, "F1", "A1")
    assert plain.keys() == {"time", "level", "logger", "message"}
    assert failure["traceback"] == "ValueError: one\ntwo"


def test_a_task_can_be_followed_through_both_servers_logs(cluster):
    cluster.start_master(log_format="json")
    agent = cluster.start_agent(log_format="json")
    framework = cluster.framework()
    task = framework.run("true")

    def about(server, **ids):
        events = map(json.loads, server.log.read_text().split("\n")[:-1])
        return [event for event in events if ids.items() <= event.items()]

    assert about(cluster.master, agent_id=agent.id)
    assert about(cluster.master, framework_id=framework.id)
    assert eventually(lambda: about(agent, task_id=task, framework_id=framework.id))
