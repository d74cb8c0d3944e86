"""Every split that a rule offers must give what the op gives whole, chosen by a plan or not."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.framework import op_def_registry

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import SUM, WHOLE, Partial, Rows, Sizes, Split
from multi_gpu.partition.read.program import read_program
from multi_gpu.partition.rules import RULES, splits_of
from multi_gpu.sharding import Sharding

ROWS = 3
SHARDS = Sharding(("a", "b"), host="a").split(ROWS)
REDUCERS = {
    "Sum": np.sum,
    "Max": np.max,
    "Min": np.min,
    "Prod": np.prod,
    "All": np.all,
    "Any": np.any,
}


def divides(value, layout):
    return not isinstance(layout, Rows) or value.dims[layout.axis] % ROWS == 0


def operand(array, need, value, shard):
    if isinstance(need, Sizes):
        return np.array(need.of(shard), "int64" if value.dtype == tf.int64 else "int32")
    if isinstance(need, Rows):
        size = array.shape[need.axis]
        start = shard.offset_in(size)
        return np.take(array, range(start, start + shard.share_of(size)), need.axis)
    return array


def run_split(node, split, arrays):
    results = []
    for shard in SHARDS:
        operands = [operand(arrays[value], need, value, shard) for value, need in split.needs(node)]
        if split.emit:
            results.append(split.emit(node, list(map(tf.constant, operands)), shard))
        else:
            results.append(graphs.evaluate(node.op, operands))
    for layout, *pieces in zip(split.outputs, *results, strict=True):
        if isinstance(layout, Partial):
            total = REDUCERS[layout.reduction](pieces, axis=0)
            yield total if layout.divisor is None else total / layout.divisor
        else:
            yield np.concatenate(pieces, layout.axis)


def check_splits(function, *shapes):
    """Try each split of each op in `function` and its gradient. Returns the op types tried."""
    random = np.random.default_rng(0)
    inputs = [random.uniform(0.1, 1, shape).astype("float32") for shape in shapes]

    def with_gradient(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            results = tf.nest.flatten(function(*tensors))
            loss = sum(tf.reduce_sum(tf.sin(tf.cast(y, tf.float32))) for y in results)
        return results, tape.gradient(loss, tensors)

    traced = tf.function(with_gradient, autograph=False).get_concrete_function(*inputs)
    program = read_program(traced.graph)
    arrays = dict(zip(program.inputs, inputs, strict=True))
    tried = set()
    for node in program.nodes:
        arrays.update((v, v.folded) for v in node.inputs if v not in arrays)
        if node.type == "Const":
            expected = [node.outputs[0].constant]
        else:
            expected = graphs.evaluate(node.op, [arrays[value] for value in node.inputs])
        arrays.update(zip(node.outputs, expected, strict=True))
        for split in splits_of(node):
            pairs = [*split.needs(node), *zip(node.outputs, split.outputs, strict=True)]
            if all(divides(*pair) for pair in pairs) and split.holds_for(ROWS):
                tried.add(node.type)
                for found, whole in zip(run_split(node, split, arrays), expected, strict=True):
                    assert found.shape == whole.shape, (node.name, split)
                    np.testing.assert_allclose(
                        found, whole, 1e-4, 1e-4, err_msg=f"{node.name} {split}"
                    )
    return tried


def indices(x, count):
    return tf.cast(x * count, tf.int32) % count


CUBE, IMAGES, VOLUMES = (3, 6, 3), (3, 6, 6, 3), (3, 3, 3, 3, 3)
SAMPLES = {
    "Sum Mean Max Min Prod ArgMax All Any": (
        lambda x: [
            *(f(x, [0, -1]) for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)),
            tf.reduce_prod(x, 1, keepdims=True),
            tf.argmax(x, 1),
            tf.reduce_all(x > 0.2, 0),
            tf.reduce_any(x > 0.9, 0),
        ],
        CUBE,
    ),
    "Mul SelectV2 Select Bitcast": (
        lambda x, y: [
            x * y,
            tf.where(y > 0.5, x, 0.0),
            tf.raw_ops.Select(condition=x[:, 0, 0] > 0.5, x=x, y=-x),
            tf.bitcast(x, tf.int16),
        ],
        CUBE,
        (6, 1),
    ),
    "MatMul BatchMatMulV2 Einsum": (
        lambda x, y: [
            tf.matmul(x[0], y, transpose_a=True),
            tf.matmul(x, y[None], transpose_b=True),
            tf.einsum("...ij,ik->k...j", x, y),
        ],
        CUBE,
        (6, 3),
    ),
    "Reshape ExpandDims Squeeze Transpose ConcatV2 Pack Unpack Split SplitV": (
        lambda x: [
            *(tf.reshape(x, shape) for shape in ([-1, 3], [6, 9], [3, 3, 6], [54])),
            tf.squeeze(tf.expand_dims(x, 1)),
            tf.transpose(x, [2, 0, 1]),
            tf.concat([x, x * 2], -2),
            tf.stack([x, x * 2], -2),
            tf.unstack(x, axis=-1),
            tf.split(x, 2, 1),
            tf.split(x, [1, 2], -1),
        ],
        CUBE,
    ),
    "Pad MirrorPad Slice Tile BroadcastTo Fill OneHot Cumsum ReverseV2 Roll ReverseSequence": (
        lambda x: [
            *(tf.pad(x, [[0, 0], [2, 1], [0, 0]], mode) for mode in ("CONSTANT", "REFLECT")),
            tf.slice(x, [0, 3, 0], [-1, 3, 3]),
            tf.tile(x[:1], [3, 2, 1]),
            tf.broadcast_to(x[:, :1], [3, 3, 6, 3]),
            tf.fill([3, 6], x[0, 0, 0]),
            tf.one_hot(indices(x, 3), 3, axis=1),
            tf.cumsum(x, -2),
            tf.reverse(x, [0]),
            tf.roll(x, 1, 1),
            tf.reverse_sequence(x, [1, 6, 3], seq_axis=1, batch_axis=2),
        ],
        CUBE,
    ),
    "GatherV2 UnsortedSegmentSum": (
        lambda x, y: [
            *(tf.gather(x, indices(y, 3), axis=axis) for axis in range(3)),
            tf.gather(x, indices(y, 3), batch_dims=1, axis=2),
            tf.gather(x, indices(x[..., 0], 3), batch_dims=2),
        ],
        CUBE,
        (3, 6),
    ),
    "Softmax LogSoftmax TopKV2 MatrixBandPart L2Loss SoftmaxCrossEntropyWithLogits BiasAddGrad": (
        lambda x: [
            tf.nn.softmax(x),
            tf.nn.log_softmax(x),
            tf.math.top_k(x, 3).values,
            tf.linalg.band_part(x, 1, 0),
            tf.nn.l2_loss(x),
            tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=x[0], labels=x[1]).loss,
            tf.nn.bias_add(x, x[0, 0]),
        ],
        CUBE,
    ),
    "Conv2DBackpropFilter Conv2DBackpropInput DepthwiseConv2dNativeBackpropFilter MaxPoolGrad": (
        lambda x, kernel: [
            tf.nn.conv2d(x, kernel, 2, "SAME"),
            tf.nn.depthwise_conv2d(x, kernel, [1] * 4, "VALID"),
            tf.nn.max_pool2d(x, 2, 2, "SAME"),
            tf.nn.avg_pool2d(x, 2, 2, "SAME"),
            tf.nn.space_to_depth(x, 2),
            *(tf.image.resize(x, [9, 3], method) for method in ("bilinear", "nearest", "lanczos3")),
        ],
        IMAGES,
        (3, 3, 3, 3),
    ),
    "Conv3DBackpropFilterV2 Conv3DBackpropInputV2 MaxPool3DGrad AvgPool3DGrad": (
        lambda x, kernel: [
            tf.nn.conv3d(x, kernel, [1] * 5, "SAME"),
            tf.nn.max_pool3d(x, 2, 2, "SAME"),
            tf.nn.avg_pool3d(x, 2, 2, "SAME"),
        ],
        VOLUMES,
        VOLUMES,
    ),
}


@pytest.mark.parametrize("op_types", SAMPLES, ids=lambda op_types: op_types.split()[0])
def test_every_split_gives_the_whole_result(op_types):
    assert set(op_types.split()) <= check_splits(*SAMPLES[op_types])


bounds = st.none() | st.integers(-7, 7)
subscripts = (
    st.none() | st.integers(-3, 2) | st.builds(slice, bounds, bounds, st.sampled_from([1, -1, 2]))
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(subscripts | st.just(slice(None)), min_size=1, max_size=3), st.integers(0, 4))
def test_any_subscript_follows_its_axes(entries, ellipsis_at):
    if ellipsis_at <= len(entries):
        entries = [*entries[:ellipsis_at], ..., *entries[ellipsis_at:]]
    assert "StridedSliceGrad" in check_splits(lambda x: x[tuple(entries)], IMAGES)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.builds(slice, bounds, bounds), st.builds(slice, bounds, bounds), st.booleans())
def test_a_crops_gradient_is_padded_at_the_right_places(first, second, from_the_back):
    entries = (..., first, second) if from_the_back else (slice(None), first, second)
    assert "StridedSliceGrad" in check_splits(lambda x: x[entries], IMAGES)


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "Max", lambda node: [Split([Rows(0), WHOLE], [SUM])])
    with pytest.raises(AssertionError, match="Max"):
        check_splits(lambda x: tf.reduce_max(x, 0), CUBE)


def test_rules_name_real_ops():
    assert [op_type for op_type in RULES if op_def_registry.get(op_type) is None] == []
