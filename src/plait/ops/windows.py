"""A window that slides over a tensor's last axes, as slices, which cost a kernel nothing."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from plait.ir import Shape, Value
from plait.ops.pointwise import add_all
from plait.ops.slicing import Pad, Slice, narrow

# Beyond these, an image's windows would not stay in the cache, or the slices take long to compile.
_MOST_ELEMENTS = 2**15
_MOST_TAPS = 81


class Window(NamedTuple):
    """Each field has an entry for each spatial axis. A tap is one position within the window."""

    lengths: Shape  # of the signal
    counts: Shape  # of the window's positions
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def is_small(self, channels: int) -> bool:
        taps = math.prod(self.size)
        return taps <= _MOST_TAPS and 0 < channels * taps * math.prod(self.counts) <= _MOST_ELEMENTS

    def taps(self, x: Value) -> list[Value]:
        """What each tap sees at all the window's positions. Outside `x` it sees zeros."""
        for pad in self._pads(x.ndim):
            x = pad(x)
        views = [x]
        for cuts in self._cuts(x.ndim):
            views = [cut(view) for view in views for cut in cuts]
        return views

    def overlaid(self, taps: Sequence[Value]) -> Value:
        """The transpose of `taps`: each goes back to where it was seen, and they are added."""
        pads, every = list(self._pads(taps[0].ndim)), list(self._cuts(taps[0].ndim))
        for pad, cuts in zip(pads[::-1], every[::-1]):
            backs = [Pad(cut.dim, cut.start, cut.stop, cut.step, pad.length) for cut in cuts]
            placed = [back(tap) for tap, back in zip(taps, itertools.cycle(backs))]
            sums = [add_all(placed[i : i + len(cuts)]) for i in range(0, len(placed), len(cuts))]
            taps = [narrow(x, pad.dim, pad.start, pad.stop - pad.start) for x in sums if x]
        return taps[0]

    def _pads(self, ndim: int) -> Iterator[Pad]:
        for dim, axis in enumerate(zip(*self), ndim - len(self.size)):
            length, count, size, stride, padding, dilation = axis
            reach = (count - 1) * stride + (size - 1) * dilation + 1
            yield Pad(dim, padding, padding + length, 1, max(reach, padding + length))

    def _cuts(self, ndim: int) -> Iterator[list[Slice]]:
        for dim, axis in enumerate(zip(*self), ndim - len(self.size)):
            _, count, size, stride, _, dilation = axis
            starts = range(0, size * dilation, dilation)
            yield [Slice(dim, at, at + (count - 1) * stride + 1, stride) for at in starts]
