"""A check that a graph is well formed, for tests and for debugging a pass."""

from plait.ir.graph import Graph, Value


def check(graph: Graph) -> None:
    """Raise `TypeError` unless each value is defined once, before use, with its inferred type."""
    defined: set[Value] = set()

    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise TypeError(f"ill-formed graph: {problem}\n{graph}")

    def define(values: tuple[Value, ...]) -> None:
        for value in values:
            require(value not in defined, f"{value} is defined twice")
            defined.add(value)

    define(graph.inputs)
    for op, inputs, outputs, _ in graph.nodes:
        require(defined.issuperset(inputs), f"{op.name} reads an undefined value")
        inferred = op.result_types(inputs)
        require(inferred == [value.type for value in outputs], f"{op.name} should give {inferred}")
        define(outputs)
        for subgraph in op.subgraphs:
            check(subgraph)
    require(defined.issuperset(graph.outputs), "an output is undefined")
