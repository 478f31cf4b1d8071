"""The README and the manual: their examples run, and their links and source paths exist."""

import re
from pathlib import Path

import pytest
import torch
import write_reference

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = ("src", "tests", "tools", "benchmarks", "examples", "docs")
# Paths that the pages name, but that are not in this repository.
FOREIGN_PATHS = {"script.py", "test/functorch/test_eager_transforms.py"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def source_paths(text):
    """Return the source files and folders that are named in code spans and shell blocks."""
    spans = re.findall(r"`([^`\n]+)`", FENCED.sub("", text))
    commands = re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    words = re.findall(r"[\w./-]+", " ".join([*spans, *commands]))
    return {
        word
        for word in words
        if re.fullmatch(r"\w[\w./]*(\w\.py|\w\.cpp|\w\w/)", word)
        or word.startswith(tuple(f"{folder}/" for folder in FOLDERS))
    }


def missing_paths(text):
    """Return the named paths that do not exist. A path may leave out its leading folders."""
    known = [
        f"/{path.relative_to(ROOT).as_posix()}"
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    ]
    return sorted(
        path
        for path in source_paths(text) - FOREIGN_PATHS
        if not any(f"/{path.rstrip('/')}/" in f"{file}/" for file in known)
    )


# `test_architecture.py` runs that page, in a process of its own.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text()) and page.stem != "architecture"],
    ids=lambda page: page.name,
)
def test_examples_run(page):
    torch.set_default_dtype(torch.float32)
    text, scope = page.read_text(), {"__name__": "example"}
    for example in EXAMPLE.finditer(text):
        # Blank lines in front make a traceback name the right line of the page.
        source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        exec(compile(source, str(page), "exec"), scope)


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)[^)]*\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_source_paths_exist(page):
    assert missing_paths(page.read_text()) == []


def test_a_moved_path_is_noticed():
    text = """
`src/plait/ir/`, `ir/graph.py`, `graph.py` and `src/plait/ops` exist, and `a / b` is no path.
`src/plait/gone`, `ops/graph.py`, `raph.py` and `tracing/gone/` do not exist.
```sh
python tools/gone.py
```
"""
    gone = ["ops/graph.py", "raph.py", "src/plait/gone", "tools/gone.py", "tracing/gone/"]
    assert missing_paths(text) == gone


def test_the_reference_follows_the_docstrings():
    assert write_reference.PAGE.read_text() == write_reference.reference()
