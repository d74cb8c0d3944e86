"""Layers made of randomly chosen tensor ops, for the combinations that nobody thought of.

Most axes are multiples of the number of rows, so the rows can be mistaken for any of them.
"""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from multi_gpu.compat import keras

from .harness import Schedule, assert_as_on_one_device, at_most_available, seeded
from .models.parts import Apply, compiled, layers
from .registry import Case

OPS_IN_A_PROGRAM = 24
MOST_ELEMENTS = 600


def reshaped(x, axis, random):
    dims, left = [], math.prod(x.shape)
    for _ in range(random.integers(3)):
        dims.append(int(random.choice([d for d in range(1, left + 1) if left % d == 0])))
        left //= dims[-1]
    return tf.reshape(x, [*dims, left])


def reduced(x, axis, random):
    reduce = random.choice([tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min])
    return reduce(x, axis, keepdims=len(x.shape) == 1 or bool(random.integers(2)))


def sliced(x, axis, random):
    size = x.shape[axis]
    options = [np.s_[::-1], np.s_[::2], np.s_[size // 2 :], np.s_[-size:size], np.s_[:1], None]
    return x[(*[np.s_[:]] * axis, options[random.integers(len(options))])]


def along(x, axis, value, elsewhere):
    return [value if index == axis else elsewhere for index in range(len(x.shape))]


def constant_along(x, axis, random):
    return random.normal(size=along(x, axis, x.shape[axis], 1))


def gathered(x, axis, random):
    return tf.gather(x, random.integers(x.shape[axis], size=x.shape[axis]), axis=axis)


def looped(x, axis, random):
    steps = tf.experimental.numpy.moveaxis(x, axis, 0)
    return tf.scan(lambda state, step: tf.sin(state + step), steps)


def branched(x, axis, random):
    seed = random.integers(1000)

    def branch(scale):
        # The two differ, since their gradients keep intermediates in the same places.
        inner, own_seed = random.choice([reduced, sliced, gathered]), random.integers(1000)
        return lambda: x + tf.reduce_mean(inner(scale * x, axis, np.random.default_rng(own_seed)))

    # A draw keeps the condition from being folded away, and depends on no row.
    return tf.cond(tf.random.stateless_uniform((), (seed, 0)) > 0.5, branch(1.0), branch(-2.0))


OPS = [
    reshaped,
    reshaped,
    reduced,
    reduced,
    sliced,
    gathered,
    looped,
    branched,
    lambda x, axis, random: tf.transpose(x, random.permutation(len(x.shape))),
    lambda x, axis, random: x * x,
    lambda x, axis, random: x - tf.reduce_mean(x, axis, keepdims=True),
    lambda x, axis, random: x + constant_along(x, axis, random),
    lambda x, axis, random: x * tf.random.stateless_normal(x.shape, (axis, 1), dtype=x.dtype),
    lambda x, axis, random: tf.concat([x, 2 * x], axis),
    lambda x, axis, random: tf.stack([x, -x], axis),
    lambda x, axis, random: tf.tile(x, along(x, axis, 2, 1)),
    lambda x, axis, random: tf.pad(x, along(x, axis, [0, x.shape[axis]], [0, 0])),
    lambda x, axis, random: tf.broadcast_to(x, [x.shape[axis], *x.shape]),
    lambda x, axis, random: tf.cumsum(x, axis),
    lambda x, axis, random: tf.roll(x, 1, axis),
    lambda x, axis, random: tf.nn.softmax(x, axis),
    lambda x, axis, random: tf.tensordot(x, x, [[axis], [axis]]) + tf.zeros([1], x.dtype),
    lambda x, axis, random: tf.tensordot(x, random.normal(size=(x.shape[axis], 4)), [[axis], [0]]),
]


def program(seed):
    def run(inputs):
        random = np.random.default_rng(seed)
        values, total = [inputs], inputs
        for _ in range(OPS_IN_A_PROGRAM):
            x = values[random.integers(max(0, len(values) - 3), len(values))]
            y = random.choice(OPS)(x, int(random.integers(len(x.shape))), random)
            # The offsets break ties, which rounding would otherwise decide for max and min.
            y = tf.sin(y + random.normal(size=y.shape))
            total += 0.1 * tf.reduce_mean(y)
            if math.prod(y.shape) <= MOST_ELEMENTS and len(y.shape) <= 3:
                values.append(y)
        return total

    return run


@pytest.mark.parametrize("examples", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_any_program_of_tensor_ops_trains_as_on_one_device(examples):
    @seeded(examples)
    @given(st.integers(0, 2**16), st.integers(2, 5), st.integers(2, 4))
    def check(seed, rows, count):
        def build(draw):
            stack = [keras.Input((3,), batch_size=rows), layers.Dense(2 * rows)]
            model = compiled(keras.Sequential([*stack, Apply(program(seed))]))
            return model, (draw.normal(3), draw.normal(2 * rows))

        case = Case(
            "program", build, batch_size=rows, whole_batches=True, unsplit="products may mix rows"
        )
        assert_as_on_one_device(case, Schedule(batches=2), at_most_available(count))

    check()
