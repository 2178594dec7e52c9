import pytest
from hypothesis import given
from hypothesis import strategies as st

from runrig._internal.agent.config import AgentConfig
from runrig._internal.base import units as units
from runrig._internal.flags.fields import flags_of
from runrig._internal.master.config import MasterConfig


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("50ms", 0.05),
        ("1.5secs", 1.5),
        ("5mins", 300),
        ("2weeks", 1209600),
        ("1h30m", 5400),
        ("0ns", 0),
    ],
)
def test_times(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "15", "secs", "-1secs", "1e9secs", "infsecs", "1mon", "1h30", "9" * 400 + "s"]
)
def test_what_is_no_time(text):
    with pytest.raises(ValueError, match="write a time"):
        units.parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [("7B", 7), ("512M", 2**29), ("2GB", 2**31), ("2GiB", 2**31), ("1.5g", 3 * 2**29)],
)
def test_sizes(text, size):
    assert units.parse_size(text) == size


@pytest.mark.parametrize("text", ["", "512", "G", "-1G", "1X", "1GBs", "9" * 400 + "B"])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="write a size"):
        units.parse_size(text)


@given(st.integers(0, 10**9), st.integers(0, 2**53))
def test_times_and_sizes_read_back_as_they_are_shown(milliseconds, size):
    assert units.parse_duration(units.duration_text(milliseconds / 1000)) == milliseconds / 1000
    assert units.parse_size(units.size_text(size)) == size


def test_defaults_read_back_as_they_are_shown():
    for flag in flags_of(MasterConfig).values():
        if flag.default is not None:
            assert flag.parser.parse(flag.parser.show(flag.default)) == flag.default


@given(
    st.sampled_from(sorted(flags_of(MasterConfig))), st.text("0159.,;:=|[]{}()-*e sm\n\0é\udcff")
)
def test_any_text_is_parsed_or_refused_as_a_value_error(name, text):
    parser = flags_of(MasterConfig)[name].parser
    try:
        shown = parser.show(parser.parse(text))
    except ValueError as error:
        assert str(error)
    else:
        assert shown.isprintable()


VARIABLES = flags_of(AgentConfig)["executor_environment_variables"].parser


def test_executor_variables_may_be_a_bare_path(tmp_path):
    (path := tmp_path / "variables.json").write_bytes(b'\xef\xbb\xbf{"A": "b"}\r\n')
    assert VARIABLES.parse(str(path)) == {"A": "b"}


@pytest.mark.parametrize("text", ['{"": "x"}', '{"A=B": "x"}', r'{"A": "\u0000"}'])
def test_executor_variables_with_which_no_task_could_start(text):
    with pytest.raises(ValueError, match="is empty, has an '=', or has a NUL"):
        VARIABLES.parse(text)
