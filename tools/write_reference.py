"""Write docs/reference.md from the docstrings. A test fails while the page is out of date."""

import inspect
import re
from pathlib import Path

import plait

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MODULES = [plait, plait.aot, plait.compat, plait.distributed]
OPENING = "# Reference\n\nWritten from the docstrings by `python tools/write_reference.py`.\n"


def entry(name, item):
    signature = inspect.signature(item)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    call = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    call = re.sub(r"<function (\w+) at \w+>", r"\1", call)
    text = inspect.cleandoc(item.__doc__).replace("\nArgs:", "")
    text = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", text, flags=re.MULTILINE).replace(
        "\n        ", "\n  "
    )
    return f"### {name}\n\n`{name}{call}`\n\n{text}\n"


def reference():
    sections = [OPENING]
    for module in MODULES:
        sections.append(f"## {module.__name__}\n")
        items = {name: getattr(module, name) for name in module.__all__}
        sections += [entry(name, item) for name, item in items.items() if callable(item)]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference())
