"""Workloads with no planted fault. Each function that takes a seed is one."""

import numpy as np
import tensorflow as tf
from parts import ROWS, L, classifier, dense, images, sequences, split, vectors, words
from tensorflow import keras

optimizers, callbacks = keras.optimizers, keras.callbacks


def mlp(seed):
    return classifier(vectors(seed), dense(activation="relu"), dense(activation="relu"))


def dropout(seed):
    return classifier(vectors(seed), dense(32), L.Dropout(0.4), dense(), L.Dropout(0.1))


def chaotic(seed):
    layers = (dense(32, activation="relu") for _ in range(5))
    return classifier(vectors(seed), *layers, optimizer=optimizers.Adam(0.1))


def batch_norm(seed):
    return classifier(vectors(seed), dense(activation=None), L.BatchNormalization(), L.ReLU())


def layer_norm(seed):
    layers = dense(activation="gelu"), L.LayerNormalization()
    return classifier(vectors(seed), *layers, optimizer=optimizers.AdamW(0.01))


def noise(seed):
    layers = L.GaussianNoise(0.2), dense(), L.GaussianDropout(0.2)
    return classifier(vectors(seed), *layers, optimizer=optimizers.RMSprop(0.01))


def cnn(seed):
    layers = L.Conv2D(8, 3, activation="relu"), L.MaxPooling2D(), L.Flatten(), L.Dropout(0.25)
    return classifier(images(seed), *layers, optimizer=optimizers.Adadelta(1.0))


def separable(seed):
    layers = L.SeparableConv2D(8, 3, activation="swish"), L.GlobalAveragePooling2D()
    return classifier(images(seed), *layers, optimizer=optimizers.Adamax(0.02))


def flips(seed):
    layers = L.RandomFlip(), L.Conv2D(4, 3, strides=2), L.SpatialDropout2D(0.2), L.Flatten()
    return classifier(images(seed), *layers)


def conv1d(seed):
    layers = L.Conv1D(8, 3, padding="causal", activation="elu"), L.GlobalMaxPooling1D()
    return classifier(sequences(seed), *layers, optimizer=optimizers.Adagrad(0.2))


def lstm(seed):
    return classifier(sequences(seed), L.LSTM(8))


def gru(seed):
    return classifier(sequences(seed), L.Bidirectional(L.GRU(4)))


def masked(seed):
    layers = L.Embedding(20, 8, mask_zero=True), L.LSTM(8)
    return classifier(words(seed), *layers, optimizer=optimizers.SGD(0.5))


def bag_of_words(seed):
    layers = L.Embedding(20, 8), L.GlobalAveragePooling1D()
    return classifier(words(seed), *layers, optimizer=optimizers.SGD(1.0))


class Block(L.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = L.MultiHeadAttention(2, 4), L.LayerNormalization()

    def call(self, x):
        return self.norm(x + self.attention(x, x))


def attention(seed):
    return classifier(sequences(seed), dense(8), Block(), L.Flatten())


def penalties(seed):
    layer = dense(
        kernel_regularizer=keras.regularizers.L1L2(1e-3, 1e-3), kernel_constraint="max_norm"
    )
    return classifier(vectors(seed), layer)


def clipped(seed):
    optimizer = optimizers.SGD(0.3, momentum=0.9, nesterov=True, global_clipnorm=0.5)
    return classifier(vectors(seed), dense(), optimizer=optimizer)


def cosine(seed):
    rate = optimizers.schedules.CosineDecay(0.0, 40, warmup_target=0.03, warmup_steps=10)
    return classifier(vectors(seed), dense(), optimizer=optimizers.Adam(rate))


def lion(seed):
    return classifier(vectors(seed), dense(), optimizer=optimizers.Lion(0.01))


def half_precision(seed):
    keras.mixed_precision.set_global_policy("mixed_float16")
    return classifier(vectors(seed), dense(), dense())


def initializers(seed):
    names = ("he_normal", "lecun_uniform", "orthogonal", "truncated_normal")
    return classifier(vectors(seed), *(dense(8, kernel_initializer=name) for name in names))


def plateau(seed):
    data = vectors(seed)
    fit = {
        "callbacks": [callbacks.ReduceLROnPlateau(patience=1)],
        "validation_data": split(*data)[1],
    }
    return classifier(data, dense(), fit=fit)


def early_stopping(seed):
    data = vectors(seed)
    stop = callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    return classifier(
        data, dense(64), fit={"callbacks": [stop], "validation_data": split(*data)[1]}
    )


def scheduler(seed):
    halve = callbacks.LearningRateScheduler(lambda epoch, rate: 0.03 * 0.5**epoch)
    return classifier(
        vectors(seed), dense(), fit={"callbacks": [halve, callbacks.TerminateOnNaN()]}
    )


def class_weights(seed):
    return classifier(vectors(seed), dense(), fit={"class_weight": {0: 3.0, 1: 1.0, 2: 0.5}})


def sample_weights(seed):
    weights = np.random.RandomState(seed).uniform(size=ROWS).astype("float32")
    return classifier((*vectors(seed), weights), dense(), weighted_metrics=[])


def pipeline(seed):
    model, train, test, _ = classifier(vectors(seed), dense(), L.Dropout(0.2))
    rows = tf.data.Dataset.from_tensor_slices
    return model, rows(train).shuffle(300, seed=seed).batch(32), rows(test).batch(32)


def regression(seed):
    x = vectors(seed)[0]
    model = keras.Sequential([keras.Input((8,)), dense(), L.Dense(1)])
    model.compile(optimizers.Adam(0.02), keras.losses.Huber(), metrics=["mae"])
    return model, *split(x, np.sin(x[:, :1]) * x[:, 1:2])


def binary(seed):
    x, y = vectors(seed)
    model = keras.Sequential([keras.Input((8,)), dense(), L.Dense(1, activation="sigmoid")])
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")]
    model.compile(optimizers.Adam(0.02), "binary_crossentropy", metrics=metrics)
    return model, *split(x, (y[:, None] == 0).astype("float32"))


def two_heads(seed):
    x, y = vectors(seed)
    inputs = keras.Input((8,))
    trunk = dense()(inputs)
    heads = [L.Dense(3, activation="softmax", name="kind")(trunk), L.Dense(8, name="copy")(trunk)]
    model = keras.Model(inputs, heads)
    model.compile("adam", ["sparse_categorical_crossentropy", "mse"], loss_weights=[1.0, 0.3])
    return model, *((x, (y, x)) for x, y in split(x, y))


class Sampling(L.Layer):
    def call(self, x):
        mean, log_variance = tf.split(x, 2, axis=1)
        self.add_loss(0.01 * tf.reduce_mean(mean**2 + tf.exp(log_variance) - log_variance))
        return mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean))


def variational(seed):
    x = vectors(seed)[0]
    model = keras.Sequential([keras.Input((8,)), dense(8, activation=None), Sampling(), L.Dense(8)])
    model.compile(optimizers.Adam(0.02), "mse")
    return model, *split(x, x)


class OwnStep(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.last = dense(), L.Dense(3)

    def call(self, x):
        return self.last(self.first(x))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, self(x)))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}


def own_step(seed):
    model = OwnStep()
    model.compile(optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(True))
    return model, *split(*vectors(seed))
