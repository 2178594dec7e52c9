"""The limits of a TOML file, and the lines of its keys."""

from pathlib import Path

import pytest

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.jobs.job_file import JobFile
from runrig._internal.cli.toml_file import TomlFile

TEXT = """\
top = "[ # \\"" # it's ]
[a]
script = '''
[b]
key = 1'''''
list = [
  "]", [1], # [
]
  [ "b" ]
inline = { x = \"\"\"\\\"\"\"
\"\"\" }
key.x = 2"""


@pytest.mark.parametrize(
    ("key", "line"), [("top", 1), ("a.list", 6), ("b", 9), ("b.inline.x", 10), ("b.key", 12)]
)
def test_a_keys_line_is_not_confused_by_strings_comments_or_arrays(tmp_path, key, line):
    (path := tmp_path / "f.toml").write_text(TEXT)
    assert f"line {line}:" in str(TomlFile(path).mistake(tuple(key.split(".")), "wrong"))


def test_a_file_without_an_end_is_refused():
    with pytest.raises(CommandError, match="the limit is 2 MiB"):
        TomlFile(Path("/dev/zero"))


def test_too_many_jobs_are_refused_before_any_is_read(tmp_path):
    (path := tmp_path / "f.toml").write_text("".join(f"[jobs.j{n}]\n" for n in range(1001)))
    with pytest.raises(CommandError, match="has 1,001 jobs, and the limit is 1,000"):
        JobFile(str(path), {})
