"""The models of the rehearsal, each with the shapes of one device's share of a batch."""

from typing import NamedTuple

import tensorflow as tf

from multi_gpu.compat import keras
from multi_gpu_bench.models import mnist_cnn

layers = keras.layers
WORDS = 50257


class Subject(NamedTuple):
    model: keras.Model
    optimizer: object
    x: tf.TensorSpec
    y: tf.TensorSpec

    def batch(self, devices):
        return tuple(
            tf.TensorSpec([spec.shape[0] * devices, *spec.shape[1:]], spec.dtype)
            for spec in (self.x, self.y)
        )


def classifier(model, optimizer, rows):
    x = tf.TensorSpec([rows, *model.input_shape[1:]], model.inputs[0].dtype)
    return Subject(model, optimizer, x, tf.TensorSpec([rows], tf.int32))


def mnist():
    return classifier(mnist_cnn.build(), keras.optimizers.Adadelta(1.0), 32)


def dense():
    """Twenty small layers, whose step is little but the optimizer's update."""
    hidden = [layers.Dense(64, "relu") for _ in range(19)]
    last = layers.Dense(64, "softmax", dtype="float32")
    return classifier(
        keras.Sequential([keras.Input((64,)), *hidden, last]), keras.optimizers.Adam(), 4
    )


def resnet50():
    return classifier(keras.applications.ResNet50(weights=None), keras.optimizers.SGD(0.1, 0.9), 64)


def convnext():
    return classifier(keras.applications.ConvNeXtTiny(weights=None), keras.optimizers.AdamW(), 64)


def lstm():
    model = keras.Sequential(
        [
            keras.Input((100,), dtype="int32"),
            layers.Embedding(1000, 128),
            layers.LSTM(256, return_sequences=True),
            layers.LSTM(256),
            layers.Dense(10, activation="softmax", dtype="float32"),
        ]
    )
    return classifier(model, keras.optimizers.Adam(), 64)


class LowRankDense(layers.Layer):
    """A Dense layer as Keras 3's `enable_lora` makes it. Keras 2 has no such method."""

    def __init__(self, width, rank=4):
        super().__init__()
        self.kernel = self.add_weight(name="kernel", shape=(width, width), trainable=False)
        self.down = self.add_weight(name="down", shape=(width, rank))
        self.up = self.add_weight(name="up", shape=(rank, width), initializer="zeros")

    def call(self, x):
        return x @ (self.kernel + tf.matmul(self.down, self.up))


def decoder(blocks, width, tokens, rows, words=WORDS, low_rank=False):
    """A GPT-2 with dropout. With `low_rank`, only factors on its queries and values are trained."""
    fixed = {"trainable": not low_rank}
    text = keras.Input((tokens,), dtype="int32")
    x = layers.Dropout(0.1)(layers.Embedding(words, width, **fixed)(text))
    for _ in range(blocks):
        key = layers.LayerNormalization(**fixed)(x)
        query, value = (LowRankDense(width)(key) if low_rank else key for _ in range(2))
        attention = layers.MultiHeadAttention(width // 64, 64, dropout=0.1)
        x += layers.Dropout(0.1)(attention(query, value, key, use_causal_mask=True))
        attention.trainable = not low_rank  # Its inner layers exist only after the first call.
        wide = layers.Dense(4 * width, "gelu", **fixed)(layers.LayerNormalization(**fixed)(x))
        x += layers.Dropout(0.1)(layers.Dense(width, **fixed)(wide))
    chances = layers.Activation("softmax", dtype="float32")(layers.Dense(words, **fixed)(x))
    spec = tf.TensorSpec([rows, tokens], tf.int32)
    return Subject(keras.Model(text, chances), keras.optimizers.Adam(), spec, spec)


def transformer():
    return decoder(blocks=24, width=1024, tokens=1024, rows=8)


def lora():
    """A model of the size of distilgpt2, in which only low-rank factors are trained."""
    return decoder(blocks=6, width=768, tokens=128, rows=8, low_rank=True)


MODELS = {
    make.__name__: make for make in (dense, mnist, resnet50, convnext, transformer, lstm, lora)
}
