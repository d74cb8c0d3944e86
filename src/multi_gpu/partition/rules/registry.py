"""The tables of rules. A rule lists every way to run one kind of op shard by shard."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from multi_gpu.partition.ir.layout import Split
from multi_gpu.partition.ir.sizes import Size
from multi_gpu.partition.ir.values import Node, Value

Rule = Callable[[Node], Iterable[Split]]
# A sizing gives the shapes of an op's outputs, as far as they are known. It may omit the last ones.
Shapes = Sequence[Sequence[Size | None] | None]
_Function = TypeVar("_Function")

RULES: dict[str, Rule] = {}
SIZINGS: dict[str, Callable[[Node], Shapes]] = {}

# A tensor list does not state the rank of its elements, so rules offer splits on this many axes.
_LIST_AXES = range(8)


class NotStaticError(Exception):
    """A rule needs an operand whose value is only known when the step runs."""


def _entered_in(table: dict[str, _Function], op_types: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


rule = functools.partial(_entered_in, RULES)
sizing = functools.partial(_entered_in, SIZINGS)


def axes_of(value: Value) -> range:
    return _LIST_AXES if value.is_opaque else range(value.rank)


def integers(value: Value) -> list[int]:
    if value.constant is None:
        raise NotStaticError
    return [int(item) for item in value.constant.reshape(-1)]


def entries(value: Value) -> list[Size | None]:
    if (known := value.entries) is None:
        raise NotStaticError
    return list(known.flat)


def named_axes(operand: Value, rank: int) -> list[int]:
    """The axes that a constant operand names, counted from the front."""
    return [axis % rank for axis in integers(operand)] if rank else []
