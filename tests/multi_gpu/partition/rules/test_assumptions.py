"""Programs that look like what a rule or a pattern expects, and are something else."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu.partition.ir.layout import Rows
from multi_gpu.partition.plan.planner import make_plan
from multi_gpu.partition.read.program import read_program
from multi_gpu.partition.rules import splits_of

from ...fuzz.comparing import assert_same
from ...fuzz.programs import Setting
from ...fuzz.words import f64, i32, noise

ROWS = 4


def assert_right(function, shape=(ROWS, ROWS)):
    """`function(x, ids)` and its gradient, wrapped against plain."""
    setting = Setting(shape, devices=4, grappler=True)
    assert_same(lambda m: None, lambda m, x, ids: [function(x, ids)], setting)


def plan_of(function, *inputs):
    def with_gradient(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x, *rest)
        return y, tf.convert_to_tensor(tape.gradient(y, x, y, unconnected_gradients="zero"))

    traced = tf.function(with_gradient, autograph=False).get_concrete_function(*inputs)
    program = read_program(traced.graph)
    return make_plan(program, program.inputs, len(inputs[0]), xla=False)


def segment_sums_take_rows(plan):
    """For each segment sum, in loops and branches too, whether shards use only their own rows."""
    for node, runs in plan.runs.items():
        for split in runs:
            if split and split.blocks:
                yield from (own for block in split.blocks for own in segment_sums_take_rows(block))
            elif any(inner.type == "UnsortedSegmentSum" for inner in node.walk()):
                yield split is not None and split.inputs[0] == split.outputs[0] == Rows(0)


def flat_gather(x, places, groups=ROWS):
    starts = tf.range(groups)[:, None] * (ROWS * ROWS // groups)
    flat = tf.reshape(tf.reshape(places, [groups, -1]) + starts, [-1])
    return tf.gather(tf.reshape(tf.sin(x), [-1]), flat)


@pytest.mark.parametrize("shift", [[0, -3, -3, -3], [3, 3, 3, 0]], ids=["previous", "next"])
def test_a_flat_gather_may_reach_into_another_row(shift):
    assert_right(lambda x, ids: flat_gather(x, ids + np.int32(shift)[:, None]))


def test_the_groups_of_a_flat_gather_need_not_be_rows():
    assert_right(lambda x, ids: flat_gather(x, (5 * ids) % 8, groups=2))


def test_a_shard_takes_its_segments_from_the_terms_of_all_rows():
    def spread(x, ids):
        sums = tf.math.unsorted_segment_sum(x[:, 0], 5 * ids[:, 0] - 1, ROWS * ROWS)
        return x * tf.reshape(sums, x.shape)

    assert_right(spread)


def cross_entropy(x, ids):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(ids[:, 0], x)


def cross_entropy_in_a_loop(x, ids):
    return tf.scan(lambda s, i: s + cross_entropy(s, i[:, None])[:, None], tf.transpose(ids), x)


def cross_entropy_in_a_branch(x, ids):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: cross_entropy(x, ids), lambda: x[:, 0])


PROVED = {
    "cross-entropy": cross_entropy,
    "cross-entropy of sequences": lambda x, ids: tf.nn.sparse_softmax_cross_entropy_with_logits(
        ids, x[:, None] * x[..., None]
    ),
    "cross-entropy in a loop": cross_entropy_in_a_loop,
    "cross-entropy in a branch": cross_entropy_in_a_branch,
    "remainder": lambda x, ids: flat_gather(x, (ids - 2) % ROWS),
    "clipped": lambda x, ids: flat_gather(x, tf.clip_by_value(2 * ids - 1, 0, ROWS - 1)),
    "argmax": lambda x, ids: tf.gather(x, tf.argmax(x, 1), batch_dims=1),
    "top k": lambda x, ids: tf.gather(x, tf.math.top_k(x, 2).indices, batch_dims=1),
}


@pytest.mark.parametrize("name", PROVED)
def test_indices_that_provably_stay_in_their_row_need_no_exchange(name):
    plan = plan_of(PROVED[name], noise((ROWS, ROWS), 0), np.zeros((ROWS, ROWS), "int32"))
    assert set(segment_sums_take_rows(plan)) == {True}
    assert_right(PROVED[name])


@pytest.mark.parametrize("end", [ROWS, ROWS + 1])
def test_a_mask_proves_only_the_range_that_it_lets_through(end):
    def masked(x, ids):
        labels = 2 * ids[:, 0] + [0, 0, 0, -9]
        terms = tf.where((labels < 0) | (labels >= end), tf.zeros([ROWS], f64), x[:, 0])
        return tf.math.unsorted_segment_sum(terms, labels + tf.range(ROWS) * ROWS, ROWS * ROWS)

    plan = plan_of(masked, noise((ROWS, ROWS), 0), np.zeros((ROWS, ROWS), "int32"))
    assert set(segment_sums_take_rows(plan)) == {end == ROWS}
    assert_right(masked)


def test_labels_that_broadcast_are_not_taken_for_rows():
    labels = tf.nn.softmax(noise((ROWS,), 0))
    assert_right(
        lambda x, ids: tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=x, labels=labels).loss
    )


def test_a_sum_is_rounded_only_when_it_is_complete():
    def cancelling(x, ids):
        total = tf.reduce_sum(tf.round(8 * x) + 2.0**40 * np.array([[1], [1], [-1], [-1]]), 0)
        return tf.cast(tf.cast(total, tf.float32), f64)

    assert_right(cancelling)


def test_a_list_tells_the_whole_batchs_element_shape():
    def scaled(x, ids):
        items = tf.raw_ops.TensorListFromTensor(tensor=x[None], element_shape=x.shape)
        shape = tf.raw_ops.TensorListElementShape(input_handle=items, shape_type=i32)
        return x * tf.cast(tf.reshape(shape, [2])[0], f64)

    assert_right(scaled)


def pushed(*items):
    stack = tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=i32)
    for item in items:
        stack = tf.raw_ops.TensorListPushBack(input_handle=stack, tensor=item)
    return stack


def popped(stack):
    return tf.raw_ops.TensorListPopBack(input_handle=stack, element_shape=[], element_dtype=i32)


def second_pop():
    return popped(popped(pushed(2, 3))[0])[1]


def pop_after_no_turn(turns):
    def push(turn, stack):
        return turn + 1, tf.raw_ops.TensorListPushBack(input_handle=stack, tensor=3)

    return popped(tf.while_loop(lambda turn, _: turn < turns, push, (0, pushed(2)))[1])[1]


def test_a_list_holds_more_than_the_last_item_that_was_pushed():
    assert_right(lambda x, ids: x * tf.cast(second_pop(), f64))
    assert_right(lambda x, ids: x * tf.cast(pop_after_no_turn(-ids[0, 0]), f64))


def test_an_optional_may_come_from_the_branch_that_says_nothing_of_it():
    def chosen(x, ids):
        def unknown():
            return tf.raw_ops.StopGradient(input=tf.raw_ops.OptionalFromValue(components=[2]))

        three = tf.raw_ops.OptionalFromValue
        optional = tf.cond(ids[0, 0] < 0, lambda: three(components=[3]), unknown)
        (value,) = tf.raw_ops.OptionalGetValue(
            optional=optional, output_types=[i32], output_shapes=[[]]
        )
        return x * tf.cast(value, f64)

    assert_right(chosen)


def test_lists_are_not_split_by_the_rules_for_tensors():
    traced = tf.function(lambda: tf.stack([pushed(1), pushed(2)]), autograph=False)
    nodes = read_program(traced.get_concrete_function().graph).nodes
    assert [splits_of(node) for node in nodes if node.type == "Pack"] == [[]]


@pytest.mark.parametrize("rows", [ROWS, None])
def test_fused_batch_norm_is_written_out_only_together_with_its_gradient(rows):
    @tf.function(autograph=False)
    def both(x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.compat.v1.nn.fused_batch_norm(x, [1.0], [0.0])[0]
        return y, tape.gradient(y, x, upstream)

    specs = [tf.TensorSpec(size and [size, 2, 2, 1]) for size in (rows, None if rows else ROWS)]
    nodes = read_program(both.get_concrete_function(*specs).graph).nodes
    assert sum(node.type.startswith("FusedBatchNorm") for node in nodes) == (0 if rows else 2)


def test_a_stated_shape_is_checked_even_if_only_its_size_is_used():
    def count(x):
        return x * tf.cast(tf.size(tf.where(x[:, 0] > 0, name="kept")), x.dtype)

    graph = tf.function(count, autograph=False).get_concrete_function(noise((ROWS, 2), 0)).graph
    program = read_program(graph, stated={"kept": [tf.TensorShape([ROWS, 1])]})
    plan = make_plan(program, program.inputs, ROWS, xla=False)
    assert [runs for node, runs in plan.runs.items() if node.is_checked] == [[None]]
