"""Structures, dtypes and kinds of tensor that a batch can be made of."""

import tensorflow as tf

from multi_gpu.compat import keras

from ..registry import case
from .parts import compiled, keras_3_up_to, layers


class Featurised(keras.Model):
    """Takes any input that `featurise` can turn into rows of floats."""

    def __init__(self, featurise, sample, used_layers):
        super().__init__()
        self.featurise, self.used_layers = featurise, list(used_layers)
        self.table = self.add_weight(name="table", shape=(9, 3), initializer="random_normal")
        self.head = layers.Dense(2)
        self(sample)

    def call(self, x):
        return self.head(self.featurise(x, tf.convert_to_tensor(self.table)))


def featurised(draw, x, featurise, *used_layers):
    sample = next(iter(tf.data.Dataset.from_tensor_slices(x).batch(2)))
    return compiled(Featurised(featurise, sample, used_layers)), (x, draw.normal(2))


@case()
def nested_inputs_of_every_dtype(draw):
    def featurise(x, table):
        wave = x["wave"]
        columns = [*x["small"], x["flag"], x["half"], tf.math.real(wave), tf.math.imag(wave)]
        columns.append(tf.strings.length(x["word"]))
        features = tf.stack([tf.cast(column, table.dtype) for column in columns], axis=1)
        return tf.matmul(features / 4, table[: len(columns)])

    x = {
        "small": (draw.integers(5).astype("uint8"), draw.integers(5).astype("int64")),
        "flag": draw.integers(2).astype(bool),
        "half": draw.normal().astype("float16"),
        "wave": draw.normal() + (1 if keras_3_up_to(5) else 1j) * draw.normal(),  # 3.6 has complex
        "word": draw.words(["a", "bcd", ""]),
    }
    return featurised(draw, x, featurise)


@case()
def ragged_inputs(draw):
    x = tf.RaggedTensor.from_tensor(draw.padded_tokens(9, 4), padding=0)
    return featurised(draw, x, lambda ids, table: tf.reduce_mean(tf.gather(table, ids), axis=1))


@case()
def sparse_inputs(draw):
    x = tf.sparse.from_dense(draw.normal(9) * draw.integers(2, 9))
    return featurised(draw, x, tf.sparse.sparse_dense_matmul)


@case()
def embedding_table_larger_than_the_batch(draw):
    stack = [layers.Embedding(500, 4), layers.Dense(4), layers.Flatten(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *stack])
    return compiled(model, "adagrad"), (draw.integers(20, 2), draw.normal(2))


@case()
def named_outputs_with_weights(draw):
    inputs = {"series": keras.Input((3, 2), name="series"), "id": keras.Input((1,), name="id")}
    steps = layers.Dense(2, name="steps")(inputs["series"])
    features = layers.Concatenate()([layers.Flatten()(steps), inputs["id"]])
    model = keras.Model(inputs, {"steps": steps, "total": layers.Dense(1, name="total")(features)})
    compiled(
        model,
        loss={"steps": "mse", "total": "mae"},
        weighted_metrics={"steps": ["mae"], "total": ["mse"]},
    )
    x = {"series": draw.normal(3, 2), "id": draw.normal(1)}
    y = {"steps": draw.normal(3, 2), "total": draw.normal(1)}
    return model, (x, y, {"steps": draw.uniform(3), "total": draw.uniform() * draw.integers(2)})
