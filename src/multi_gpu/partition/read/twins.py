"""Raw `tf.random` ops as two nodes: one takes a stretch of the stream, and one draws from it.

Only the first has state. The second is the op's stateless twin, which shards can run for their
own rows.
"""

from collections.abc import Sequence

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.values import RESERVATION, Node, Value
from multi_gpu.partition.read.folding import folded

TWINS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniformV2,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormalV2,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormalV2,
    "RandomUniformInt": tf.raw_ops.StatelessRandomUniformIntV2,
}
PHILOX = tf.random.Algorithm.PHILOX.value


def draw_as_twin(
    op: tf.Operation, inputs: Sequence[tf.Tensor], key: tf.Tensor, counter: tf.Tensor
) -> tf.Tensor:
    """What `op` would draw for these inputs from this place in a stream."""
    shape, *bounds = inputs
    options = dict(zip(("minval", "maxval"), bounds, strict=False)) or {
        "dtype": op.outputs[0].dtype
    }
    return TWINS[op.type](shape=shape, key=key, counter=counter, alg=PHILOX, **options)


def take_apart(
    op: tf.Operation, inputs: list[Value], name: str, scratch: tf.Graph
) -> tuple[Node, tf.Operation, list[Value]]:
    """The node that reserves the stretch, the twin, and the twin's inputs."""
    with scratch.as_default():
        place = [tf.raw_ops.Placeholder(dtype=tf.uint64, shape=[size]) for size in (1, 2)]
        twin = draw_as_twin(op, [graphs.stand_in(v.source, v.shape) for v in inputs], *place).op
    reservation = Node(op, name, inputs[:1])
    reservation.type = RESERVATION
    reservation.outputs = [Value(tensor, tensor.shape, reservation) for tensor in place]
    algorithm = folded(twin.inputs[3], PHILOX)
    return reservation, twin, [inputs[0], *reservation.outputs, algorithm, *inputs[1:]]
