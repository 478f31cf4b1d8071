"""Cutting a graph into kernels, and fallback segments that run on ATen.

`plan` is the entry. `axes` finds which dimensions of the graph's values are the same axis. `plan`
tries the likeliest axes from `lanes`, `fusion` groups the nodes for each choice, and `cost` decides
between them. `updates` first takes an optimizer's updates off the end of the graph. `legalization`
offers a second graph to try, made of ops that have kernels.
"""
