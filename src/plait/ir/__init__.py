"""The IR: graphs of typed values in SSA form, like a jaxpr. The ops are defined in `plait.ops`."""

from plait.ir.builder import Builder, build_graph, current_builder, inline, interpret, rebuilt
from plait.ir.checker import check
from plait.ir.graph import Flags, Graph, Node, Op, Shape, Type, Value, prune, prune_derivative
from plait.ir.source import Source, located, user_source, warn_once

__all__ = [
    "Builder",
    "Flags",
    "Graph",
    "Node",
    "Op",
    "Shape",
    "Source",
    "Type",
    "Value",
    "build_graph",
    "check",
    "current_builder",
    "inline",
    "interpret",
    "located",
    "prune",
    "prune_derivative",
    "rebuilt",
    "user_source",
    "warn_once",
]
