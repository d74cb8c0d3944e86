"""Pieces that the cases share."""

import tensorflow as tf

from multi_gpu.compat import KERAS_3, keras
from multi_gpu.compat.models import KERAS_SERIES

layers = keras.layers

NEEDS_KERAS_3 = None if KERAS_3 else "Keras 2 does not have this feature"


def keras_3_up_to(minor):
    """For leaving out the few pieces that an old version cannot run even without the wrapper."""
    return KERAS_3 and (3, minor) >= KERAS_SERIES


def compiled(model, optimizer=None, loss="mse", **options):
    # On a GPU Keras 3 would choose XLA, whose random streams and missing kernels differ.
    options.setdefault("jit_compile", False)
    model.compile(optimizer=optimizer or keras.optimizers.SGD(0.05), loss=loss, **options)
    return model


def sandwich(*middle):
    """Trainable layers on both sides, so that gradients have to flow through the middle."""
    return keras.Sequential(
        [keras.Input((3,)), layers.Dense(4, activation="tanh"), *middle, layers.Dense(2)]
    )


def regression(draw, *middle, **options):
    return compiled(sandwich(*middle), **options), (draw.normal(3), draw.normal(2))


def joined(inputs, branches, **options):
    """One model that depends on every branch: a single trace then covers many layers."""
    features = layers.Concatenate()([layers.Flatten()(branch) for branch in branches])
    output = layers.Dense(2)(layers.Activation("tanh")(features))
    return compiled(keras.Model(inputs, output), keras.optimizers.SGD(0.01), **options)


def if_present(name, *args, **kwargs):
    """The layer in a list, or no layer where this Keras does not have it."""
    return [getattr(layers, name)(*args, **kwargs)] if hasattr(layers, name) else []


class Apply(layers.Layer):
    """Raw TensorFlow as a layer that keeps the shape of its input."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, inputs):
        outputs = self.function(inputs)
        outputs.set_shape(inputs.shape)  # Keras 2 reads the shape from the graph.
        return outputs

    def compute_output_shape(self, input_shape):
        return input_shape


class OwnStep(keras.Model):
    """A network whose `objective` is minimised by a train_step that uses no Keras loss."""

    def __init__(self, network, objective):
        super().__init__()
        self.network = network
        self.objective = objective
        self.tracker = keras.metrics.Mean(name="objective")
        self(tf.zeros((1, *network.input_shape[1:]), keras.backend.floatx()))

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, x, training=False):
        return self.network(x, training=training)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.objective(self, *data)
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return self.report(loss)

    def test_step(self, data):
        return self.report(self.objective(self, *data))

    def report(self, loss):
        self.tracker.update_state(loss)
        return {"objective": self.tracker.result()}


def descend(optimizer, tape, loss, weights):
    optimizer.apply_gradients(list(zip(tape.gradient(loss, weights), weights, strict=True)))


def mean_square(model, x, y):
    return tf.reduce_mean(tf.square(model(x, training=True) - y))


def contrastive_loss(y_true, y_pred):
    """Each row against all rows of the batch, with its own target as the right answer."""
    logits = tf.matmul(y_pred, tf.cast(y_true, y_pred.dtype), transpose_b=True)
    return -tf.linalg.diag_part(tf.nn.log_softmax(logits))
