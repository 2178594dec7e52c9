"""The room that a job has claimed goes to work which the guarantee covers."""

import pytest

from tests.preemption.lab import Lab

GPUS = "cpus:4;mem:8192;gpus:2"


def test_a_victim_that_needs_no_gpu_does_not_take_back_room_claimed_for_one():
    lab = Lab(GPUS)
    lab.role("ml", {"gpus": 2})
    lab.add("ann", gpus=1)
    victim, claimant = lab.add("ann", cpus=3), lab.add("ann", cpus=3, gpus=1)
    lab.advance(60)
    assert lab.losers() == [victim] and lab.counts(victim, claimant) == [0, 1]


def test_a_victim_larger_than_the_guarantee_does_not_take_back_its_room():
    lab = Lab(GPUS)
    lab.role("ml", {"cpus": 2})
    victim, claimant = lab.add("ann", cpus=3, gpus=1), lab.add("ann", 2, cpus=2, gpus=1)
    lab.advance(60)
    assert lab.losers() == [victim] and lab.running(claimant)


@pytest.mark.parametrize("size", [{"gpus": 1}, {}])
def test_a_task_that_may_take_the_margin_is_not_preempted_only_to_make_one(size):
    lab = Lab(GPUS)
    lab.role("ml", {"cpus": 1})
    guest, claimant = lab.add("gus", role="guest", cpus=3, **size), lab.add("ann")
    lab.advance(60)
    assert not lab.losers() and lab.counts(guest, claimant) == [1, 1]
