"""Finding the last lines of a log."""

from hypothesis import given
from hypothesis import strategies as st

from runrig._internal.jobs.client.reader import OutputPart
from runrig._internal.jobs.client.tails import skip_to_last_lines
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame

BLOCK = 3000


class Reader:
    """Serves one log, less the bytes that a cap has `dropped`. Each answer first breaks once."""

    def __init__(self, log, dropped=0):
        self.log, self.dropped, self.served = log, dropped, 0

    def read(self, parts):
        for part in parts:
            starts = range(max(part.offset, self.dropped), len(self.log), BLOCK)
            data = [Frame(frames.DATA, self.log[at : at + BLOCK], at) for at in starts]
            self.served += sum(len(frame.data) for frame in data)
            end = Frame(frames.END, number=len(self.log))
            yield part, iter([*data[:1], Frame(frames.AGAIN), *data, end])

    def tail(self, lines):
        part = OutputPart({}, "stdout")
        skip_to_last_lines(self, [part], lines)
        return self.log[part.offset :]


@given(st.lists(st.sampled_from([0, 1, 4095, 4096, 40_000]), max_size=8), st.integers(0, 9))
def test_it_finds_what_tail_prints(lengths, lines):
    log = b"\n".join(b"x" * length for length in lengths)
    assert Reader(log).tail(lines) == b"".join(log.splitlines(True)[-lines:] if lines else [])


def test_little_of_a_long_log_is_read():
    reader = Reader(b"line\n" * 10**6)
    assert reader.tail(3) == b"line\n" * 3
    assert reader.served < 10_000


def test_what_a_cap_dropped_counts_only_if_it_is_wanted():
    reader = Reader(b"line\n" * 10_000, dropped=49_000)
    assert reader.tail(2) == b"line\n" * 2
    assert reader.tail(500) == reader.log
