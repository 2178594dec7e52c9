"""A replay starts jobs in the order in which a real cluster starts them."""

import json

from runrig._internal.resources.text import parse_resources
from runrig._internal.simulation.replay.driver import replay
from runrig._internal.simulation.replay.scenario import Scenario
from runrig._internal.simulation.traces import read_trace
from tests.support.waiting import settles

RESOURCES = "cpus:4;mem:4096"
# Limits are hours apart, so it does not matter that the real jobs end sooner than these.
TRACE = """\
submit_time,run_time,cpus,user,priority,time_limit
0,100,3,ann,0,36000
10,10,4,ann,0,3600
20,10,4,bob,0,3600
30,20,1,cy,0,72000
40,30,1,dee,0,3600
50,10,4,eve,1,3600
60,10,4,eve,2,3600
"""
JOB = 'echo "$0" >> "$1/started"; until [ -e "$1/end$0" ]; do sleep 0.02; done'


def test_a_small_trace_starts_in_the_same_order_on_a_real_cluster(cluster, tmp_path):
    (tmp_path / "a.csv").write_text(TRACE)
    jobs = read_trace(tmp_path / "a.csv", default_role="lab").jobs
    # The past is ignored, since the real jobs' usage depends on how busy this machine is.
    resources = parse_resources(RESOURCES).resources()
    scenario = Scenario(agents=1, resources=resources, usage_half_life=0)
    records = replay(jobs, scenario, lambda done, total: None).finished
    starts = sorted((record.runs[0].start, record.job.line) for record in records)
    # Line 6 is backfilled, eve's 8 passes only her own 7, and second jobs follow others' first.
    assert [line for _, line in starts] == [2, 6, 4, 5, 8, 3, 7]

    no_operators = {"principals": {"type": "ANY"}, "framework_principals": {"type": "NONE"}}
    cluster.start_master(
        acls=json.dumps({"teardown_frameworks": [no_operators]}), usage_half_life=0
    )
    cluster.start_agent(RESOURCES, switch_user=False)
    (log := tmp_path / "started").touch()

    def submit(job):
        spec = {"command": ["sh", "-c", JOB, str(job.line), str(tmp_path)], "role": job.role}
        spec |= {"cpus": job.processors, "mem": "64M", "priority": job.priority}
        body = {"jobs": [spec | {"time": f"{job.time_limit}s"}], "user": job.user}
        assert (
            cluster.master.request("POST", "/jobs/submit", json.dumps(body).encode()).status == 200
        )

    def end(job):
        (tmp_path / f"end{job.line}").touch()

    events = [(record.submitted, submit, record.job) for record in records]
    events += [(record.runs[0].end, end, record.job) for record in records]
    for now, act, job in sorted(events, key=lambda event: event[0]):
        act(job)
        settles(lambda: log.read_text().split(), [str(line) for at, line in starts if at <= now])
