"""Sliding windows over a tensor's last axes, expressed as slices, which are free in a kernel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from plait.ir import Shape, Value
from plait.ops.pointwise import add_all
from plait.ops.slicing import Pad, Slice, narrow

# The limits of `Window.is_small`. With more elements, one image's windows would not fit in the CPU
# cache. With more taps, the slices would take too long to compile.
_MOST_ELEMENTS = 2**15
_MOST_TAPS = 81
_MOST_SHIFTS = 27


class Window(NamedTuple):
    """The geometry of a convolution or pooling window. Each field has an entry per spatial axis.

    A *tap* is one offset within the window, so a 3 x 3 window has nine.
    """

    lengths: Shape  # the input's spatial shape
    counts: Shape  # the output's spatial shape: the number of window positions
    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def is_small(self, channels: int) -> bool:
        """Return whether the window is small enough to be expressed as slices."""
        taps = math.prod(self.size)
        return taps <= _MOST_TAPS and 0 < channels * taps * math.prod(self.counts) <= _MOST_ELEMENTS

    @property
    def is_stencil(self) -> bool:
        """Whether its slices are a few shifts, which one pass over an image of any size reads."""
        return set(self.stride) == {1} and math.prod(self.size) <= _MOST_SHIFTS

    def taps(self, x: Value) -> list[Value]:
        """For each tap, return the slice of zero-padded `x` that it reads as the window slides."""
        for pad in self._pads(x.ndim):
            x = pad(x)
        views = [x]
        for slices in self._slices(x.ndim):
            views = [s(view) for view in views for s in slices]
        return views

    def overlaid(self, taps: Sequence[Value]) -> Value:
        """The transpose of `taps`: pad each slice back to its place in the input, and sum them."""
        pads, all_slices = list(self._pads(taps[0].ndim)), list(self._slices(taps[0].ndim))
        for pad, slices in zip(pads[::-1], all_slices[::-1]):
            count = len(slices)
            transposes = [Pad(s.dim, s.start, s.stop, s.step, pad.length) for s in slices]
            placed = [transpose(tap) for tap, transpose in zip(taps, itertools.cycle(transposes))]
            sums = [add_all(placed[i : i + count]) for i in range(0, len(placed), count)]
            taps = [narrow(x, pad.dim, pad.start, pad.stop - pad.start) for x in sums if x]
        return taps[0]

    def _pads(self, ndim: int) -> Iterator[Pad]:
        """Yield the op that pads each spatial axis, so that every window position is in bounds."""
        for dim, axis in enumerate(zip(*self), ndim - len(self.size)):
            length, count, size, stride, padding, dilation = axis
            extent = (count - 1) * stride + (size - 1) * dilation + 1
            yield Pad(dim, padding, padding + length, 1, max(extent, padding + length))

    def _slices(self, ndim: int) -> Iterator[list[Slice]]:
        """For each spatial axis, yield a slice of the padded input for each window offset."""
        for dim, axis in enumerate(zip(*self), ndim - len(self.size)):
            _, count, size, stride, _, dilation = axis
            starts = range(0, size * dilation, dilation)
            yield [Slice(dim, at, at + (count - 1) * stride + 1, stride) for at in starts]
