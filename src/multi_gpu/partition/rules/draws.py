"""A shard's rows of a random draw, made without drawing the other rows.

Philox turns each counter value into a fixed number of samples, so a shard can start part-way
through the stream. Other samplers have no rule: they draw the whole batch once.
"""

import math
from collections.abc import Iterator

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import WHOLE, Need, Rows, Split
from multi_gpu.partition.ir.values import RESERVATION, Node
from multi_gpu.partition.rules.registry import integers, rule
from multi_gpu.sharding import Shard

_PHILOX = (tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value)
# The counters of these start at zero in the low word, so adding to it cannot carry.
_FRESH_COUNTERS = ("StatelessRandomGetKeyCounter", RESERVATION)


def divides_under_xla(node: Node) -> bool:
    """XLA lays uniform samples out as TensorFlow does, but pairs normal ones across the batch."""
    return not node.draws or "Uniform" in node.type


@rule("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2")
def _counter_based_draw(node: Node) -> Iterator[Split]:
    seeding = node.inputs[2].node
    fresh_counter = seeding is not None and seeding.type in _FRESH_COUNTERS
    if fresh_counter and node.outputs[0].rank and integers(node.inputs[3])[0] in _PHILOX:
        needs: list[Need] = [None, *[WHOLE] * (len(node.inputs) - 1)]
        yield Split(needs, [Rows(0)], _draw_rows)


def _draw_rows(node: Node, inputs: list[tf.Tensor], shard: Shard) -> list[tf.Tensor]:
    _, key, counter, *rest = inputs
    output = node.outputs[0]
    total = math.prod(output.dims)
    samples_per_counter = 2 if output.dtype.size == 8 else 4
    skipped, surplus = divmod(shard.offset_in(total), samples_per_counter)
    advanced = tf.bitcast(counter, tf.int64) + tf.constant([skipped, 0], tf.int64)
    length = tf.constant([surplus + shard.share_of(total)], node.inputs[0].dtype)
    (samples,) = graphs.copy_op(
        node.op, [length, key, tf.bitcast(advanced, tf.uint64), *rest], "draw"
    )
    shape = [shard.share_of(output.dims[0]), *output.dims[1:]]
    return [tf.reshape(samples[surplus:] if surplus else samples, shape)]
