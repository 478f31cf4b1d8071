"""The examples of `docs/architecture.md` print what the page shows, and its new primitive works."""

import json
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "architecture.md"
# Each example, with the output that the page shows after it, if any.
EXAMPLES = re.findall(
    r"^```python\n(.*?)^```\n(?:```text\n(.*?)^```)?", PAGE.read_text(), re.MULTILINE | re.DOTALL
)
# The page replaces the rule for `roll`, so it runs in a process of its own.
RUNNER = """
import contextlib, io, json, pathlib, sys
from plait.backends.native import disk

disk.folder = lambda: pathlib.Path(sys.argv[1])
scope, printed = {"__name__": "__main__"}, []
for source in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(source, "page.py", "exec"), scope)
    printed.append(output.getvalue())
json.dump(printed, sys.stdout)
"""
# An axis of 5 is unrolled, and one of 40 is a loop. The expected values use no `roll`.
MORE_OF_ROLL = """
import pathlib, sys
from torch.autograd.functional import jacobian

for n in (5, 40):
    xs = torch.randn(300, n, dtype=torch.float64)
    by_index = lambda x: (x * x[torch.arange(n) - 1]).sin().sum()
    slope = lambda x: jacobian(by_index, x, create_graph=True)
    curvature = lambda x: jacobian(slope, x)
    for fn, want in [(plait.grad(ring), slope), (plait.jacfwd(plait.grad(ring)), curvature)]:
        for transformed in (plait.vmap(fn), plait.compile(plait.vmap(fn))):
            torch.testing.assert_close(transformed(xs)[:3], torch.stack([want(x) for x in xs[:3]]))

stored = set(pathlib.Path(sys.argv[1]).iterdir())
across = plait.compile(lambda x: x.sin().roll(1, 0) * x)
xs = torch.randn(6, 5000)
torch.testing.assert_close(across(xs), xs.sin()[torch.arange(6) - 1] * xs)
assert "with 5000 along the lanes" in plait.explain(across, xs)
# The cache's key does not cover a rule outside the package.
assert stored and stored == set(pathlib.Path(sys.argv[1]).iterdir())
"""


def test_the_examples_run_and_print_what_the_page_shows(tmp_path):
    sources = [source for source, _ in EXAMPLES] + [MORE_OF_ROLL]
    command = [sys.executable, "-c", RUNNER, tmp_path / "kernels"]
    done = subprocess.run(command, input=json.dumps(sources), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed = [re.sub(r"  # page.py:\d+", "", text) for text in json.loads(done.stdout)[:-1]]
    assert any(printed)
    assert printed == [shown for _, shown in EXAMPLES]
