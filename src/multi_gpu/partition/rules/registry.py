"""The table of rules. A rule lists every way to run one kind of op shard by shard."""

from collections.abc import Callable, Iterable

from multi_gpu.partition.ir.layout import Split
from multi_gpu.partition.ir.values import Node, Value

Rule = Callable[[Node], Iterable[Split]]

RULES: dict[str, Rule] = {}

# A tensor list does not state the rank of its elements.
_LIST_AXES = range(8)


class NotStaticError(Exception):
    """A rule needs an operand whose value is only known when the step runs."""


def rule(op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


def axes_of(value: Value) -> range:
    return _LIST_AXES if value.is_opaque else range(value.rank)


def integers(value: Value) -> list[int]:
    if value.constant is None:
        raise NotStaticError
    return [int(item) for item in value.constant.reshape(-1)]


def named_axes(operand: Value, rank: int) -> list[int]:
    """The axes that a constant operand names, counted from the front."""
    return [axis % rank for axis in integers(operand)] if rank else []
