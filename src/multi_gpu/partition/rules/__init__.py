"""Which ops can run shard by shard, and how. An op without a rule runs whole, which is exact."""

import contextlib

from multi_gpu.partition.ir.layout import Split
from multi_gpu.partition.ir.values import Node
from multi_gpu.partition.rules import arithmetic, draws, lists, networks, segments, shapes, slices
from multi_gpu.partition.rules.registry import RULES, SIZINGS, NotStaticError

__all__ = ["RULES", "learn_sizes", "splits_of"]
# Importing these modules registers their rules.
__all__ += ["arithmetic", "draws", "lists", "networks", "segments", "shapes", "slices"]


def splits_of(node: Node) -> list[Split]:
    rule = RULES.get(node.type)
    if rule is None or node.is_stateful or node.is_checked:
        return []
    # Rules may assume known ranks, except for the few that are written to do without them.
    if node.type not in networks.WITH_SCRATCH + lists.WITH_UNKNOWN_SHAPES and not _has_ranks(node):
        return []
    # A rule that does not expect a list would mistake an axis of its elements for one of its own.
    if not all(lists.can_take(node, v) for v in node.inputs + node.outputs if v.is_opaque):
        return []
    try:
        return [networks.safe_on_no_rows(node, split) for split in rule(node)]
    except NotStaticError:
        return []


def learn_sizes(node: Node) -> None:
    """Records the open sizes of a node's outputs that follow from its operands."""
    is_sized = node.type in SIZINGS and not any(value.is_opaque for value in node.outputs)
    # A ValueError comes from an unknown rank, or from shapes that clash in a branch that never
    # runs.
    with contextlib.suppress(NotStaticError, ValueError):
        if is_sized and (_has_ranks(node) or node.type in ("Reshape", *networks.WITH_SCRATCH)):
            for value, known_shape in zip(node.outputs, SIZINGS[node.type](node), strict=False):
                value.learn(known_shape)


def _has_ranks(node: Node) -> bool:
    return all(value.rank is not None or value.is_opaque for value in node.inputs + node.outputs)
