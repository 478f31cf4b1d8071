"""How a program's call is linked into PyTorch's autograd graph, so that it acts as eager code."""

from itertools import pairwise
from typing import NamedTuple

from plait.ir import Flags, Graph, Value
from plait.ir.memo import memoised
from plait.ops.constants import Zero
from plait.ops.layout import Broadcast
from plait.transforms.custom import Custom
from plait.transforms.derivatives import vjp_graph
from plait.transforms.gradient_paths import Paths, mask_of, members, read_by_derivatives, union
from plait.transforms.simplify import simplify

# Each group costs two autograd nodes in every call. With more groups, all results share one node.
_MOST_GROUPS = 8
# Up to this many elements, `tolist` copies a tensor several times as fast as `clone`.
_MOST_LISTED = 64


class Group(NamedTuple):
    """Results that are linked to the same inputs. All fields are positions."""

    results: tuple[int, ...]
    inputs: tuple[int, ...]
    unread: tuple[int, ...]  # the inputs whose values no derivative of these results needs


class Links(NamedTuple):
    """What autograd must know about a call. Inputs are counted without the program's floats."""

    paths: Paths  # of the whole graph
    wrt: Flags  # the inputs that require grad, and are linked to a result
    unlinked: tuple[int, ...]  # the other inputs that require grad
    constants: tuple[int, ...]  # the results that do not require grad
    copied: tuple[int, ...]  # the inputs that derivatives need, but the caller may change
    small: frozenset[int]  # those of them that are quicker to copy to lists
    whole: Group
    groups: tuple[Group, ...]  # a partition of `whole`, or nothing if it needs none
    # If the groups' sets of inputs are nested, as for an energy and its forces, the inputs that
    # some group lacks. One node is then enough, unless one of these has a hook or a history.
    partial: tuple[int, ...] | None
    reused: tuple[int, ...]  # the results that are saved, for second derivatives
    aliased: tuple[int, ...] = ()  # the results that need one more node, of their own


@memoised
def links_of(
    graph: Graph,
    paths: Paths,
    wrt: Flags,
    unsaved: frozenset[int],
    reused: tuple[int, ...],
) -> Links:
    """Return the links of a call whose `wrt` inputs require grad. `Primal` describes the rest."""
    floats = len(graph.inputs) - len(wrt)
    required = mask_of(wrt)
    masks = [path >> floats & required for path in paths]
    linked = union(masks)
    flags = tuple(bool(linked >> i & 1) for i in range(len(wrt)))

    def group(inputs: int, of: Flags) -> Group:
        read = read_by_derivatives(graph, (False,) * floats + flags, of)[floats:]
        unread = tuple(i for i, flag in enumerate(read) if not flag)
        return Group(tuple(members(mask_of(of))), tuple(members(inputs)), unread)

    whole = group(linked, tuple(map(bool, masks)))
    # A reused result must be its node's own output, so `by_operator` cannot separate it.
    keys = [(mask, i if i in reused else None) for i, mask in enumerate(masks)]
    distinct = dict.fromkeys(key for key in keys if key[0])
    is_divided = 1 < len(distinct) <= _MOST_GROUPS
    chain = sorted(mask for mask, _ in distinct)
    is_nested = is_divided and not reused and all(a & b == a for a, b in pairwise(chain))
    copied = sorted(unsaved.difference(whole.unread))
    types = {i: graph.inputs[floats + i].type for i in copied}
    return Links(
        paths,
        flags,
        tuple(members(required & ~linked)),
        tuple(i for i, mask in enumerate(masks) if not mask),
        tuple(copied),
        frozenset(
            i
            for i, x in types.items()
            if x.device.type == "cpu" and type(x.size) is int and 0 < x.size <= _MOST_LISTED
        ),
        whole,
        tuple(group(x[0], tuple(key == x for key in keys)) for x in distinct if is_divided),
        tuple(members(linked & ~chain[0])) if is_nested else None,
        reused,
    )


def by_operator(links: Links, primal: Graph, own: range) -> Links:
    """Return `links`, where results that different operators computed do not share a node.

    Autograd calls the hooks on all outputs of a node, with None for those that have no cotangent.
    """
    if len(links.whole.results) < 2 or not own:
        return links
    producers = {y: i for i, node in enumerate(primal.nodes) for y in node.outputs}
    made_by = dict(enumerate(producers.get(primal.outputs[i]) for i in own))

    def is_mixed(group: Group) -> bool:
        return len({made_by[i] for i in group.results if i in made_by}) > 1

    if not is_mixed(links.whole):
        return links
    mixed = [i for group in filter(is_mixed, links.groups or [links.whole]) for i in group.results]
    return links._replace(partial=None, aliased=tuple(i for i in mixed if i not in links.reused))


@memoised
def without_gradient(graph: Graph, paths: Paths, wrt: Flags, of: Flags) -> tuple[int, ...]:
    """Return the `wrt` inputs whose gradient is `None` if only the `of` results have cotangents."""
    floats = len(graph.inputs) - len(wrt)
    linked = union(path for path, flag in zip(paths, of) if flag) >> floats
    positions = members(mask_of(wrt))
    if any(isinstance(node.op, Custom) for node in simplify(graph).nodes):
        # A Function's `backward` may return None for an input that is linked.
        vjp = vjp_graph(graph, (False,) * floats + wrt, of)
        zeros: set[Value] = set()
        for op, inputs, outputs, _ in vjp.nodes:
            if isinstance(op, Zero) or (isinstance(op, Broadcast) and inputs[0] in zeros):
                zeros.update(outputs)
        linked &= ~union(1 << i for i, y in zip(positions, vjp.outputs[len(of) :]) if y in zeros)
    return tuple(i for i in positions if not linked >> i & 1)
