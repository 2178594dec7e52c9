"""The framing of event streams."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runrig.wire import recordio
from runrig.wire.codec import WireError


def test_a_record_is_its_length_a_newline_and_its_bytes():
    assert recordio.frame(b"two\nlines") == b"9\ntwo\nlines"


@given(st.lists(st.binary() | st.just(b"3\n12\n")), st.data())
def test_records_are_found_however_the_stream_is_cut(records, data):
    stream = b"".join(map(recordio.frame, records))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    reader = recordio.Reader()
    pieces = [stream[start:end] for start, end in itertools.pairwise([0, *cuts, len(stream)])]
    assert [record for piece in pieces for record in reader.feed(piece)] == records


def test_a_record_arrives_with_its_last_byte():
    reader = recordio.Reader()
    assert [reader.feed(bytes([byte])) for byte in b"2\nok"] == [[], [], [], [b"ok"]]


@pytest.mark.parametrize("data", [b"\n", b"-1\n", b"0x10\n", b" 1\n", b"<html>" * 4, b"1" * 21])
def test_a_stream_that_does_not_start_with_a_length_is_refused(data):
    with pytest.raises(WireError, match="not with its length"):
        recordio.Reader().feed(data)


def test_an_overlong_record_is_refused_before_it_arrives():
    reader = recordio.Reader(max_record_bytes=3)
    assert reader.feed(b"3\nabc") == [b"abc"]
    with pytest.raises(WireError, match="4 bytes; the limit is 3"):
        reader.feed(b"4\n")
