"""Agents that restart: lost results, orphans, changed settings, and a SUPPRESS that was undone."""

import sys
from pathlib import Path

from tests.agent.test_processes import daemon
from tests.support import server
from tests.support.waiting import DEADLINE, FOREVER, eventually
from tests.support.workloads import Job

DURABLE = {"checkpoint": True, "failover_timeout": FOREVER}


def test_a_reconfigured_agent_keeps_its_id_tasks_results_and_suppressions(cluster, tmp_path):
    """Aurora's AURORA-409, Mesos's MESOS-9124, and the remedy that discarded running work."""
    framework, agent = cluster.start().framework(**DURABLE), cluster.agent
    lasting, ending, runs = Job(tmp_path), Job(tmp_path), tmp_path / "runs"
    framework.start(lasting.command, task_id="lasting")
    framework.start(f"echo run >> {runs}; {ending.command}", task_id="ending")
    offer = framework.offer(cpus=3)
    framework.send("SUPPRESS")
    framework.decline(offer)
    assert ending.alive()
    agent.kill()
    ending.finish()
    eventually(lambda: not ending.alive())

    agent.spawn(resources="cpus:4;mem:512;disk:1024;ports:[31000-31009]")
    assert agent.process.wait(DEADLINE) != 0
    complaint = agent.log.read_text().splitlines()[-1]
    assert "it lacks mem:512" in complaint
    assert "keeps its volumes" in complaint

    agent.start(resources="cpus:4;mem:2048;disk:1024;ports:[31000-31009]", attributes="rack:b")
    framework.status("ending", "TASK_FINISHED")
    assert runs.read_text() == "run\n"
    assert lasting.alive()
    framework.expect_no_offer()
    framework.send("REVIVE")
    offer = framework.offer(cpus=3.5, mem=2048 - 64)
    assert (offer.agent_id, offer.parts[0]["attributes"][0]["name"]) == (agent.id, "rack")


def first_sign(framework, task):
    return framework.status(task, where=lambda status: status["state"] != "TASK_STARTING")["state"]


def test_no_crash_during_a_launch_leaves_an_orphan(cluster, tmp_path, monkeypatch):
    """Marathon's issue 3418 and Mesos's MESOS-2367. Each agent recovers from the step before."""

    def crashing_at(step):
        with monkeypatch.context() as patch:
            script = Path(__file__).with_name("crash_in_launch.py")
            patch.setattr(server, "RUNRIG", (sys.executable, str(script), step))
            cluster.agent.restart()

    framework, jobs = cluster.start().framework(**DURABLE), {}
    try:
        for step in ("recorded", "sandbox", "started", "ordered"):
            cluster.agent.kill()
            eventually(lambda: not framework.held())
            crashing_at(step)
            main, stray = jobs[step] = Job(tmp_path), Job(tmp_path)
            framework.launch(
                f"touch {tmp_path}/{step}; {daemon(stray)}; {main.command}", task_id=step
            )
            assert cluster.agent.process.wait(DEADLINE) < 0
        cluster.agent.start()
        alive = [step for step in jobs if first_sign(framework, step) == "TASK_RUNNING"]
        assert alive in (["started"], ["started", "ordered"])  # The order may not have left yet.
        for step in alive:
            assert all(job.alive() for job in jobs[step])
            framework.kill(step)
            framework.status(step, "TASK_KILLED")
            assert not any(job.alive() for job in jobs[step])
        assert [step for step in jobs if (tmp_path / step).exists()] == alive
        framework.offer(cpus=4)
    finally:
        for _, stray in jobs.values():
            stray.finish()
