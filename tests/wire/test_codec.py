"""Messages to bytes and back."""

import contextlib
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runrig.wire import codec, mesos, scheduler
from runrig.wire.codec import JSON, PROTOBUF, WireError
from tests.support import protowire
from tests.wire.examples import MESSAGES, MODULES, examples

CALLS = examples(scheduler.Call)

both_encodings = pytest.mark.parametrize("media_type", [JSON, PROTOBUF])


def from_json(message, document):
    return codec.decode(message, json.dumps(document).encode())


@both_encodings
@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_every_message_survives_a_round_trip(module, media_type):
    assert MESSAGES[module]
    for message in MESSAGES[module]:
        for example in examples(message):
            assert codec.decode(message, codec.encode(example, media_type), media_type) == example


@both_encodings
@given(text=st.text(), data=st.binary(), number=st.floats(allow_nan=False, allow_infinity=False))
def test_any_text_bytes_and_number_survive(media_type, text, data, number):
    status = mesos.TaskStatus(mesos.TaskID(text), "TASK_RUNNING", data=data, timestamp=number)
    assert codec.decode(mesos.TaskStatus, codec.encode(status, media_type), media_type) == status


@both_encodings
def test_an_infinite_limit_survives(media_type):
    limit = mesos.Value.Scalar(math.inf)
    assert codec.decode(mesos.Value.Scalar, codec.encode(limit, media_type), media_type) == limit


@pytest.mark.parametrize("text", [b'"Infinity"', b"1e999"])
def test_infinity_in_json(text):
    assert codec.decode(mesos.Value.Scalar, b'{"value":%b}' % text).value == math.inf


@given(st.text() | st.just('{"value":null}'))
def test_json_is_one_line_of_ascii(text):
    encoded = codec.encode(mesos.TaskID(text))
    assert encoded.isascii() and b"\n" not in encoded
    assert json.loads(encoded) == {"value": text}


def test_json_has_numbers_for_long_integers_names_for_enums_and_base64_for_bytes():
    status = mesos.TaskStatus(
        mesos.TaskID("t"), "TASK_LOST", uuid=b"\xff\xfe", unreachable_time=mesos.TimeInfo(2**60)
    )
    assert json.loads(codec.encode(status)) == {
        "task_id": {"value": "t"},
        "state": "TASK_LOST",
        "uuid": "//4=",
        "unreachable_time": {"nanoseconds": 2**60},
    }


@pytest.mark.parametrize(
    ("sloppy", "tidy"),
    [
        ({"id": None, "roles": None, "labels": {"labels": None}}, {"labels": {}}),
        ({"novelty": {"deep": [1, {}]}}, {}),
        ({"capabilities": [{"type": "FROM_THE_FUTURE"}]}, {"capabilities": [{}]}),
        ({"failover_timeout": "1.5"}, {"failover_timeout": 1.5}),
        ({"checkpoint": "true"}, {"checkpoint": True}),
        ({"roles": "dev"}, {"roles": ["dev"]}),
        ({"capabilities": {"type": "MULTI_ROLE"}}, {"capabilities": [{"type": "MULTI_ROLE"}]}),
        (
            {"offer_filters": {"dev": {"min_allocatable_resources": {"quantities": None}}}},
            {"offer_filters": {"dev": {"min_allocatable_resources": {}}}},
        ),
    ],
    ids=str,
)
def test_json_is_read_leniently(sloppy, tidy):
    base = {"user": "u", "name": "n"}
    read = from_json(mesos.FrameworkInfo, base | sloppy)
    assert json.loads(codec.encode(read)) == base | tidy


def test_leniency_in_one_field_does_not_change_the_others():
    status = {"task_id": {"value": "12"}, "state": "TASK_LOST", "data": "AP8=", "message": "null"}
    strict = from_json(mesos.TaskStatus, status)
    assert from_json(mesos.TaskStatus, status | {"reason": "REASON_UNHEARD_OF"}) == strict
    assert (strict.data, strict.message) == (b"\0\xff", "null")


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b'{"kill":{}}', "task_id"),
        (b'{"kill":{"task_id":null}}', "task_id"),
        (b'{"kill":{"task_id":{"value":5}}}', "kill.task_id.value"),
        (b'{"decline":{"filters":{"refuse_seconds":"soon"}}}', "refuse_seconds"),
        (b'{"decline":{"filters":{"refuse_seconds":%d}}}' % 10**400, "refuse_seconds"),
        (b'{"decline":{"filters":{"refuse_seconds":NaN}}}', "refuse_seconds"),
        (b'{"message":{"data":"*"}}', "message.data"),
        (b"[]", "object"),
        (b'{"type":', "truncated"),
        (b'{"framework_id":{"value":"\xff"}}', "(?i)utf-8"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_json_is_refused_with_its_cause(data, named):
    with pytest.raises(WireError, match=named):
        codec.decode(scheduler.Call, data)


def test_bad_protobuf_is_refused_with_its_cause():
    for data, named in [
        (b"\xff\xff", "mesos.v1.scheduler.Call"),
        (protowire.encode({6: {}}), "task_id"),
        (protowire.encode({1: {1: b"\xff"}}), "framework_id.value"),
    ]:
        with pytest.raises(WireError, match=named):
            codec.decode(scheduler.Call, data, PROTOBUF)


def test_unknown_protobuf_fields_and_enum_members_are_left_out():
    data = protowire.encode({1: {1: "id", 77: "novel"}, 2: 999, 555: 1})
    call = codec.decode(scheduler.Call, data, PROTOBUF)
    assert call == scheduler.Call(framework_id=mesos.FrameworkID("id"))


@both_encodings
@given(data=st.data())
def test_a_damaged_message_is_decoded_or_refused_but_raises_nothing_else(media_type, data):
    example = data.draw(st.sampled_from(CALLS))
    damaged = bytearray(codec.encode(example, media_type))
    start = data.draw(st.integers(0, len(damaged)))
    damaged[start : start + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    with contextlib.suppress(WireError):
        assert isinstance(codec.decode(scheduler.Call, bytes(damaged), media_type), scheduler.Call)


def nested_container_id(depth, media_type):
    value, parent = (1, 2) if media_type == PROTOBUF else ("value", "parent")
    message = {value: "c"}
    for _ in range(depth - 1):
        message = {value: "c", parent: message}
    return protowire.encode(message) if media_type == PROTOBUF else json.dumps(message).encode()


@both_encodings
def test_nesting_has_a_limit(media_type):
    assert codec.decode(mesos.ContainerID, nested_container_id(100, media_type), media_type).parent
    with pytest.raises(WireError, match="nested more than 100 deep"):
        codec.decode(mesos.ContainerID, nested_container_id(102, media_type), media_type)


def test_nesting_in_an_unknown_field_counts_too():
    with pytest.raises(WireError, match="nested more than 100 deep"):
        codec.decode(mesos.TaskID, b'{"value":"t","x":' + b"[" * 1_000_000)


@given(st.text('[{"\\', min_size=1, max_size=5))
def test_brackets_in_text_are_not_nesting(piece):
    labels = mesos.Labels((mesos.Label(piece * 200, piece),) * 150)
    assert codec.decode(mesos.Labels, codec.encode(labels)) == labels
