"""Programs on which the fuzzer found a difference, shrunk."""

import pytest
import tensorflow as tf

from multi_gpu.partition.read.program import read_program

from .comparing import assert_same
from .programs import Setting
from .words import f64, noise, weight


@pytest.mark.parametrize("sign", [1, -1])
def test_a_weight_has_a_second_derivative_only_if_its_branch_is_taken(sign):
    def build(m):
        m.p1 = weight(m, (3, 3))

    def call(m, x, ids):
        is_taken = sign * tf.reduce_sum(x) > 0
        return [tf.cond(is_taken, lambda: tf.sin(x @ m.p1), lambda: tf.tanh(x))]

    assert_same(build, call, Setting(shape=(4, 3), use="nested_tapes"))


def test_a_transpose_that_changes_nothing_does_not_hang_a_loop():
    def call(m, x, ids):
        def turn(i, state):
            return i + 1, tf.sin(tf.transpose(state, [0, 1, 2]) + state)

        return [tf.while_loop(lambda i, _: i < 2, turn, (0, x))[1]]

    # Read first, so that a relapse fails here and does not hang below.
    traced = tf.function(lambda x: call(None, x, None), autograph=False)
    nodes = read_program(traced.get_concrete_function(tf.zeros((5, 2, 10), f64)).graph).nodes
    assert "Transpose" not in {inner.type for node in nodes for inner in node.walk()}
    assert_same(lambda m: None, call, Setting(shape=(5, 2, 10), grappler=True))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_result_that_its_branch_cut_from_the_tape_gets_no_gradient(sign):
    def call(m, x, ids):
        is_cut = sign * tf.reduce_sum(x) > 0
        chosen = tf.cond(is_cut, lambda: tf.stop_gradient(x), lambda: tf.tanh(x))
        return [chosen, tf.sin(chosen)]

    assert_same(lambda m: None, call, Setting(shape=(4, 3), use="between_outputs"))


@pytest.mark.parametrize("around", ["nothing", "loop", "branch", "switch", "call"])
def test_second_derivatives_of_an_undivided_loop_whose_branches_use_different_weights(around):
    def build(m):
        m.p1, m.p2 = weight(m, (3,)), weight(m, (3,))

    def call(m, x, ids):
        def turn(state, item):
            row, is_first = item
            return tf.cond(
                is_first, lambda: tf.sin(state * m.p1) + row, lambda: tf.nn.silu(state * m.p2)
            )

        def along_batch(rows):
            items = rows, tf.constant([True, False, True, False])
            return tf.ensure_shape(tf.scan(turn, items, rows[0]), rows.shape)

        if around == "loop":
            twice = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, along_batch(y)), (0, x))
            return [twice[1]]
        if around == "branch":
            return [tf.cond(tf.reduce_sum(x * x) > 0, lambda: along_batch(x), lambda: tf.sin(x))]
        if around == "switch":
            chosen = tf.cast(tf.reduce_sum(x * x) > 0, tf.int32)
            return [tf.switch_case(chosen, [lambda: tf.sin(x), lambda: along_batch(x)])]
        return [(tf.function(along_batch) if around == "call" else along_batch)(x)]

    assert_same(build, call, Setting(shape=(4, 3), use="nested_tapes"))


def test_the_gradient_of_a_branch_spans_the_devices_where_the_branch_itself_need_not():
    def build(m):
        m.kernel = weight(m, (2, 2))

    def call(m, x, ids):
        y = x @ m.kernel
        places = tf.cast(tf.sin(9 * y[:, 0]) ** 2 * 1.999, tf.int32)
        is_first = tf.random.stateless_uniform((), [5, 0]) > 0.5

        def looked_up():
            return tf.gather(y, places, axis=1, batch_dims=1)[:, None] @ noise((1, 2), 0)

        return [tf.cond(is_first, looked_up, lambda: tf.sin(y) @ noise((2, 2), 1))]

    assert_same(build, call, Setting(shape=(6, 2), use="tape"))
