"""Which ops can run shard by shard, and how. An op without a rule runs whole, which is exact."""

from multi_gpu.partition.ir.layout import Split
from multi_gpu.partition.ir.values import Node
from multi_gpu.partition.rules import arithmetic, draws, lists, networks, segments, shapes, slices
from multi_gpu.partition.rules.registry import RULES, NotStaticError

__all__ = [
    "RULES",
    "arithmetic",
    "draws",
    "lists",
    "networks",
    "segments",
    "shapes",
    "slices",
    "splits_of",
]


def splits_of(node: Node) -> list[Split]:
    rule = RULES.get(node.type)
    if rule is None or node.is_stateful or node.is_checked:
        return []
    # Rules read shapes freely; those with operands of unknown shape look after themselves.
    if node.type not in networks.WITH_SCRATCH + lists.WITH_UNKNOWN_SHAPES and not all(
        value.is_static or value.is_opaque for value in node.inputs + node.outputs
    ):
        return []
    # To the other rules, a list's split axis would pass for an axis of the tensor that holds it.
    if not all(lists.can_take(node, v) for v in node.inputs + node.outputs if v.is_opaque):
        return []
    try:
        return list(rule(node))
    except NotStaticError:
        return []
