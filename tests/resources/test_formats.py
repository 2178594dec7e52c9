"""Resources as messages, in both reservation formats, and as text."""

import math

import pytest
from hypothesis import given
from msgspec.structs import replace

from runrig._internal.resources import Format, ResourceError, from_wire, to_wire
from runrig._internal.resources.text import parse_resources
from runrig.wire import codec, mesos
from tests.resources.model import (
    PURPOSE,
    SINGLE_STACKS,
    STATIC_STACKS,
    Reservation,
    bag,
    messages,
    ports,
    scalar,
    units,
    zones,
)

DEV = Reservation("DYNAMIC", "dev")
Disk = mesos.Resource.DiskInfo


@pytest.mark.parametrize("form", [Format.LEGACY, Format.REFINED, Format.ENDPOINT])
@given(messages())
def test_every_format_reads_back_as_the_same_resources(form, given_messages):
    resources = from_wire(given_messages)
    assert from_wire(to_wire(resources, form, "dev")) == resources


@given(messages())
def test_nothing_is_lost_or_written_twice(given_messages):
    written = to_wire(from_wire(given_messages))
    assert units(written) == units(given_messages)
    assert len({(message.name, message.reservations) for message in written}) == len(written)


@given(messages(SINGLE_STACKS))
def test_the_legacy_format_has_a_role_and_no_stack(given_messages):
    written = to_wire(from_wire(given_messages), Format.LEGACY)
    assert all(message.role and not message.reservations for message in written)


def test_a_dynamic_reservation_in_each_format():
    stacked = Reservation("DYNAMIC", "dev", "alice", PURPOSE)
    legacy = {"role": "dev", "reservation": Reservation(principal="alice", labels=PURPOSE)}
    resources = bag(scalar("cpus", 1, stacked))
    assert to_wire(resources, Format.REFINED) == (scalar("cpus", 1, stacked),)
    assert to_wire(resources, Format.LEGACY) == (scalar("cpus", 1, **legacy),)
    assert to_wire(resources, Format.ENDPOINT) == (scalar("cpus", 1, stacked, **legacy),)


def test_allocation_info_is_written_on_request_and_is_no_part_of_the_arithmetic():
    stamped = scalar("cpus", 1, allocation_info=mesos.Resource.AllocationInfo("dev"))
    assert to_wire(bag(scalar("cpus", 1)), role="dev") == (stamped,)
    assert to_wire(bag(stamped)) == (scalar("cpus", 1),)


@given(messages(STATIC_STACKS).filter(units))
def test_the_text_form_reads_back_as_the_same_resources(given_messages):
    resources = from_wire(given_messages)
    assert parse_resources(str(resources)).resources() == resources


@given(messages(STATIC_STACKS))
def test_the_json_form_of_the_flag_reads_back_as_the_same_resources(given_messages):
    text = b"[%b]" % b",".join(map(codec.encode, given_messages))
    assert parse_resources(text.decode()).resources() == from_wire(given_messages)


def volume_with_a_map():
    """Maps are the only part of a message that cannot be hashed."""
    text = b"""{"container_path": "data", "mode": "RW", "source": {"csi_volume": {
        "plugin_name": "p", "static_provisioning": {
            "volume_id": "v", "volume_capability": {"access_mode": {"mode": "UNKNOWN"}},
            "volume_context": {"a": "b"}}}}}"""
    disk = Disk(Disk.Persistence("v"), codec.decode(mesos.Volume, text))
    return scalar("disk", 1, DEV, disk=disk)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        *((scalar("cpus", n), "scalar.value") for n in (-0.0001, math.inf, math.nan, 1e13)),
        (scalar("", 1), "name is empty"),
        (mesos.Resource("cpus", "SCALAR"), "needs 'scalar'"),
        (replace(ports([(1, 2)]), scalar=mesos.Value.Scalar(1)), "no other value"),
        (mesos.Resource("rack", "TEXT"), "type must be"),
        (ports([(2, 1)]), "ends before it begins"),
        (ports([(1, 5), (5, 6)]), "overlaps"),
        (zones("aa"), "twice"),
        (scalar("cpus", 1, role="a b"), "role 'a b'"),
        (scalar("cpus", 1, DEV, role="ops"), "disagrees"),
        (scalar("cpus", 1, DEV, reservation=Reservation(principal="bob")), "disagrees"),
        (scalar("cpus", 1, reservation=Reservation()), "needs a role"),
        (scalar("cpus", 1, Reservation("DYNAMIC", "*")), "other than '*'"),
        (scalar("cpus", 1, DEV, Reservation("DYNAMIC", "devices")), "sub-role"),
        (scalar("cpus", 1, DEV, Reservation("STATIC", "dev/a")), "must be DYNAMIC"),
        (scalar("cpus", 1, DEV, disk=Disk(Disk.Persistence("v"))), "only the scalar"),
        (scalar("disk", 1, disk=Disk(Disk.Persistence("v"))), "reserved disk"),
        (scalar("disk", 1, shared=mesos.Resource.SharedInfo()), "can be shared"),
        (scalar("disk", 1, disk=Disk(source=Disk.Source("RAW"))), "not supported"),
        (scalar("disk", 1, provider_id=mesos.ResourceProviderID("p")), "not supported"),
        (volume_with_a_map(), "disk.volume.source"),
    ],
)
def test_an_invalid_resource_is_refused_by_name(message, cause):
    with pytest.raises(ResourceError) as refusal:
        bag(message)
    assert f"resource {message.name!r}" in str(refusal.value)
    assert cause in str(refusal.value)


def test_one_name_cannot_have_two_types():
    with pytest.raises(ResourceError, match="two types"):
        bag(scalar("ports", 1), ports([(1, 2)]))
