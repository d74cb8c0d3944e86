import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import RetraceWarning, placement, to_multi_gpu
from multi_gpu.compat import graphs, keras


class Noisy(keras.Model):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def call(self, x, training=None):
        return x + tf.cast(self.draw(tf.shape(x)), x.dtype)


def inner_graphs(op):
    for graph in graphs.called_graphs(op):
        yield graph
        yield from (each for inner in graph.get_operations() for each in inner_graphs(inner))


def draws(graph):
    kinds = ("StatelessRandomNormalV2", "StatelessRandomUniformV2")
    return any(op.type in kinds for op in graph.get_operations())


def all_stateless_draws(shape):
    draws = [
        sample(shape, [1, 2], dtype=dtype)
        for sample in (tf.random.stateless_uniform, tf.random.stateless_normal)
        for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)
    ]
    draws += [tf.random.stateless_uniform(shape, [3, 4], 0, 9, t) for t in (tf.int32, tf.int64)]
    return draws


@pytest.mark.parametrize(("rows", "xla"), [(7, False), (2, False), (7, True)])
def test_shards_draw_their_own_rows_of_the_batch_draw(all_devices, rows, xla):
    @tf.function(jit_compile=xla)
    def add_draws(x):
        # Five samples a row, so that shards start part-way through a Philox counter.
        return [tf.cast(x, draw.dtype) + draw for draw in all_stateless_draws(tf.shape(x))]

    class Draws(keras.Model):
        def call(self, x):
            return add_draws(x)

    x = tf.zeros((rows, 5))
    for found, whole in zip(to_multi_gpu(Draws(), all_devices)(x), Draws()(x), strict=True):
        np.testing.assert_array_equal(found.numpy().astype(float), whole.numpy().astype(float))


# XLA pairs normal samples along the first axis of even size, or else along the longest.
@pytest.mark.parametrize(
    "shape",
    [(6, 3), (5, 3, 2, 3), (5, 7, 3)]
    + [pytest.param(shape, marks=pytest.mark.slow) for shape in [(7,), (10,), (9, 3, 1), (5, 5)]],
)
@pytest.mark.usefixtures("xla_allowed")
def test_under_xla_each_shard_draws_its_own_normal_samples(all_devices, shape):
    model = Noisy(lambda shape: tf.random.stateless_normal(shape, [1, 2]))
    model.compile(jit_compile=True)
    x, parallel = tf.zeros(shape), to_multi_gpu(model, all_devices)
    np.testing.assert_array_equal(parallel.predict_on_batch(x), model.predict_on_batch(x))
    graph = parallel.make_predict_function().step().function.get_concrete_function(x).graph
    drawing = {op.device for op in graph.get_operations() if any(map(draws, inner_graphs(op)))}
    assert len(drawing) == all_devices


@pytest.mark.parametrize("raw", [False, True])
def test_no_device_draws_for_another(all_devices, raw):
    keras.utils.set_random_seed(0)
    noise = Noisy(tf.random.normal) if raw else keras.layers.Dropout(0.5)
    model = keras.Sequential([keras.Input((8,)), noise, keras.layers.Dense(1)])
    report = placement(to_multi_gpu(model, all_devices), tf.zeros((24, 8)))
    assert [work.random_samples for work in report.devices.values()] == [
        8 * 24 // all_devices
    ] * all_devices


@pytest.mark.usefixtures("xla_allowed")
def test_under_xla_each_shard_draws_its_rows_of_xlas_numbers(all_devices):
    model = Noisy(lambda shape: tf.random.stateless_uniform(shape, [1, 2]))
    x = np.zeros((7, 5), "float32")
    without_xla = model(x).numpy()
    model.compile(jit_compile=True)
    expected = model.predict_on_batch(x)
    assert not np.array_equal(expected, without_xla)
    parallel = to_multi_gpu(model, all_devices)
    np.testing.assert_array_equal(parallel.predict_on_batch(x), expected)
    step = parallel.make_predict_function().step().function
    ops = step.get_concrete_function(tf.constant(x)).graph.get_operations()
    assert len({op.device for op in ops if any(map(draws, inner_graphs(op)))}) == all_devices


@pytest.mark.usefixtures("xla_allowed")
def test_a_draw_that_depends_on_no_input_is_still_made_by_xla(all_devices):
    model = Noisy(lambda _: tf.random.stateless_uniform((), [6, 0]))
    model.compile(jit_compile=True)
    x = tf.zeros((4, 1))
    expected = model.predict_on_batch(x)
    assert not np.array_equal(expected, model(x))
    np.testing.assert_array_equal(to_multi_gpu(model, all_devices).predict_on_batch(x), expected)


@pytest.mark.usefixtures("xla_allowed")
def test_a_direct_call_draws_without_xla_as_the_plain_one_does(all_devices):
    model = Noisy(lambda shape: tf.random.stateless_uniform(shape, [1, 2]))
    model.compile(jit_compile=True)
    x = tf.zeros((7, 5))
    np.testing.assert_array_equal(to_multi_gpu(model, all_devices)(x), model(x))


@pytest.mark.usefixtures("xla_allowed")
def test_a_draw_without_a_seed_is_fresh_in_each_row_and_step(all_devices):
    tf.random.set_seed(None)
    parallel = to_multi_gpu(Noisy(lambda shape: tf.random.uniform(shape, dtype="float64")), 1, 4)
    draws = [parallel.predict_on_batch(np.zeros((8, 3), "float32")) for _ in range(2)]
    assert len(np.unique(np.concatenate(draws), axis=0)) == 16


def shuffled(shape):
    numbers = tf.range(tf.reduce_prod(shape))
    single = tf.random.shuffle(numbers[:1], seed=4)
    return tf.reshape(tf.random.shuffle(numbers, seed=5) + single, shape)


def in_a_loop(shape):
    def turn(count, total):
        return count + 1, tf.random.uniform(tf.shape(total), seed=5) - 2 * total

    # Plain TensorFlow's overlapping turns would draw in any order.
    start = (0, tf.zeros(shape))
    return tf.while_loop(lambda count, _: count < 3, turn, start, parallel_iterations=1)[1]


def in_branches(shape):
    branches = [lambda: tf.random.normal(shape, seed=5), lambda: in_a_loop(shape)]
    choice = tf.random.uniform((), 0, 2, tf.int32, seed=6)
    return tf.switch_case(choice, branches) + 3 * tf.cond(choice > 0, *branches)


@pytest.mark.parametrize(
    "draw",
    [
        lambda shape: tf.random.uniform(shape, seed=5),
        lambda shape: tf.random.normal(shape, seed=5),
        lambda shape: tf.random.truncated_normal(shape, seed=5),
        lambda shape: tf.random.uniform(shape, 0, 1000, tf.int32, seed=5),
        shuffled,
        in_a_loop,
        in_branches,
    ],
    ids=["uniform", "normal", "truncated", "integers", "shuffled", "loop", "branches"],
)
@pytest.mark.filterwarnings("error::multi_gpu.RetraceWarning")
def test_a_raw_stream_goes_on_through_a_short_batch(all_devices, draw):
    plain, parallel = Noisy(draw), to_multi_gpu(Noisy(draw), all_devices)
    passes = []
    # Every Keras runs the last two shapes in one graph.
    for rows in (11, 10, 11):
        x = tf.data.Dataset.from_tensor_slices(np.zeros((rows, 3), "float32")).batch(4)
        passes.append(parallel.predict(x, verbose=0))
        np.testing.assert_array_equal(passes[-1], plain.predict(x, verbose=0))
    assert not np.array_equal(passes[0], passes[2])


def poisson(shape):
    return tf.random.poisson(shape, 3.0, seed=5)


def in_a_dataset(shape):
    def add_noise(total, _):
        return total + tf.random.uniform(tf.shape(total), seed=5)

    return tf.data.Dataset.range(3).reduce(tf.zeros(shape), add_noise)


@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (poisson, "Poisson"),
        (lambda shape: tf.switch_case(shape[0] % 2, [lambda: poisson(shape)] * 2), "Poisson"),
        (in_a_dataset, "Uniform"),
    ],
    ids=["alone", "in a branch", "in a dataset"],
)
def test_a_stream_that_cannot_go_on_is_named(draw, name):
    parallel = to_multi_gpu(Noisy(draw), 1)
    with pytest.warns(RetraceWarning, match=f"{name}.* random stream"):
        for rows in (4, 3, 2):
            parallel.predict_on_batch(np.zeros((rows, 3), "float32"))
