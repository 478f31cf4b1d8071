"""Write docs/reference.md from the docstrings. A test fails while the page is out of date."""

import inspect
import re
import textwrap
from pathlib import Path

import plait

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MODULES = [plait, plait.aot, plait.compat, plait.debug, plait.distributed, plait.tree]
OPENING = """# Reference

Written from the docstrings by `python tools/write_reference.py`. The examples assume
`import torch, plait`, and the tests run them.

For a type checker, `compile`, `vmap` and `functionalize` keep the signature of their function. The
derivatives keep its parameters and return `Any`. For the derivative of an overloaded function, such
as `torch.pow`, mypy sees only the first overload: wrap the function in a lambda to use another.
"""


def entry(name, item):
    signature = inspect.signature(item)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    call = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    call = re.sub(r"<function (\w+) at \w+>", r"\1", call)
    return f"### {name}\n\n`{name}{call}`\n\n{markdown(item.__doc__)}\n"


def markdown(docstring):
    """Turn the `Args:` section into a list, and the closing `Example:` into a code block."""
    text, _, example = inspect.cleandoc(docstring).partition("\n\nExample:\n")
    text = text.replace("\nArgs:", "")
    text = re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", text, flags=re.MULTILINE)
    text = text.replace("\n        ", "\n  ")
    return f"{text}\n\n```pycon\n{textwrap.dedent(example)}\n```" if example else text


def reference():
    sections = [OPENING]
    for module in MODULES:
        sections.append(f"## {module.__name__}\n")
        items = {name: getattr(module, name) for name in module.__all__}
        sections += [entry(name, item) for name, item in items.items() if callable(item)]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference())
