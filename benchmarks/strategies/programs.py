"""Small programs under MirroredStrategy. `programs.py NAME` runs one.

Each docstring is a pattern for what a check must name if the program differs from one device.
`programs.py --plain NAME...` prints how far apart each ends on 1 and on 4 logical devices.
"""

import json
import multiprocessing
import sys

import numpy as np
import tensorflow as tf
from tensorflow import keras

layers, SGD = keras.layers, keras.optimizers.SGD
BATCH = 16


def _data(rows=3 * BATCH):
    random = np.random.RandomState(0)
    x = random.normal(size=(rows, 6)).astype("float32")
    return x, (x[:, :2] * 2 + random.normal(size=(rows, 2))).astype("float32")


def _model(*middle, **options):
    hidden = layers.Dense(8, activation="tanh", name="hidden", **options)
    return keras.Sequential([keras.Input((6,)), hidden, *middle, layers.Dense(2, name="head")])


def _fit(strategy, build, optimizer=lambda: SGD(0.1), data=None, **options):
    with strategy.scope():
        model = build()
        model.compile(optimizer(), "mse", metrics=["mae"])
    history = model.fit(*data or _data(), BATCH, epochs=2, shuffle=False, verbose=0, **options)
    return model, history.history


def _loop(strategy, scale, build=_model):
    """`scale` turns each row's loss and the penalties into what one replica differentiates."""
    with strategy.scope():
        model, optimizer = build(), keras.optimizers.Adam(0.01)
        optimizer.build(model.trainable_weights)

    def step(x, y):
        with tf.GradientTape() as tape:
            rows = tf.reduce_mean((model(x, training=True) - y) ** 2, axis=1)
            loss = scale(rows, sum(model.losses, tf.constant(0.0)))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    @tf.function
    def distributed_step(batch):
        return strategy.reduce("SUM", strategy.run(step, args=batch), axis=None)

    batches = tf.data.Dataset.from_tensor_slices(_data()).batch(BATCH).repeat(2)
    losses = [distributed_step(each) for each in strategy.experimental_distribute_dataset(batches)]
    return model, {"loss": list(map(float, losses))}


def _averaged(rows):
    return tf.nn.compute_average_loss(rows, global_batch_size=BATCH)


def dense(strategy):
    """the loss|metric"""
    return _fit(strategy, _model, keras.optimizers.Adam, validation_data=_data(BATCH))


def convolution(strategy):
    """the loss|metric"""
    middle = layers.Reshape((4, 2)), layers.Conv1D(3, 2), layers.MaxPooling1D(), layers.Flatten()
    return _fit(strategy, lambda: _model(*middle))


def batch_normalization(strategy):
    """BatchNormalization"""
    return _fit(strategy, lambda: _model(layers.BatchNormalization()))


def synchronized_normalization(strategy):
    """BatchNormalization"""
    return _fit(strategy, lambda: _model(layers.BatchNormalization(synchronized=True)))


def layer_normalization(strategy):
    """LayerNormalization"""
    return _fit(strategy, lambda: _model(layers.LayerNormalization()))


def dropout(strategy):
    """Dropout"""
    # Other masks are no change, so the plain runs draw none.
    return _fit(strategy, lambda: _model(layers.Dropout(0.0 if "--plain" in sys.argv else 0.5)))


def clipped_norm(strategy):
    """SGD"""
    return _fit(strategy, _model, lambda: SGD(0.1, clipnorm=0.5))


def clipped_values(strategy):
    """SGD"""
    return _fit(strategy, _model, lambda: SGD(0.1, clipvalue=0.2))


def short_last_batch(strategy):
    """the loss"""
    return _fit(strategy, _model, data=_data(2 * BATCH + 10))


def weight_penalty(strategy):
    """hidden"""
    return _fit(strategy, lambda: _model(kernel_regularizer=keras.regularizers.L2(0.1)))


def activity_penalty(strategy):
    """hidden"""
    return _fit(strategy, lambda: _model(activity_regularizer=keras.regularizers.L2(0.1)))


def weighted_rows(strategy):
    """the loss|metric"""
    return _fit(strategy, _model, sample_weight=np.linspace(0, 2, 3 * BATCH, dtype="float32"))


class LogsItsOwnRows(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = _model()

    def call(self, x):
        return self.inner(x)

    def train_step(self, data):
        return {**super().train_step(data), "mean_input": tf.reduce_mean(data[0])}


def logged_mean(strategy):
    """metric mean_input"""
    return _fit(strategy, LogsItsOwnRows)


def loop(strategy):
    """the loss"""
    return _loop(strategy, lambda rows, _: _averaged(rows))


def loop_with_a_scaled_penalty(strategy):
    """hidden"""
    return _loop(
        strategy,
        lambda rows, penalty: _averaged(rows) + tf.nn.scale_regularization_loss(penalty),
        lambda: _model(kernel_regularizer="l2"),
    )


def loop_with_an_unscaled_penalty(strategy):
    """hidden"""
    build = lambda: _model(kernel_regularizer="l2")  # noqa: E731
    return _loop(strategy, lambda rows, penalty: _averaged(rows) + penalty, build)


def loop_that_scales_twice(strategy):
    """the loss"""
    return _loop(strategy, lambda rows, _: _averaged(rows) / strategy.num_replicas_in_sync)


def _run(name, devices=None):
    keras.utils.set_random_seed(0)
    model, history = globals()[name](tf.distribute.MirroredStrategy(devices))
    return [
        np.concatenate([np.ravel(each) for each in part])
        for part in (model.get_weights(), history.values())
    ]


def _run_alone(name, count):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
    try:
        return _run(name, [f"CPU:{at}" for at in range(count)])
    except Exception as error:
        return type(error).__name__


def _gaps(name):
    # Two strategies of one process mix up each other's exchanges.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        one, four = (pool.apply(_run_alone, (name, count)) for count in (1, 4))
    assert not isinstance(one, str), f"{name} fails on one device with {one}"
    if isinstance(four, str):
        return four
    return [float(np.abs(a - b).max()) for a, b in zip(one, four, strict=True)]


if sys.argv[1] == "--plain":
    print(json.dumps({name: _gaps(name) for name in sys.argv[2:]}))
else:
    _run(sys.argv[1])
