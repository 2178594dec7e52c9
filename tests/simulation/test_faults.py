"""The fault simulator finds nothing in the real cores, and does find bugs that are planted."""

import json
import logging
import os
import subprocess

import pytest

from runrig._internal.agent.core import operations, recovery
from runrig._internal.cli.simulate import main
from runrig._internal.master.core.agents.reports import Adopter
from runrig._internal.master.core.effects import Commit
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.simulation.faults.run import run
from tests.support.server import RUNRIG

SEEDS = (*range(3), 51, 197, 524, 1704)


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_is_clean_and_of_full_size(seed):
    result = run(seed)
    assert result.violation is None
    assert result.agents >= 5
    assert result.tasks >= 100
    assert result.faults.total() >= 10


def acknowledge_before_writing(patch):
    def commit(context, writes, apply, answer):
        context.outbox.commits.append(Commit(writes, lambda failure: None))
        apply()
        answer(None)

    patch.setattr(Context, "commit", commit)


def forget_exits_while_the_agent_was_down(patch):
    reconcile = recovery.Recovery.reconcile

    def only_the_running(self, found):
        ended = [report for report in found.reports if hasattr(report, "wait_status")]
        lost = [type(report)(report.container_id, None) for report in ended]
        reconcile(self, type(found)((*(r for r in found.reports if r not in ended), *lost)))

    patch.setattr(recovery.Recovery, "reconcile", only_the_running)


def overlook_the_tasks_that_an_agent_brings_back(patch):
    patch.setattr(Adopter, "_adopt_task", lambda *_: None)


def start_a_recovered_task_again(patch):
    reconcile = recovery.Recovery.reconcile

    def start_again(self, found):
        reconcile(self, found)
        for container in self._containers.values():
            self._context.emit(container.start_effect())

    patch.setattr(recovery.Recovery, "reconcile", start_again)


def erase_a_volume_that_was_resized(patch):
    take_effect = operations.Operations._take_effect

    def and_erase(self, conversion):
        take_effect(self, conversion)
        if self.queue[0].operation.type == "GROW_VOLUME":
            self._erase(next(iter(conversion.after)))

    patch.setattr(operations.Operations, "_take_effect", and_erase)


def keep_what_an_unreachable_task_held(patch):
    def end(self, task, state, *rest, real=Tasks.give_up):
        with patch.context() as inner:
            if state == "TASK_LOST":
                inner.setattr(Allocator, "release", lambda *_: None)
            real(self, task, state, *rest)

    patch.setattr(Tasks, "give_up", end)


def charge_nothing_for_an_outage(patch):
    patch.setattr(Adopter, "_charge_since", lambda *_: None)


def charge_returning_tasks_from_their_start(patch):
    charge = Adopter._charge_since
    patch.setattr(Adopter, "_charge_since", lambda self, _, *rest: charge(self, 0, *rest))


BUGS = {
    charge_nothing_for_an_outage: "differs from a recount",
    charge_returning_tasks_from_their_start: "differs from a recount",
    acknowledge_before_writing: "an acknowledged change is lost",
    forget_exits_while_the_agent_was_down: "the terminal status of task",
    overlook_the_tasks_that_an_agent_brings_back: "is overcommitted",
    start_a_recovered_task_again: "ran twice",
    erase_a_volume_that_was_resized: "is lost",
    keep_what_an_unreachable_task_held: "accounts",
}


@pytest.mark.parametrize("plant", BUGS)
def test_the_checker_catches_a_planted_bug(monkeypatch, plant):
    plant(monkeypatch)
    assert any(BUGS[plant] in (run(seed).violation or "") for seed in range(40))


def test_a_violation_exits_with_the_seed_that_replays_it(monkeypatch, capsys):
    start_a_recovered_task_again(monkeypatch)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert main(["--faults", "--seed", "7", "--runs", "20", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["violation"]
    assert main(["--faults", f"--seed={found['seed']}"]) == 1
    assert f"Violation with seed {found['seed']}: {found['text']}" in capsys.readouterr().out


def test_a_seed_tells_the_same_story_in_every_process():
    stories = [
        subprocess.check_output(
            [*RUNRIG, "simulate", "--faults", "--seed", "11", "--story"],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        )
        for hash_seed in "12"
    ]
    assert stories[0] == stories[1]
    assert stories[0].splitlines()[-1].startswith(b"No violation in 1 runs")
