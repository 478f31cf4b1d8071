"""Sorting networks of any length, cut into passes over as many wires as fit the registers.

A comparator `(i, j)`, with `i < j`, leaves the smaller element on wire `i`. A network is that of
the next power of two, whose further wires would hold infinity and so need no comparators.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

Comparators = tuple[tuple[int, int], ...]


class Pass(NamedTuple):
    """One small network, applied to each group of wires. Its wire `i` is a group's `i`-th."""

    comparators: Comparators
    groups: list[list[int]]


def _odd_even_merge(run: int) -> Iterator[list[tuple[int, int]]]:
    """Yield the layers of Batcher's merge of two sorted runs of this length."""
    yield [(i, i + run) for i in range(run)]
    gap = run // 2
    while gap:
        yield [(i, i + gap) for i in range(2 * run - gap) if i & gap]
        gap //= 2


def _bitonic_merge(run: int, kept: int) -> Iterator[list[tuple[int, int]]]:
    """Yield the layers that merge the first `kept` elements of two runs, as far as `kept`."""
    used = min(run, kept)
    yield [(i, run + used - 1 - i) for i in range(used)]
    gap = used // 2
    while gap:
        yield [(i, i + gap) for i in range(min(2 * run, kept)) if not i & gap]
        gap //= 2


def _layers(length: int, kept: int, wires: int) -> Iterator[list[tuple[int, int]]]:
    """Yield layers of disjoint comparators that put the first `kept` elements in order.

    Odd-even merges have fewer comparators, but only bitonic ones fall apart into small groups.
    """
    kept, run = 1 << (kept - 1).bit_length(), 1
    while run < length:
        is_small = 2 * run <= min(wires, kept)
        for layer in _odd_even_merge(run) if is_small else _bitonic_merge(run, kept):
            starts = range(0, length - run, 2 * run)
            yield [(at + i, at + j) for at in starts for i, j in layer if at + j < length]
        run *= 2


def _joined(groups: list[list[int]], layer: list[tuple[int, int]]) -> list[list[int]]:
    """Return each wire's group of connected wires, once `layer` connects more of them."""
    groups = list(groups)
    for i, j in layer:
        if groups[i] is not groups[j]:
            merged = groups[i] + groups[j]
            for wire in merged:
                groups[wire] = merged
    return groups


def _by_pattern(groups: list[list[int]], comparators: list[tuple[int, int]]) -> list[Pass]:
    """Return the passes that apply these comparators, each of which lies within a group."""
    own: dict[int, list[tuple[int, int]]] = {}
    for i, j in comparators:
        own.setdefault(groups[i][0], []).append((i, j))
    patterns: dict[Comparators, list[list[int]]] = {}
    for first, pairs in own.items():
        group = sorted(groups[first])
        pattern = tuple((group.index(i), group.index(j)) for i, j in pairs)
        patterns.setdefault(pattern, []).append(group)
    return list(map(Pass, patterns, patterns.values()))


@lru_cache(maxsize=32)
def sorting_passes(length: int, kept: int, wires: int) -> list[Pass]:
    """Return the passes that put the first `kept` elements in order.

    A group has at most `wires` wires, which is a power of two.
    """
    groups = apart = [[wire] for wire in range(length)]
    passes: list[Pass] = []
    pending: list[tuple[int, int]] = []
    for layer in _layers(length, kept, wires):
        joined = _joined(groups, layer)
        if max(map(len, joined)) > wires:
            passes += _by_pattern(groups, pending)
            joined, pending = _joined(apart, layer), []
        groups, pending = joined, pending + layer
    return passes + _by_pattern(groups, pending)
