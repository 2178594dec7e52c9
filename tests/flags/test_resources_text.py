import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runrig._internal.resources import ResourceError
from runrig._internal.resources.summary import summarise_attributes
from runrig._internal.resources.text import attributes_text, parse_attributes, parse_resources


def disk(**fields):
    return json.dumps([{"name": "disk", "type": "SCALAR", "scalar": {"value": 9}} | fields])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "nothing"),
        ("cpus:0.1;cpus:0.2;mem:1e3", "cpus:0.3;mem:1000"),
        (" cpus : 1 ; cpus(dev/a):3; cpus(*):1;", "cpus:2;cpus(dev/a):3"),
        ("ports:[7-9, 1-3,2-6];bugs:{b, a}", "ports:[1-9];bugs:{a, b}"),
        ("cpus:1\nports:[1-2,\n 5-6]\n\nmem:2", "cpus:1;ports:[1-2, 5-6];mem:2"),
        (disk(disk={"source": {"type": "MOUNT", "mount": {"root": "/m"}}}), "disk[MOUNT:/m]:9"),
        (
            disk(role="db", disk={"source": {"type": "PATH", "path": {"root": "/p"}}}),
            "disk(db)[PATH:/p]:9",
        ),
    ],
)
def test_resources(text, expected):
    assert repr(parse_resources(text).resources()) == expected


def test_a_name_is_mentioned_even_with_nothing_of_it():
    declared = parse_resources("cpus:0;ports:[];mem(eng):4")
    assert declared.names == {"cpus", "ports", "mem"}
    assert repr(declared.resources()) == "mem(eng):4"


def test_the_default_role_takes_only_what_names_no_role():
    declared = parse_resources("cpus:1;cpus(*):2;cpus(b):3")
    assert repr(declared.resources("a")) == "cpus(a):1;cpus:2;cpus(b):3"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("cpus=4", "write as in 'cpus:4;mem:4096'"),
        ("cpus:4,mem:1024", "put ';' between"),
        ("cpus:4 mem:1024", "put ';' between"),
        ("ports:[1-2],mem:1", "put ';' between"),
        ("mem:4GB", "megabytes without a unit"),
        ("cpus:-1", "write a number"),
        ("cpus:nan", "write a number"),
        ("cpus:1,5", "write a number"),
        ("cpus:1e99", "from 0 to"),
        ("cpus:[1-2]", "write a number"),
        ("gpus:0.5", "a whole number"),
        ("ports:31000-32000", "ports:[31000-32000"),
        ("ports:[9-1]", "rising ranges"),
        ("ports:[80]", "rising ranges"),
        ("cpus(dev:1", "NAME(ROLE)"),
        ("cpus(-x):1", "role '-x'"),
        ("a:1;a:{b}", "two types"),
        ("{}", "a JSON array"),
        ('[{"name": "cpus"}]', "`type`"),
        (disk(role="a", reservation={}), "dynamic reservation"),
        (disk(role="a", disk={"persistence": {"id": "v"}}), "persistent volume"),
        (disk(revocable={}), "revocable"),
        (disk(disk={"source": {"type": "MOUNT"}}), "disk.source.mount.root"),
        (disk(disk={"source": {"type": "RAW"}}), "RAW is not supported"),
    ],
)
def test_mistakes_say_what_to_write(text, advice):
    with pytest.raises(ResourceError) as caught:
        parse_resources(text)
    assert advice in str(caught.value)


def test_attributes():
    attributes = parse_attributes("rack:r1;level:3;slots:[1-2,4-5];url:http://x:1;cold:-3")
    assert summarise_attributes(attributes) == {
        "rack": "r1",
        "level": 3,
        "slots": "[1-2, 4-5]",
        "url": "http://x:1",
        "cold": "-3",
    }
    assert parse_attributes(attributes_text(attributes)) == attributes


@pytest.mark.parametrize(
    "text", ["rack", "rack:", ":r1", "rack:{a,b}", "rack:[a]", "n:" + "9" * 400]
)
def test_what_is_no_attribute(text):
    with pytest.raises(ResourceError, match="write"):
        parse_attributes(text)


@given(st.lists(st.sampled_from(["cpus", "ports", "x", "1", "0.5", "\udcff", *":;,-()[]{}* \n"])))
def test_any_text_is_parsed_or_refused_in_one_line(pieces):
    try:
        declared = parse_resources("".join(pieces))
    except ResourceError as error:
        assert "\n" not in str(error)
    else:
        assert {kind.name for kind in declared.resources()} <= declared.names
