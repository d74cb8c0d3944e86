"""One prediction and one training step of a model, plain or wrapped, and all that they produce."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from multi_gpu.compat import backing_variable, keras, state_variables
from multi_gpu.compat.introspection import is_compiled, tensorflow_seed
from multi_gpu.compat.types import Nest
from multi_gpu.diagnostics.snapshot import Snapshot
from multi_gpu.diagnostics.verify.recorder import Quantity, Recorder
from multi_gpu.fit_data import Batch, as_the_step_gets

Observation = dict[Quantity, np.ndarray]

_SEED = 20_240_229


class Observer:
    """Runs the model from one starting point as often as asked, and restores it each time."""

    def __init__(self, model: keras.Model, batch: Batch) -> None:
        self.model, self.batch = model, batch
        _, targets, _ = keras.utils.unpack_x_y_sample_weight(as_the_step_gets(model, batch))
        self.trains = is_compiled(model) and (
            _overrides(model, "train_step")
            or _overrides(model, "compute_loss")
            or (model.optimizer is not None and (targets is not None or not model.loss))
        )
        """Whether the model can take a step of its own. If not, a stand-in loss is used."""
        self._snapshot = Snapshot(model)

    def observe(
        self, wrap: Callable[[keras.Model], keras.Model], nudge: float = 0.0, trial: int = 0
    ) -> Observation:
        """`nudge` first moves each weight by up to that fraction, in directions set by `trial`."""
        try:
            with tensorflow_seed(_SEED, eager=bool(self.model.run_eagerly)):
                if nudge:
                    self._nudge_weights(nudge, trial)
                recorder = Recorder(self.model, self._snapshot.parts)
                results = self._run(wrap(self.model), recorder)
                return recorder.read() | results | self._state(recorder)
        finally:
            self._snapshot.restore()

    def _nudge_weights(self, nudge: float, trial: int) -> None:
        generator = np.random.default_rng(trial)
        for weight in map(backing_variable, self.model.weights):
            if weight.dtype.is_floating:
                factors = 1 + generator.uniform(-nudge, nudge, weight.shape)
                weight.assign((weight.numpy() * factors).astype(weight.dtype.as_numpy_dtype))

    def _run(self, handle: keras.Model, recorder: Recorder) -> Observation:
        # The *_on_batch methods are avoided, as they pass None for parts that `fit` omits.
        pack = keras.utils.pack_x_y_sample_weight
        data = tf.data.Dataset.from_tensors(pack(*self.batch))
        logs: dict[str, Any] = {}
        predictions = []
        if _overrides(self.model, "call") or _overrides(self.model, "predict_step"):
            recorder.activity = "prediction"
            handle.make_predict_function(force=True)
            predicted = handle.predict(tf.data.Dataset.from_tensors(pack(self.batch.x)), verbose=0)
            predictions = tf.nest.flatten(predicted, expand_composites=True)
        if self.trains and _overrides(self.model, "test_step"):
            recorder.activity = "evaluation"
            handle.make_test_function(force=True)
            tested = handle.evaluate(data, verbose=0, return_dict=True)
            logs |= {f"{name} in evaluation": value for name, value in tested.items()}
        recorder.activity = "training"
        if self.trains:
            handle.make_train_function(force=True)
            logs |= handle.fit(data, shuffle=False, verbose=0).history
        else:
            logs["stand-in loss"] = self._stand_in_step(handle, recorder)
        return {
            Quantity("outputs", None, "prediction", index): np.asarray(value)
            for index, value in enumerate(predictions)
        } | {Quantity("loss", None, name): np.asarray(value) for name, value in logs.items()}

    def _stand_in_step(self, handle: keras.Model, recorder: Recorder) -> tf.Tensor:
        """A step under a tape, as in a user's loop. Its loss changes if two rows are swapped."""

        def step(x: Nest) -> tf.Tensor:
            with tf.GradientTape() as tape:
                outputs = handle(x, training=True)
                leaves = tf.nest.flatten(outputs, expand_composites=True)
                terms = [_weighted(leaf) for leaf in leaves if leaf.dtype.is_floating]
                terms += [tf.cast(tf.reduce_sum(term), tf.float64) for term in handle.losses]
                loss = sum(terms, tf.zeros((), tf.float64))
            weights = handle.trainable_weights
            recorder.record_outputs(None, outputs)
            for gradient, weight in zip(tape.gradient(loss, weights), weights, strict=True):
                recorder.record_gradient(gradient, weight)
            return loss

        return (step if self.model.run_eagerly else tf.function(step))(self.batch.x)

    def _state(self, recorder: Recorder) -> Observation:
        trainable = {id(backing_variable(weight)) for weight in self.model.trainable_weights}
        state = {}
        for position, variable in state_variables(self.model).items():
            layer, name = recorder.owners.get(id(variable), (None, position))
            stage = "weights" if id(variable) in trainable else "state"
            state[Quantity(stage, layer, name)] = np.asarray(variable.numpy())
        return state


def _weighted(output: tf.Tensor) -> tf.Tensor:
    flat = tf.cast(tf.reshape(output, [-1]), tf.float64)
    return tf.reduce_mean(tf.square(flat - tf.cos(tf.range(tf.size(flat), dtype=tf.float64))))


def _overrides(model: keras.Model, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)
