"""Printing a graph as text."""

import itertools
import os
from collections.abc import Iterator
from typing import Any


def format_graph(graph: Any) -> str:
    """Return `graph` as text: a line for each node, with its subgraphs indented below it."""
    return "\n".join(_lines(graph, "graph", itertools.count()))


def _lines(graph: Any, title: str, counter: Iterator[int]) -> Iterator[str]:
    names: dict[Any, str] = {}

    def declare(values: Any) -> str:
        names.update((value, f"v{next(counter)}") for value in values)
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    def mention(values: Any) -> list[str]:
        return [names.get(value, "?") for value in values]

    yield f"{title}({declare(graph.inputs)}):"
    for node in graph.nodes:
        arguments, nested = mention(node.inputs), []
        for name, attribute in node.op.attributes().items():
            members = attribute if isinstance(attribute, tuple) and attribute else (attribute,)
            if all(isinstance(member, type(graph)) for member in members):
                nested += [(name, member) for member in members]
            else:
                arguments.append(f"{name}={attribute}")
        results = f"{declare(node.outputs)} = " if node.outputs else ""
        where = node.source and f"  # {os.path.basename(node.source.file)}:{node.source.line}"
        yield f"  {results}{node.op.name}({', '.join(arguments)}){where or ''}"
        for name, body in nested:
            yield from (f"    {line}" for line in _lines(body, name, counter))
    yield f"  return {', '.join(mention(graph.outputs))}"
