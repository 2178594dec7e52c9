"""Reading the manual as GitHub renders it."""

import functools
import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "benchmarks/**/*.md")
    for path in ROOT.glob(pattern)
)


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    titles = (tokens(page)[n + 1] for n, t in enumerate(tokens(page)) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.content.lower()).replace(" ", "-") for title in titles}


def blocks(page, language):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info == language]


def block(page, language, containing):
    (found,) = [text for text in blocks(page, language) if containing in text]
    return found
