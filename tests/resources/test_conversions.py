"""Reserving, creating and resizing change what resources are, never how much there is."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from msgspec.structs import replace

from runrig._internal.resources import ResourceError, from_wire, to_wire
from runrig._internal.resources.conversions import Operation, conversion_of
from runrig.wire import mesos
from tests.resources.model import STATIC_STACKS, Reservation, bag, messages, scalar, units

Disk = mesos.Resource.DiskInfo
DEV = Reservation("DYNAMIC", "dev")
PATH = Disk.Source("PATH", path=Disk.Source.Path("/mnt/a"))
MOUNT = Disk.Source("MOUNT", mount=Disk.Source.Mount("/mnt/b"))
SHARED = mesos.Resource.SharedInfo()


def disk(size, source=None):
    return scalar("disk", size, DEV, disk=source and Disk(source=source))


def volume(size, source=None, name="vol", path="data", **fields):
    info = Disk(Disk.Persistence(name), mesos.Volume(mode="RW", container_path=path), source)
    return scalar("disk", size, DEV, disk=info, **fields)


def reserve(*resources):
    return Operation("RESERVE", reserve=Operation.Reserve(resources=resources))


def unreserve(*resources):
    return Operation("UNRESERVE", unreserve=Operation.Unreserve(resources))


def create(*volumes):
    return Operation("CREATE", create=Operation.Create(volumes))


def destroy(*volumes):
    return Operation("DESTROY", destroy=Operation.Destroy(volumes))


def grow(old, **how):
    return Operation("GROW_VOLUME", grow_volume=Operation.GrowVolume(old, **how))


def shrink(old, **how):
    return Operation("SHRINK_VOLUME", shrink_volume=Operation.ShrinkVolume(old, **how))


def apply(total, operation):
    result = conversion_of(operation, total).applied_to(total)
    assert result.quantities == total.quantities
    return result


@given(messages(STATIC_STACKS).filter(units))
def test_unreserving_undoes_reserving(chosen):
    total = from_wire(chosen) + bag(scalar("gpus", 1))
    refinement = Reservation("DYNAMIC", "dev/a")
    refined = [replace(r, reservations=(*r.reservations, refinement)) for r in chosen]
    # One port may be both unreserved and dev's here, which no agent's is.
    assume(bag(*refined).quantities == bag(*chosen).quantities)
    reserved = apply(total, reserve(*refined))
    assert reserved == bag(*refined, scalar("gpus", 1))
    assert apply(reserved, unreserve(*refined)) == total


@pytest.mark.parametrize("source", [None, PATH], ids=["root", "PATH"])
@given(sizes=st.lists(st.integers(1, 100_000), min_size=2, max_size=2, unique=True))
def test_a_volume_is_created_resized_either_way_and_destroyed(source, sizes):
    small, large = (n / 1000 for n in sorted(sizes))
    old, new, difference = volume(small, source), volume(large, source), large - small
    empty = bag(disk(100, source))

    created = apply(empty, create(old))
    assert created == bag(old, disk(100 - small, source))
    grown = apply(created, grow(old, addition=disk(difference, source)))
    assert grown == apply(created, grow(old, target=new)) == bag(new, disk(100 - large, source))
    assert apply(grown, shrink(new, subtract=mesos.Value.Scalar(difference))) == created
    assert apply(grown, shrink(new, target=old)) == created
    assert apply(grown, destroy(new)) == empty


def test_volumes_and_mount_disks_cannot_be_divided():
    assert not bag(volume(10)).contains(bag(volume(5)))
    assert not bag(disk(10, MOUNT)).contains(bag(disk(5, MOUNT)))
    assert bag(disk(10, PATH)).contains(bag(disk(5, PATH)))
    assert apply(bag(disk(10, MOUNT)), create(volume(10, MOUNT))) == bag(volume(10, MOUNT))


def test_a_shared_volume_counts_once_however_many_hold_it():
    one = bag(volume(10, shared=SHARED))
    two = one + one
    assert two.scalars == one.scalars
    assert to_wire(two) == to_wire(one)
    assert two - one == one


def test_the_order_of_labels_and_the_place_of_a_volume_make_no_difference():
    a, b = mesos.Label("a"), mesos.Label("b")
    ab, ba = (scalar("cpus", 1, replace(DEV, labels=mesos.Labels(x))) for x in [(a, b), (b, a)])
    assert apply(bag(ab), unreserve(ba)) == bag(scalar("cpus", 1))
    assert apply(bag(volume(10)), destroy(volume(10, path="elsewhere"))) == bag(disk(10))


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (Operation(), "no known type"),
        (Operation("RESERVE"), "'reserve'"),
        (Operation("CREATE_DISK"), "not supported"),
        (reserve(), "resources is empty"),
        (reserve(scalar("cpus", 1)), "no dynamic reservation"),
        (reserve(scalar("cpus", 2, DEV)), "cpus:1 is missing"),
        (unreserve(volume(10)), "is a persistent volume"),
        (create(disk(1)), "not a persistent volume"),
        (create(volume(1)), "already has the volume 'vol'"),
        (create(volume(1, name="new"), volume(2, name="new")), "already has the volume 'new'"),
        (create(volume(1, name="new"), volume(1, name="new")), "twice"),
        (create(volume(1, name="../up")), "disk.persistence.id"),
        (create(volume(1, name="new", path="../up")), "container_path"),
        (create(volume(5, MOUNT, name="half")), "is missing"),
        (destroy(volume(10, name="other")), "is missing"),
        (grow(volume(10)), "exactly one"),
        (grow(volume(10), addition=disk(1), target=volume(11)), "exactly one"),
        (grow(volume(10), addition=disk(1, PATH)), "addition must be"),
        (grow(volume(10), addition=disk(11)), "is missing"),
        (grow(volume(10), target=volume(10)), "larger"),
        (grow(volume(10), target=volume(11, name="other")), "only its size changed"),
        (grow(volume(10, shared=SHARED), addition=disk(1)), "is shared"),
        (grow(volume(10, MOUNT), addition=disk(1)), "MOUNT"),
        (shrink(volume(10)), "exactly one"),
        (shrink(volume(10), subtract=mesos.Value.Scalar(10)), "above 0"),
        (shrink(volume(10), subtract=mesos.Value.Scalar(-1)), "subtract.value"),
        (shrink(volume(10), target=volume(11)), "below the present 10"),
    ],
)
def test_an_impossible_operation_is_refused_with_its_cause(operation, cause):
    total = bag(scalar("cpus", 1), volume(10), disk(10), disk(10, MOUNT))
    with pytest.raises(ResourceError, match=cause):
        apply(total, operation)
