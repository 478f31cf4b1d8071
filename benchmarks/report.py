"""Keep the results of `compare.py`, write them into docs/performance.md, and draw its plots.

python benchmarks/report.py    # rewrites the tables and the plot of leads from results.json
"""

import importlib.metadata
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = Path(__file__).with_name("results.json")
CONTENDERS = ["torch.func", "torch.compile", "JAX", "folx", "plait", "plait.compile"]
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
    return f"{number:.0f}" if number >= 99.5 else f"{number:#.2g}".rstrip(".")


def speed_up(row):
    """Return the speed-up of `plait.compile` over the fastest other library, and its name."""
    peers = {c: t for c, t in row.items() if isinstance(t, Timing) and not c.startswith("plait")}
    best = min(peers, key=peers.get)
    return peers[best].milliseconds / row["plait.compile"].milliseconds, best


def has_lead(row):
    timed = [contender for contender, cell in row.items() if isinstance(cell, Timing)]
    return "plait.compile" in timed and not all(name.startswith("plait") for name in timed)


def lead(row):
    return f"**{rounded(speed_up(row)[0])}x**" if has_lead(row) else ""


def markdown(table, field, contenders=CONTENDERS):
    contenders = [c for c in contenders if any(c in row for row in table.values())]
    is_time = field == "milliseconds"
    header = ["", *contenders, *["lead over the best peer"] * is_time]
    lines = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, row in table.items():
        cells = [row.get(contender, "") for contender in contenders]
        cells = [rounded(getattr(c, field)) if isinstance(c, Timing) else c for c in cells]
        lines.append([name, *cells, *[lead(row)] * is_time])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine():
    from llvmlite import binding

    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "jax", "folx")]
    return f"{os.cpu_count()} `{binding.get_host_cpu_name()}` cores, {', '.join(versions)}"


def save(name, row):
    """Merge one workload's measurements into the saved results.

    A row holds the times of one machine and one set of versions, so any others are dropped.
    """
    saved, setting = json.loads(RESULTS.read_text()), machine()
    kept = saved[name]["cells"] if name in saved and saved[name]["machine"] == setting else {}
    cells = {c: [round(x, 4) for x in t] if isinstance(t, Timing) else t for c, t in row.items()}
    saved[name] = {"machine": setting, "cells": kept | cells}
    rows = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in saved.items()]
    RESULTS.write_text("{\n" + ",\n".join(rows) + "\n}\n")


def load():
    """Return the saved rows by workload, and the workloads' names by machine."""
    table, machines = {}, {}
    for name, saved in json.loads(RESULTS.read_text()).items():
        table[name] = {
            c: t if isinstance(t, str) else Timing(*t) for c, t in saved["cells"].items()
        }
        machines.setdefault(saved["machine"], []).append(name)
    return table, machines


def plot_leads(table):
    import matplotlib.pyplot as plt

    table = {name: row for name, row in table.items() if has_lead(row)}
    figure, axes = plt.subplots(figsize=(7.5, 0.7 + 0.24 * len(table)), layout="constrained")
    leads = [speed_up(row) for row in table.values()]
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio, _ in leads]
    bars = axes.barh(list(table), [ratio for ratio, _ in leads], color=colours, log=True)
    axes.bar_label(bars, [f"{rounded(ratio)}x {peer}" for ratio, peer in leads], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    limits = min(0.5, min(leads)[0] / 2), 8 * max(leads)[0]
    axes.set(xlabel="plait.compile's speed over the fastest peer's", xlim=limits)
    axes.margins(y=0.01)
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


def provenance(machines):
    opening = "Measured by `benchmarks/compare.py`, in float32"
    if len(machines) == 1:
        return f"{opening}, on {next(iter(machines))}."
    lines = [f"- On {setting}: {'; '.join(names)}." for setting, names in machines.items()]
    return f"{opening}. All times in one row are from one machine.\n\n" + "\n".join(lines)


def write():
    table, machines = load()
    sections = [
        provenance(machines),
        "Milliseconds for one call:",
        markdown(table, "milliseconds"),
        "Seconds for the first call:",
        markdown(table, "first_seconds"),
        "Peak memory of the whole process, in MB:",
        markdown(table, "peak_megabytes"),
        "![Time for 2 particles' kinetic gradients, by batch and width](growth.png)",
    ]
    plot_leads(table)
    fill(DOCS / "performance.md", "results", sections)


def fill(page, name, sections):
    """Replace what a page has between the two comments with this name."""
    between = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: "\n\n".join(sections) + "\n", page.read_text()))


if __name__ == "__main__":
    write()
