"""Did a wrapped model really use its devices? Read from the graph of its training step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from multi_gpu.compat import graphs, keras
from multi_gpu.compat.types import Nest
from multi_gpu.model.tracing import batch_rows
from multi_gpu.partition.emit.emitter import SHARD_SCOPE

_PRODUCTS = ("MatMul", "Conv", "Einsum", "CudnnRNN")
_NEARLY_ALL = 0.9


class Spread(NamedTuple):
    """The fields of the host's record of the same name."""

    cause: str | None = None  # why it ran on one device; None if it did not
    detail: str = ""


def measure_spread(parallel: keras.Model, batch: Nest, warned: Sequence[str]) -> Spread:
    """`warned` has the text of each `UnsplitWarning` that training gave."""
    sharding, rows = parallel.sharding, batch_rows(batch) or 1
    if parallel.run_eagerly:
        return Spread("run_eagerly", "With run_eagerly=True there is no graph to divide.")
    if len({(shard.worker, shard.device) for shard in sharding.split(rows)}) == 1:
        detail = f"The first tensor of a batch has {rows} row(s), and they all go to one device."
        return Spread("too few rows", detail)
    function = parallel.make_train_function(force=True)
    if not hasattr(function, "step"):
        return Spread("own train function", " ".join(warned) or "The model brings its own.")
    ops = function.step().function.get_concrete_function(batch).graph.get_operations()
    sharded = [op for op in ops if op.name.startswith(SHARD_SCOPE)]
    divided = sum(_work(op, rows) for op in sharded) * sharding.workers
    whole = sum(_work(op, rows) for op in ops if not op.name.startswith(SHARD_SCOPE))
    share = whole / (whole + divided) if whole else float(not sharded)
    detail = " ".join([f"{share:.0%} of its matrix work is not divided.", *warned[:1]])
    # Without a warning, whole products beside divided ones are the optimizer's or the weights'.
    if share == 1 or (warned and share > _NEARLY_ALL):
        return Spread("work that cannot be divided", detail)
    return Spread(None, detail if warned else "")


def _work(op: tf.Operation, rows: int) -> float:
    """About the multiplications in an op. A size that is not known counts as the batch's."""
    if inner := graphs.called_graphs(op):
        return sum(_work(each, rows) for graph in inner for each in graph.get_operations())
    if not any(word in op.type for word in _PRODUCTS) or not op.outputs:
        return 0
    sizes = sorted(_size(tensor, rows) for tensor in op.inputs)[-2:]
    # For an m×k by a k×n matrix, this is m·k·n.
    return math.sqrt(math.prod(sizes) * _size(op.outputs[0], rows))


def _size(tensor: tf.Tensor, rows: int) -> int:
    dims = [None] if tensor.shape.rank is None else tensor.shape.as_list()
    return math.prod(rows if size is None else size for size in dims)
