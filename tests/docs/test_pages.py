"""Every page's links lead somewhere, and the real parsers take its examples."""

import ast
import re
import shlex
import string
import tomllib

import pytest

from runrig._internal.flags.catalog import Catalog
from tests.docs.pages import PAGES, ROOT, anchors, blocks, links
from tools import render_reference
from tools.command_lines import command_lines

PRIVATE = ROOT / "src/runrig/_internal"
PLACEHOLDERS = {"LOAD": "2", "POLICY": "--no-guarantees"}


def test_the_reference_is_what_the_commands_say():
    assert render_reference.DESTINATION.read_text() == render_reference.render(), "make reference"


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = (ROOT / page).parent / path if path else ROOT / page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    assert [link for link in links(page) if "://" not in link and not resolves(page, link)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`([\w/]+/\w+\.py)`", (ROOT / page).read_text())
    roots = (ROOT, ROOT / "src", PRIVATE, PRIVATE / "queue/core", (ROOT / page).parent)
    assert [path for path in named if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_classes_that_a_maintainers_page_names_exist(page):
    source = "".join(path.read_text() for path in PRIVATE.rglob("*.py"))
    named = re.findall(r"`([A-Z][a-z]\w+)[`.]", (ROOT / page).read_text())
    assert set(named) - set(re.findall(r"^class (\w+)", source, re.M)) == set()


def runrig_commands(page):
    """The words after each `runrig` that begins a command, up to a pipe or the like."""
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    script = re.sub(r"\$\(.*?\)", "OUTPUT", script).replace("--zk=file://", "--zk=zk://host:2181")
    variables = dict(re.findall(r"^(?:export )?(\w+)=(\S+)", script, re.M))
    for rest in re.findall(r"(?:^ *|&& |sudo )(?=runrig (.*))", script, re.M):
        lexer = shlex.shlex(string.Template(rest).safe_substitute(variables), None, True, True)
        lexer.whitespace_split = True
        words = [*(PLACEHOLDERS.get(word, word) for word in lexer), ";"]
        yield words[: next(n for n, word in enumerate(words) if set(word) <= set("&|;<>"))]


@pytest.mark.parametrize(
    "words", [words for page in PAGES for words in runrig_commands(page)], ids=" ".join
)
def test_commands_parse(words):
    name, *arguments = words[: words.index("--")] if "--" in words else words
    reader = command_lines()["simulate --faults" if "--faults" in words else name].reader
    if isinstance(reader, Catalog):
        has_trace = name == "simulate" and "--faults" not in words
        settings = reader.from_command_line(arguments[has_trace:])
        files = [s for s in settings if s.name != "work_dir" and re.match("/|file:", str(s.value))]
        assert [setting for setting in files if setting.name not in reader] == []
        _, warnings = reader.resolve(setting for setting in settings if setting not in files)
        assert warnings == []
    else:
        assert reader.parse_known_args(arguments)[1] == []


@pytest.mark.parametrize(("language", "parse"), [("python", ast.parse), ("toml", tomllib.loads)])
def test_code_parses(language, parse):
    parsed = [parse(text) for page in PAGES for text in blocks(page, language)]
    assert parsed
