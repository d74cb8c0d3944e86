"""The ways in which a model is used. Each gives what it saw, with None for a missing gradient.

A use takes `make(kind)`, which builds the model and its handle, and `traced`, which says whether
a step may run as a graph. A plain model is quicker without one.
"""

import functools
import random

import numpy as np
import tensorflow as tf

from multi_gpu.compat import keras
from multi_gpu.model.steps import Step

from ..conformance.harness import xla_allowed
from .subjects import Subject, batch
from .words import noise

USES = {}
# These put a tape around a call of the model, in eager code unless `traced`.
EAGER_USES = ("tape", "between_outputs", "persistent_tape", "nested_tapes")


def use(function):
    USES[function.__name__] = function
    return function


def dense(gradients):
    return [None if each is None else tf.convert_to_tensor(each) for each in gradients]


def gradients(tape, outputs, sources):
    """Of half the sum of squares, so that each position of each output counts differently."""
    return dense(tape.gradient(outputs, sources, outputs))


def some(outputs, setting):
    """The outputs that a loss uses. Weights that only serve the others have no gradient."""
    chooser = random.Random(setting.seed)
    return chooser.sample(list(outputs), chooser.randint(1, len(outputs)))


class WithTape(Subject):
    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data):
        x, ids, *_ = tf.nest.flatten(data)
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = self((x, ids), training=True)
        found = gradients(tape, outputs, [x, *self.trainable_weights])
        seen = dict(enumerate([*outputs, *found]))
        return {f"{index:02}": value for index, value in seen.items() if value is not None}


@use
def step(make, setting, traced):
    """A step of the model's own, which holds a tape."""
    model, handle = make(WithTape)
    data = batch(setting.shape, setting.seed)
    if traced and setting.open_axes:
        return with_open_sizes(model, handle, data, setting.open_axes, setting.xla)
    if traced and setting.xla:
        with xla_allowed():
            model.compile(jit_compile=True)
            return handle.predict_on_batch(data)
    if traced:
        return handle.predict_on_batch(data)
    return model.predict_step(tuple(map(tf.constant, data)))


def with_open_sizes(model, handle, data, axes, xla):
    """Rows stay open only beside a tensor of another length, as nodes do beside edges."""
    data = tuple(map(tf.constant, (*data, *[np.zeros(11)] * (0 in axes))))
    spec = tuple(
        tf.TensorSpec([None if at in own else size for at, size in enumerate(t.shape)], t.dtype)
        for t, own in zip(data, (axes, {0} & {*axes}, {0}), strict=False)
    )
    if handle is model:
        return tf.function(model.predict_step, [spec], autograph=False, jit_compile=xla)(data)
    return Step(model, "predict", handle.sharding, xla, spec=spec)(data)


class WithHead(Subject):
    @tf.autograph.experimental.do_not_convert
    def call(self, inputs, training=None):
        x, ids = inputs
        rows = ids.shape[1]
        if x.shape[0] is None:  # older releases of Keras leave it open, and a program needs it
            x, ids = (tf.ensure_shape(each, (rows, *each.shape[1:])) for each in inputs)
        logits = tf.reshape(x, [rows, -1]) @ self.head
        for y in self.program(self, x, ids):
            lead = rows if y.shape[:1] == [rows] else 1
            flat = tf.reshape(y, [lead, -1])
            logits += tf.sin(flat @ noise((flat.shape[1], rows), 0))
        return logits


@use
def fit(make, setting, traced):
    """Two batches with a stock loss and optimizer, in a graph of fixed or of open batch size."""
    rows, chooser = setting.shape[0], random.Random(setting.seed)
    model, handle = make(WithHead)
    size = np.prod(setting.shape[1:], dtype=int)
    model.head = model.add_weight(name="head", shape=(size, rows), initializer="zeros")
    batches = [batch(setting.shape, setting.seed + index) for index in range(2)]
    x, ids = map(np.concatenate, zip(*batches, strict=True))
    if chooser.random() < 0.5:
        loss, y = keras.losses.SparseCategoricalCrossentropy(from_logits=True), ids[:, 0]
    else:
        loss, y = "mse", noise(ids.shape, 1)
    optimizer = keras.optimizers.SGD(0.01)
    handle.compile(optimizer, loss, run_eagerly=not traced, jit_compile=False)
    data = tf.data.Dataset.from_tensor_slices(((x, ids), y))
    data = data.batch(rows, drop_remainder=chooser.random() < 0.5)
    return handle.fit(data, shuffle=False, verbose=0).history


def around_a_call(function):
    @functools.wraps(function)
    def run(make, setting, traced):
        model, handle = make(Subject)
        x, ids = map(tf.constant, batch(setting.shape, setting.seed))

        def scenario(x, ids):
            def call(tape):
                tape.watch(x)
                return handle((x, ids), training=True)

            return function(call, [x, *model.trainable_weights], setting)

        return (tf.function(scenario, autograph=False) if traced else scenario)(x, ids)

    return use(run)


@around_a_call
def tape(call, sources, setting):
    with tf.GradientTape() as tape:
        outputs = call(tape)
    return outputs, gradients(tape, some(outputs, setting), sources)


@around_a_call
def between_outputs(call, sources, setting):
    with tf.GradientTape() as tape:
        outputs = call(tape)
    return outputs, gradients(tape, outputs[-1:], [*outputs[:-1], *sources])


@around_a_call
def persistent_tape(call, sources, setting):
    with tf.GradientTape(persistent=True) as tape:
        outputs = call(tape)
    return outputs, [gradients(tape, [y], sources) for y in some(outputs, setting)[:2]]


@around_a_call
def nested_tapes(call, sources, setting):
    with tf.GradientTape() as outer:
        outer.watch(sources[0])
        with tf.GradientTape() as inner:
            outputs = call(inner)
        first = gradients(inner, some(outputs, setting), sources)
    found = [each for each in first if each is not None]
    return outputs, first, gradients(outer, found, sources) if found else []


USES["tape_in_a_function"] = USES["tape"]
