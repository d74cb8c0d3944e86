"""The ops into which TensorFlow traces control flow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

LOOPS = ("While", "StatelessWhile")
# An `If` has two branches and takes a condition. A `Case` has any number and takes an index.
_IFS = ("If", "StatelessIf")
BRANCHES = (*_IFS, "Case", "StatelessCase")


def is_if(op: tf.Operation) -> bool:
    return op.type in _IFS


def branch_taken(op: tf.Operation, choice: int, count: int) -> int:
    """Which of its `count` branches `op` runs if its first input is `choice`."""
    if is_if(op):
        return 0 if choice else 1
    return choice if 0 <= choice < count else count - 1


def branch_like(
    op: tf.Operation, choice: tf.Tensor, branches: Sequence[Callable[[], list[Any]]]
) -> list[Any]:
    """Adds an op of the same kind as `op`, which runs one of these branches."""
    if is_if(op):
        return tf.cond(tf.cast(choice, tf.bool), *branches)
    return tf.switch_case(choice, branches)
