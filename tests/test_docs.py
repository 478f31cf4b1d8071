"""The Python examples in the README and the manual run, top to bottom on each page."""

import re
from pathlib import Path

import pytest
import torch
import write_reference

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page):
    torch.set_default_dtype(torch.float32)
    text, scope = page.read_text(), {"__name__": "example"}
    for example in EXAMPLE.finditer(text):
        # Blank lines in front make a traceback name the right line of the page.
        source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        exec(compile(source, str(page), "exec"), scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", EXAMPLE.sub("", page.read_text()))
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", prose):
        assert (page.parent / target).exists(), target


def test_the_reference_follows_the_docstrings():
    assert write_reference.PAGE.read_text() == write_reference.reference()
