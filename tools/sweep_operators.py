"""Run PyTorch's operator catalogue through every transform, and report in docs/operators.md.

    python tools/sweep_operators.py                  # everything, and write the report
    python tools/sweep_operators.py sort 'linalg.*'  # some entries; their results are replaced
    python tools/sweep_operators.py --resume         # entries that have no result yet
    python tools/sweep_operators.py --failed         # entries that looped, raised or were wrong

Entries run in a child process, so that a crash in a kernel loses only that entry's result.
"""

import argparse
import collections
import fnmatch
import gc
import json
import multiprocessing
import sys
import textwrap
import warnings
from pathlib import Path

import torch
from operator_checks import (
    ALL_CHECKS,
    ENTRIES,
    ERROR_CHECKS,
    cases_of,
    error_samples_of,
    outcome,
    plain_random_entries,
)

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "operators.md"
START, END = "<!-- sweep -->", "<!-- /sweep -->"
SECONDS_PER_ENTRY = 300
# From best to worst. An entry's verdict is the worst over its samples.
VERDICTS = ("skipped", "passed", "split", "looped", "raised", "wrong")
FAILURES = ("raised", "wrong")


def worst(outcomes):
    return max(outcomes, key=lambda found: VERDICTS.index(found[0]), default=("skipped", ""))


def run_entry(name, options):
    """Return `{transform: (verdict, detail)}`, or `{}` if PyTorch cannot run it on the CPU."""
    warnings.simplefilter("ignore")
    with plain_random_entries():
        cases = cases_of(ENTRIES[name], options.samples, options.dtype, options.seed)
        row = {}
        for key in (options.check or ALL_CHECKS) if cases else ():
            samples = error_samples_of(ENTRIES[name]) if key in ERROR_CHECKS else cases
            row[key] = worst([outcome(ALL_CHECKS[key], sample) for sample in samples])
        return row


def run_apart(names, options):
    """Yield each name with its results. A child that crashes or hangs is replaced."""

    def work(sender):
        for name in todo:
            sender.send(run_entry(name, options))

    context, todo = multiprocessing.get_context("fork"), collections.deque(names)
    while todo:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=work, args=(sender,))
        child.start()
        sender.close()
        try:
            while todo and receiver.poll(SECONDS_PER_ENTRY):
                row = receiver.recv()
                yield todo.popleft(), row
            problem = "timed out"
        except EOFError:
            problem = "crashed"
        finally:
            child.kill()
            child.join()
        if todo:
            yield todo.popleft(), dict.fromkeys(options.check or ALL_CHECKS, ("raised", problem))


def failing(row, verdicts):
    return [key for key, (verdict, _) in row.items() if verdict in verdicts]


def summary(results):
    rows = [row for row in results.values() if row]
    counts = {
        "Entries that PyTorch runs on the CPU": rows,
        "Pass under every transform": [row for row in rows if not failing(row, FAILURES)],
        "Pass, and batch without the loop": [
            row for row in rows if not failing(row, ("looped", *FAILURES))
        ],
        "Give a wrong answer": [row for row in rows if failing(row, ("wrong",))],
    }
    lines = ["| | Entries | Share |", "|---|--:|--:|"]
    return lines + [
        f"| {title} | {len(found)} | {len(found) / max(len(rows), 1):.1%} |"
        for title, found in counts.items()
    ]


def by_transform(results):
    lines = [
        "| Transform | Pass | Split | Loop | Raise | Wrong | No oracle |",
        "|---|" + "--:|" * 6,
    ]
    for key in ALL_CHECKS:
        counts = collections.Counter(row[key][0] for row in results.values() if key in row)
        cells = " | ".join(str(counts[verdict]) for verdict in (*VERDICTS[1:], "skipped"))
        lines.append(f"| `{key}` | {cells} |")
    return lines


def exceptions(results, verdicts):
    lines = ["| Entry | Under | Reason |", "|---|---|---|"]
    for name, row in sorted(results.items()):
        if keys := failing(row, verdicts):
            reason = row[keys[0]][1].split(", so ")[0].replace("|", "/")
            under = ", ".join(f"`{key}`" for key in keys)
            lines.append(f"| `{name}` | {under} | {textwrap.shorten(reason, 160)} |")
    return lines


def report(results, options):
    def names(test):
        return ", ".join(f"`{name}`" for name, row in sorted(results.items()) if test(row)) + "."

    parts = [
        [f"PyTorch {torch.__version__}, with `--samples {options.samples}`."],
        summary(results),
        by_transform(results),
        ["### Entries that fail"],
        exceptions(results, FAILURES),
        ["### Entries that loop"],
        exceptions(results, ("looped",)),
        ["### Entries that read values, and split the batch where those differ"],
        [names(lambda row: failing(row, ("split",)))],
        ["### Entries that PyTorch cannot run on the CPU"],
        [names(lambda row: not row)],
    ]
    text = "\n\n".join("\n".join(lines) for lines in parts)
    before, rest = PAGE.read_text().split(START)
    PAGE.write_text(f"{before}{START}\n{text}\n{END}{rest.split(END)[1]}")


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="entries, or patterns for them")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--failed", action="store_true")
    parser.add_argument("--samples", type=int, default=2, help="of each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), help="e.g. complex128")
    parser.add_argument("--check", action="append", choices=ALL_CHECKS, help="only this transform")
    options = parser.parse_args()
    for pattern in options.names:
        if not fnmatch.filter(ENTRIES, pattern):
            parser.error(f"no entry matches {pattern!r}")
    return options


def main():
    options = parse_options()
    torch.set_num_threads(1)  # a forked process cannot use its parent's threads
    label = "-".join(
        map(str, [options.dtype, options.samples, options.seed, *(options.check or ())])
    )
    path = ROOT / "build" / f"sweep-{label}.json"
    path.parent.mkdir(exist_ok=True)
    is_partial = options.names or options.resume or options.failed
    results = json.loads(path.read_text()) if is_partial and path.exists() else {}
    names = [n for n in ENTRIES if any(fnmatch.fnmatch(n, p) for p in options.names or ["*"])]
    if options.resume:
        names = [name for name in names if name not in results]
    if options.failed:
        names = [name for name in names if failing(results.get(name, {}), ("looped", *FAILURES))]

    gc.freeze()  # otherwise every garbage collection traverses the whole catalogue
    for name, row in run_apart(names, options):
        results[name] = row
        path.write_text(json.dumps(results))
        if keys := failing(row, ("looped", *FAILURES)):
            print(name, keys, *worst(row.values()), flush=True)
    print(*summary(results), sep="\n")
    if results.keys() == ENTRIES.keys() and not (options.dtype or options.check or options.seed):
        report(results, options)
    return any(failing(results[name], ("wrong",)) for name in names)


if __name__ == "__main__":
    sys.exit(main())
