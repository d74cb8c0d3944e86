"""The faults that people meet when they train on several GPUs, each in its smallest form."""

import inspect

import tensorflow as tf

from multi_gpu.compat import keras

from ..registry import case
from .parts import (
    OwnStep,
    compiled,
    contrastive_loss,
    keras_3_up_to,
    layers,
    mean_square,
    regression,
    sandwich,
)

SGD = keras.optimizers.SGD


@case(fault="Dropout", batch_size=16)
def dropout(draw):
    return regression(draw, layers.Dropout(0.5))


@case(fault="BatchNormalization", batch_size=16)
def batch_norm(draw):
    return regression(draw, layers.BatchNormalization(momentum=0.9))


@case(fault="35 rows at batch 16", batch_size=16, rows=35)
def short_last_batch(draw):
    return regression(draw)


@case(fault="A last batch of one row, with BatchNormalization", batch_size=16, rows=33)
def batch_norm_of_one_row(draw):
    return batch_norm(draw)


@case(fault="Batch 16 on 3 devices", batch_size=16)
def indivisible_batch(draw):
    return regression(draw)


def stateful(draw, layer):
    model = keras.Sequential([keras.Input((3, 2), batch_size=16), layer, layers.Dense(2)])
    return compiled(model), (draw.normal(3, 2), draw.normal(2))


@case(fault="Stateful GRU", batch_size=16, whole_batches=True)
def stateful_gru(draw):
    return stateful(draw, layers.GRU(3, stateful=True))


@case(fault="Stateful LSTM", batch_size=16, whole_batches=True)
def stateful_lstm(draw):
    return stateful(draw, layers.LSTM(3, stateful=True))


@case(fault="Masked sequences of very uneven length", batch_size=8)
def uneven_masks(draw):
    model = keras.Sequential(
        [
            keras.Input((6,), dtype="int32"),
            layers.Embedding(9, 3, mask_zero=True),
            layers.Dense(3, activation="tanh"),  # No RNN: Keras 3.16's drop the mask.
            layers.Dense(2),
        ]
    )
    return compiled(model, weighted_metrics=["mae"]), (draw.padded_tokens(9, 6), draw.normal(6, 2))


@case(fault="`clipnorm`", batch_size=16)
def clipnorm(draw):
    return regression(draw, optimizer=SGD(0.5, clipnorm=0.1))


@case(fault="`global_clipnorm`", batch_size=16)
def global_clipnorm(draw):
    return regression(draw, optimizer=SGD(0.5, global_clipnorm=0.1))


@case(
    fault="`gradient_accumulation_steps`",
    batch_size=16,
    unsupported=None
    if "gradient_accumulation_steps" in inspect.signature(SGD).parameters
    else "Keras 2 does not accumulate gradients",
)
def gradient_accumulation(draw):
    return regression(draw, optimizer=SGD(0.05, gradient_accumulation_steps=2))


# When the data ends within an execution, plain Keras 3.3 to 3.6 runs part of one more step and
# counts it. There the reference is right only for an even number of batches.
@case(
    fault="`steps_per_execution`",
    batch_size=16,
    rows=64 if keras_3_up_to(6) else None,
)
def steps_per_execution(draw):
    return regression(draw, steps_per_execution=2)


# float16 rounds each gradient to 1e-3 of its size; a step that was not skipped gives NaN.
@case(
    fault="`mixed_float16` with one overflowing row",
    batch_size=16,
    policy="mixed_float16",
    tolerance=1e-3,
)
def float16_overflow(draw):
    model = sandwich()
    model.add(layers.Activation("linear", dtype="float32"))
    optimizer = keras.mixed_precision.LossScaleOptimizer(SGD(0.05), initial_scale=256.0)
    x, y = draw.normal(3), draw.normal(2)
    y[17] = 1e5
    return compiled(model, optimizer), (x, y)


@case(fault="Own `train_step` that takes a mean", batch_size=16)
def own_train_step(draw):
    return compiled(OwnStep(sandwich(), mean_square), loss=None), (draw.normal(3), draw.normal(2))


@case(fault="A loss that couples rows (contrastive)", batch_size=16)
def contrastive(draw):
    return regression(draw, loss=contrastive_loss)


class SummedPenalty(layers.Layer):
    def call(self, inputs):
        self.add_loss(0.01 * tf.reduce_sum(tf.square(inputs)))
        return inputs


@case(fault="`add_loss` of a sum", batch_size=16)
def summed_add_loss(draw):
    return regression(draw, SummedPenalty())


@case(batch_size=35, rows=70)
def gru_on_35_rows(draw):
    model = keras.Sequential([keras.Input((3, 2)), layers.GRU(3), layers.Dense(2)])
    return compiled(model), (draw.normal(3, 2), draw.normal(2))


@case(batch_size=10)
def mnist_cnn(draw):
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(2),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.Adadelta(1.0)
    compiled(model, optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, (draw.uniform(28, 28, 1), draw.integers(10))
