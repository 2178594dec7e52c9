"""Room that is held idle for a guarantee."""

import pytest

from tests.master.world import want
from tests.preemption.scenes import borrower, driven, lending


@pytest.mark.parametrize("states_demand", [True, False])
def test_room_that_gathers_for_a_starving_request_is_still_open_to_the_guarantee(states_demand):
    world = lending(2, guarantees={"owner": 4}, preemption="off")
    guest, _ = borrower(world, 1, cpus=4)
    guest.request(want(4))
    world.advance(60)
    assert world.allocator.earmarks
    owner = driven(world, "owner", want(4)) if states_demand else world.framework("owner")
    assert (owner.amount("cpus"), guest.amount("cpus")) == (4, 0)
