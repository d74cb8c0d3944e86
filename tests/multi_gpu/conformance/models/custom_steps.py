"""Models that bring their own train_step, test_step, predict_step or compute_loss."""

import tensorflow as tf

from multi_gpu.compat import KERAS_3, keras
from multi_gpu.compat.models import TENSORFLOW_SERIES

from ..registry import case
from .parts import OwnStep, compiled, descend, layers, mean_square, sandwich


def network(inputs, outputs, *middle):
    hidden = layers.Dense(4, activation="tanh")
    return keras.Sequential([keras.Input((inputs,)), hidden, *middle, layers.Dense(outputs)])


class Noise(layers.Layer):
    """Standard normal draws, made in the way that the installed Keras recommends."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(3) if hasattr(keras, "random") else None

    def call(self, like):
        if self.seeds is None:
            return tf.random.normal(tf.shape(like), dtype=like.dtype)
        return keras.random.normal(tf.shape(like), dtype=like.dtype.name, seed=self.seeds)


class VAE(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder, self.noise = encoder, decoder, Noise()

    def train_step(self, data):
        (x,) = tf.nest.flatten(data)
        with tf.GradientTape() as tape:
            mean, log_variance = tf.split(self.encoder(x, training=True), 2, axis=-1)
            code = mean + tf.exp(log_variance / 2) * self.noise(mean)
            error = tf.reduce_mean(tf.square(self.decoder(code, training=True) - x))
            divergence = tf.reduce_mean(mean**2 + tf.exp(log_variance) - log_variance - 1) / 2
            loss = error + divergence
        descend(self.optimizer, tape, loss, self.trainable_weights)
        return {"error": error, "divergence": divergence}


@case(trains_only=True)
def vae(draw):
    model = VAE(network(3, 4), network(2, 3))
    return compiled(model, keras.optimizers.Adam(0.01), loss=None), (draw.normal(3),)


class GAN(keras.Model):
    """Two optimizers, and real and generated rows joined into one batch of twice the size."""

    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic, self.noise = generator, critic, Noise()
        self.critic_optimizer = keras.optimizers.Adam(0.01)

    def generate(self, real):
        width = self.generator.input_shape[-1]
        code = self.noise(tf.zeros((tf.shape(real)[0], width), real.dtype))
        return self.generator(code, training=True)

    def train_step(self, data):
        (real,) = tf.nest.flatten(data)
        ones = tf.ones((tf.shape(real)[0], 1), real.dtype)
        both, labels = tf.concat([self.generate(real), real], 0), tf.concat([0 * ones, ones], 0)
        with tf.GradientTape() as tape:
            logits = self.critic(both, training=True)
            critic_loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
        descend(self.critic_optimizer, tape, critic_loss, self.critic.trainable_weights)
        with tf.GradientTape() as tape:
            generator_loss = tf.reduce_mean(tf.nn.softplus(-self.critic(self.generate(real))))
        descend(self.optimizer, tape, generator_loss, self.generator.trainable_weights)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


@case(trains_only=True)
def gan(draw):
    model = GAN(network(2, 3, layers.BatchNormalization()), network(3, 1, layers.Dropout(0.25)))
    return compiled(model, keras.optimizers.Adam(0.01), loss=None), (draw.normal(3),)


@case(
    eager_reference="Grappler turns plain Keras's loss into NaN"
    if TENSORFLOW_SERIES < (2, 22) or not KERAS_3
    else None
)
def gradient_penalty(draw):
    def objective(model, x, y):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            first, second = tf.unstack(model(x, training=True), axis=1)
        slopes = tf.norm(tape.gradient(first, x), axis=1) + tape.gradient(second, x)[:, 0]
        return mean_square(model, x, y) + tf.reduce_mean(tf.square(slopes - 1))

    model = OwnStep(sandwich(layers.BatchNormalization()), objective)
    return compiled(model, keras.optimizers.SGD(0.01), None), (draw.normal(3), draw.normal(2))


class SharpnessAware(OwnStep):
    """Changes the weights between two passes of one step."""

    def train_step(self, data):
        weights = self.trainable_weights
        with tf.GradientTape() as tape:
            loss = self.objective(self, *data)
        ascent, _ = tf.clip_by_global_norm(tape.gradient(loss, weights), 0.05)
        for weight, step in zip(weights, ascent, strict=True):
            weight.assign_add(step)
        with tf.GradientTape() as tape:
            loss = self.objective(self, *data)
        gradients = tape.gradient(loss, weights)
        for weight, step in zip(weights, ascent, strict=True):
            weight.assign_sub(step)
        self.optimizer.apply_gradients(zip(gradients, weights, strict=True))
        return self.report(loss)

    def predict_step(self, data):
        outputs = self(data[0])
        return {"centred": outputs - tf.reduce_mean(outputs, 0), "best": tf.argmax(outputs, 1)}


@case()
def weights_changed_within_a_step(draw):
    model = SharpnessAware(sandwich(), mean_square)
    return compiled(model, loss=None), (draw.normal(3), draw.normal(2))


class WorstRows(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        errors = tf.reduce_sum(tf.square(y - y_pred), axis=1)
        return tf.reduce_mean(tf.math.top_k(errors, k=2).values)


@case()
def own_compute_loss(draw):
    model = WorstRows([keras.Input((3,)), layers.Dense(4, activation="tanh"), layers.Dense(2)])
    return compiled(model, loss=None), (draw.normal(3), draw.normal(2))
