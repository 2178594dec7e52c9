"""Runrig's schema is Mesos's, with additions that cannot collide with it."""

import csv
from pathlib import Path

from runrig.wire import _descriptors

OPTIONAL_BESIDE_TARGET = {
    "mesos.v1.Offer.Operation.GrowVolume.addition",
    "mesos.v1.Offer.Operation.ShrinkVolume.subtract",
    "mesos.v1.master.Call.GrowVolume.addition",
    "mesos.v1.master.Call.ShrinkVolume.subtract",
}


def table(name):
    with (Path(__file__).with_name("mesos_schema") / name).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


MESOS_FIELDS = {
    "{package}.{message}.{field}".format(**row): (
        int(row["number"]),
        row["label"],
        row["type"],
        row["default"],
    )
    for row in table("fields.tsv")
    if row["field"]
}
MESOS_MEMBERS = {"{enum}.{name}".format(**row): int(row["number"]) for row in table("enums.tsv")}


def our_messages():
    pending = [(file.package, m) for file in _descriptors.files() for m in file.message_type]
    while pending:
        scope, message = pending.pop()
        yield f"{scope}.{message.name}", message
        pending += [(f"{scope}.{message.name}", nested) for nested in message.nested_type]


def our_fields():
    maps = {f".{name}" for name, message in our_messages() if message.options.map_entry}
    found = {}
    for name, message in our_messages():
        for field in message.field:
            label = field.Label.Name(field.label).removeprefix("LABEL_").lower()
            if field.HasField("oneof_index"):
                label = f"oneof:{message.oneof_decl[field.oneof_index].name}"
            elif field.type_name in maps:
                label = "map"
            kind = field.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind += field.type_name.replace(".", ":", 1)
            found[f"{name}.{field.name}"] = (field.number, label, kind, field.default_value)
    return found


def our_members():
    scopes = [*((file.package, file) for file in _descriptors.files()), *our_messages()]
    return {
        f"{name}.{enum.name}.{member.name}": member.number
        for name, scope in scopes
        for enum in scope.enum_type
        for member in enum.value
    }


def test_every_field_has_its_number_label_type_and_default_from_mesos():
    expected = dict(MESOS_FIELDS)
    for name in OPTIONAL_BESIDE_TARGET:
        number, _, kind, default = expected[name]
        expected[name] = (number, "optional", kind, default)
    ours = our_fields()
    assert {name: ours.get(name) for name in expected} == expected


def test_every_enum_member_has_its_number_from_mesos():
    ours = our_members()
    assert {name: ours.get(name) for name in MESOS_MEMBERS} == MESOS_MEMBERS


def test_fields_added_to_messages_of_mesos_are_optional_and_numbered_from_1000():
    messages = {name.rpartition(".")[0] for name in MESOS_FIELDS}
    added = {
        name: (number, label)
        for name, (number, label, *_) in our_fields().items()
        if name not in MESOS_FIELDS and name.rpartition(".")[0] in messages
    }
    assert added["mesos.v1.scheduler.Call.unsuppress"] == (1000, "optional")
    assert not [name for name, (n, label) in added.items() if n < 1000 or label == "required"]


def test_members_added_to_enums_of_mesos_are_numbered_from_1000():
    enums = {name.rpartition(".")[0] for name in MESOS_MEMBERS}
    added = {
        name: number
        for name, number in our_members().items()
        if name not in MESOS_MEMBERS and name.rpartition(".")[0] in enums
    }
    assert added["mesos.v1.scheduler.Call.Type.CLEAR_FILTER"] == 1001
    assert min(added.values()) >= 1000
