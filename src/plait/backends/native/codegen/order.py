from plait.backends.native.lowering.expr import Expr


def interleaved(nodes: list[Expr], registers: int) -> list[Expr]:
    return nodes if nodes and nodes[-1].axes else sorted(nodes, key=lambda x: x.id)
