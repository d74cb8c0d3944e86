"""What values and nodes know about themselves before a step runs."""

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from multi_gpu.partition.ir.values import Contents, Node, Program, Value, static_part
from multi_gpu.partition.ir.work import heavy_work_and_its_sources, is_heavy

from .test_sizes import A, B, seeded

shapes = st.tuples(*[st.sampled_from([None, 2, 3, A, B, 2 * A])] * 3)


def value_of(shape, dtype=tf.float32):
    with tf.Graph().as_default():
        value = Value(tf.raw_ops.Placeholder(dtype=dtype), tf.TensorShape(None))
    value.learn(shape)
    return value


def node_of(make, *inputs):
    with tf.Graph().as_default():
        made = make(*(tf.zeros([2, 2]) for _ in inputs))
    node = Node(getattr(made, "op", made), "node", list(inputs))
    node.outputs = [Value(tensor, tensor.shape, node) for tensor in node.op.outputs]
    return node


def test_each_unknown_axis_gets_one_unknown_of_its_own():
    value = value_of((None, 3, None))
    assert value.known_shape == (None, 3, None)
    first, three, last = value.dims
    assert value.dims == value.known_shape == (first, 3, last)
    assert len({first, three, last}) == 3
    assert value.measured_on == [value, value]


@seeded
@given(shapes, shapes)
def test_widening_keeps_just_what_is_true_of_both(one, other):
    original = value_of(one)
    value = original.like()
    value.widen(value_of(other))
    assert value.known_shape == tuple(
        a if a == b else None for a, b in zip(one, other, strict=True)
    )
    assert original.known_shape == one


def test_learning_adds_sizes_and_ignores_a_shape_that_clashes():
    value = value_of((None, 3))
    for shape in [(5, 4), (5,), None, (A, None)]:
        value.learn(shape)
    assert value.known_shape == (A, 3)


@pytest.mark.parametrize(
    ("shape", "dtype", "nbytes"),
    [
        ((2, 3), tf.float16, 12),
        ((2 * A, 3), tf.float32, 2 * 64 * 3 * 4),
        (None, tf.float32, 0),
        ((2,), tf.string, 0),
        ((), tf.variant, 0),
    ],
)
def test_bytes_are_estimated_without_a_batch(shape, dtype, nbytes):
    assert value_of(shape, dtype).nbytes == nbytes


def test_a_list_knows_its_element_shape_only_if_all_elements_agree():
    filled = Contents(4, frozenset()).adding((A, 3))
    assert filled.adding((A, 3)).element == (A, 3)
    assert static_part(filled.element).as_list() == [None, 3]
    assert filled.adding((B, 3)).element is None
    assert filled.either(filled._replace(length=5)) == filled._replace(length=None)


@pytest.mark.parametrize(
    ("make", "draws", "has_effects"),
    [
        (lambda: tf.constant(1.0), False, False),
        (lambda: tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32, seed=1), True, False),
        (lambda: tf.raw_ops.Assert(condition=True, data=[1]), False, True),
    ],
)
def test_only_a_node_that_changes_or_checks_something_must_run(make, draws, has_effects):
    node = node_of(make)
    assert (node.draws, node.has_effects) == (draws, has_effects)


def test_heavy_work_is_found_in_blocks_and_traced_back_to_its_sources():
    x = value_of((2, 2))
    before, beside = node_of(tf.sin, x), node_of(tf.cos, x)
    call = node_of(tf.identity, *before.outputs)
    call.blocks = [Program([], [node_of(tf.matmul, x, x)], [])]
    nodes = [before, beside, call, node_of(tf.tanh, *call.outputs)]
    assert list(filter(is_heavy, nodes)) == [call]
    assert heavy_work_and_its_sources(Program([x], nodes, [])) == {before, call}
