"""Write the results of `compare.py` into docs/performance.md, and draw its plots."""

import importlib.metadata
import os
import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parent.parent / "docs"
GROWING = ["torch.func", "plait.compile"]


class Timing(NamedTuple):
    milliseconds: float
    first_seconds: float
    peak_megabytes: float

    def __str__(self):
        first, peak = (
            f"first call {self.first_seconds:5.2f} s",
            f"peak {self.peak_megabytes:.0f} MB",
        )
        return f"{self.milliseconds:9.3f} ms   {first}   {peak}"


def rounded(number):
    return f"{number:.0f}" if number >= 100 else f"{number:#.2g}".rstrip(".")


def speed_up(row):
    """Return the speed-up of `plait.compile` over the fastest other library, and its name."""
    peers = {c: t for c, t in row.items() if isinstance(t, Timing) and not c.startswith("plait")}
    best = min(peers, key=peers.get)
    return peers[best].milliseconds / row["plait.compile"].milliseconds, best


def markdown(table, field):
    contenders = list(max(table.values(), key=len))
    is_time = field == "milliseconds"
    header = ["", *contenders, *["lead over the best peer"] * is_time]
    lines = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, row in table.items():
        cells = [row.get(contender, "") for contender in contenders]
        cells = [rounded(getattr(c, field)) if isinstance(c, Timing) else c for c in cells]
        lines.append([name, *cells, *[f"**{rounded(speed_up(row)[0])}x**"] * is_time])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine():
    from llvmlite import binding

    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "jax", "folx")]
    return f"{os.cpu_count()} `{binding.get_host_cpu_name()}` cores, {', '.join(versions)}"


def plot_leads(table):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    leads = [speed_up(row) for row in table.values()]
    bars = axes.barh(list(table), [ratio for ratio, _ in leads], log=True)
    axes.bar_label(bars, [f"{rounded(ratio)}x {peer}" for ratio, peer in leads], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="plait.compile's speed over the fastest peer's", xlim=(0.5, 8 * max(leads)[0]))
    axes.invert_yaxis()
    figure.savefig(DOCS / "speed.png", dpi=110)


def plot_growth(growth):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 2, figsize=(7.5, 3), sharey=True, layout="constrained")
    for panel, what in zip(panels, ("batch", "width")):
        for contender in GROWING:
            timed = {n: row[contender] for (kind, n), row in growth.items() if kind == what}
            points = [(n, t.milliseconds) for n, t in timed.items() if isinstance(t, Timing)]
            panel.loglog(*zip(*points), "o-", label=contender)
        panel.set_xlabel(what)
    panels[0].set_ylabel("milliseconds")
    panels[0].legend()
    figure.savefig(DOCS / "growth.png", dpi=110)


def write(table, growth, harness="`benchmarks/compare.py`"):
    sections = [
        f"Measured by {harness}, on {machine()}, in float32.",
        "Milliseconds for one call:",
        markdown(table, "milliseconds"),
        "Seconds for the first call:",
        markdown(table, "first_seconds"),
        "Peak memory of the whole process, in MB:",
        markdown(table, "peak_megabytes"),
    ]
    plot_leads(table)
    if growth:
        plot_growth(growth)
        sections.append(
            "![Time for 2 particles' kinetic gradients, by batch and width](growth.png)"
        )
    page = DOCS / "performance.md"
    between = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: "\n\n".join(sections) + "\n", page.read_text()))
