"""The manual's examples run, and its links lead somewhere.

A page's Python blocks run in order, in one namespace, with no pool open at the start. The line before a block may be
`<!-- gpu -->` if it needs a GPU, or `<!-- not run -->` if it cannot run on one machine.
"""

import gc
import re
from typing import NamedTuple

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^(?:<!-- (?P<mark>.*) -->\n)?```(?P<language>\w*)\n(?P<text>(?s:.*?))^```$", re.MULTILINE)


class Block(NamedTuple):
    mark: str | None
    source: str


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page):
    """Each source starts with blank lines, so that a traceback shows the page's own line."""
    text = page.read_text()
    return [
        Block(found["mark"], "\n" * text.count("\n", 0, found.start("text")) + found["text"])
        for found in FENCED.finditer(text)
        if found["language"] == "python"
    ]


def pages_with(mark):
    return [page for page in PAGES if any(block.mark == mark for block in blocks_of(page))]


def run(page, marks):
    namespace = {"__name__": "page"}
    for block in blocks_of(page):
        if block.mark in marks:
            exec(compile(block.source, str(page), "exec"), namespace)
    namespace.update(dict.fromkeys(namespace))  # The names stay, since torch.compile deletes its own later.
    gc.collect()  # A later test's audit must not see this page's memory go.


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    """The names that GitHub gives to headings."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Each relative link, as the file that it names and the anchor, if any."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@pytest.mark.parametrize("page", pages_with(None), ids=name_of)
def test_examples_run(page):
    run(page, {None})


@pytest.mark.gpu
@pytest.mark.parametrize("page", pages_with("gpu"), ids=name_of)
def test_gpu_examples_run(page):
    run(page, {None, "gpu"})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_example_is_left_out_by_mistake(page):
    blocks = blocks_of(page)
    assert len(blocks) == len(re.findall(r"(?:```|~~~) *py", page.read_text(), re.IGNORECASE))
    for block in blocks:
        assert block.mark in (None, "gpu", "not run")
        compile(block.source, str(page), "exec")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    for path, anchor in links_of(page):
        assert path.exists()
        assert not anchor or anchor in anchors_of(path)
