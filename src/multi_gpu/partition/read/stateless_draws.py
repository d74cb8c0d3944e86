"""Reads a raw `tf.random` op as two nodes, so that each shard can draw its own rows.

The first node is stateful, and reserves a range of the random stream. The second is the op's
stateless version, which draws from that range.
"""

from collections.abc import Sequence

import tensorflow as tf

from multi_gpu.partition.ir.values import RESERVATION, Node, Value
from multi_gpu.partition.read.folding import folded

STATELESS_VERSIONS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniformV2,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormalV2,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormalV2,
    "RandomUniformInt": tf.raw_ops.StatelessRandomUniformIntV2,
}
PHILOX = tf.random.Algorithm.PHILOX.value


def draw_statelessly(
    op: tf.Operation, inputs: Sequence[tf.Tensor], key: tf.Tensor, counter: tf.Tensor
) -> tf.Tensor:
    """Draws what `op` would draw for these inputs if its stream stood at `key` and `counter`."""
    shape, *bounds = inputs
    limits = dict(zip(("minval", "maxval"), bounds, strict=False))
    options = limits or {"dtype": op.outputs[0].dtype}
    return STATELESS_VERSIONS[op.type](shape=shape, key=key, counter=counter, alg=PHILOX, **options)


def split_off_state(
    op: tf.Operation, inputs: list[Value], name: str, scratch: tf.Graph
) -> tuple[Node, tf.Operation, list[Value]]:
    """Returns the node that reserves the range, the stateless op, and that op's inputs."""
    with scratch.as_default():
        place = [tf.raw_ops.Placeholder(dtype=tf.uint64, shape=[size]) for size in (1, 2)]
        stateless = draw_statelessly(op, [value.stand_in() for value in inputs], *place).op
    reservation = Node(op, name, inputs[:1])
    reservation.type = RESERVATION
    reservation.outputs = [Value(tensor, tensor.shape, reservation) for tensor in place]
    algorithm = folded(stateless.inputs[3], PHILOX)
    return reservation, stateless, [inputs[0], *reservation.outputs, algorithm, *inputs[1:]]
