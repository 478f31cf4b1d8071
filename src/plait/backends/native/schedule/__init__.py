"""Ordering a kernel's scalar expressions into loop nests.

`loop_fusion` runs first, and may wrap part of the kernel in an outer loop. `scheduler` then groups
the expressions into the `stages`, and `instruction_order` orders the body of each loop nest.
"""
