"""What it takes to watch `fit`, `evaluate` and `predict` one batch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from multi_gpu.compat.models import KERAS_3, keras, keras_module
from multi_gpu.compat.probing import APPLY_METHOD
from multi_gpu.compat.types import Nest, NestSpec

VALIDATION_FLAG = "_use_cached_eval_dataset"
"""The argument by which `fit` tells `evaluate` that it is validating."""
RUNNER_MAKER = "_get_test_function_runner"
"""The method that fetches the step function for Keras 2's `evaluate`."""


class OneBatch(tf.data.Iterator):
    """An iterator that always gives one batch.

    A graph that takes it is traced for `spec`, just as it would be for the real iterator.
    """

    def __init__(self, batch: Nest, spec: NestSpec) -> None:
        self.batch, self._spec = batch, spec

    @property
    def element_spec(self) -> NestSpec:
        return self._spec

    @property
    def _type_spec(self) -> tf.TypeSpec:
        return _OneBatchSpec(self._spec)

    def __iter__(self) -> "OneBatch":
        return self

    def get_next(self) -> Nest:
        return self.batch

    __next__ = get_next

    def get_next_as_optional(self) -> Any:
        return SimpleNamespace(has_value=lambda: tf.constant(True), get_value=self.get_next)


class _OneBatchSpec(tf.TypeSpec):
    value_type = OneBatch

    def __init__(self, spec: NestSpec) -> None:
        self._spec = spec

    def _serialize(self) -> tuple[NestSpec]:
        return (self._spec,)

    @property
    def _component_specs(self) -> list[tf.TypeSpec]:
        return [spec for spec in tf.nest.flatten(self._spec) if not _stands_for_none(spec)]

    def _to_components(self, value: OneBatch) -> list[Any]:
        return [leaf for leaf in tf.nest.flatten(value.batch) if leaf is not None]

    def _from_components(self, components: list[Any]) -> OneBatch:
        leaves = iter(components)
        batch = tf.nest.map_structure(
            lambda spec: None if _stands_for_none(spec) else next(leaves), self._spec
        )
        return OneBatch(batch, self._spec)


def _stands_for_none(spec: Any) -> bool:
    return spec is None or type(spec).__name__ == "NoneTensorSpec"


def epoch_generator() -> tuple[type, str]:
    """The class and the name of the method that yields once for each step of an epoch."""
    if not KERAS_3:
        return keras_module("engine.data_adapter").DataHandler, "steps"
    source = keras_module("backend.tensorflow.trainer").TFEpochIterator
    is_recent = hasattr(source, "_enumerate_iterator")
    return source, "_enumerate_iterator" if is_recent else "enumerate_epoch"


def epoch_length(source: Any) -> int | None:
    """The number of batches in an epoch, if the object behind `epoch_generator` knows it."""
    length = source.num_batches if KERAS_3 else source.inferred_steps
    return None if length is None or length < 0 else int(length)


def end_epoch_early(source: Any) -> None:
    """Tell the data that its epoch is over. Keras 2 does that outside the generator."""
    if KERAS_3:
        source.data_adapter.on_epoch_end()


@contextmanager
def one_step_per_execution(model: keras.Model) -> Iterator[None]:
    """Have the model's step functions take one batch in each call."""
    name = "steps_per_execution" if KERAS_3 else "_steps_per_execution"
    before = vars(model).get(name)
    vars(model)[name] = 1 if KERAS_3 else None
    try:
        yield
    finally:
        vars(model)[name] = before


def step_count(optimizer: Any) -> int:
    """How many updates an optimizer has made. Steps that only accumulate gradients do not count."""
    return int(getattr(optimizer, "inner_optimizer", optimizer).iterations.numpy())


def optimizers_that_apply() -> set[type]:
    """The base classes of all optimizers, and each other class with its own way to apply."""
    bases = [keras.optimizers.Optimizer, *([] if KERAS_3 else [keras.optimizers.legacy.Optimizer])]
    kinds = list(bases)
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {*bases, *(kind for kind in kinds if APPLY_METHOD in vars(kind))}


def seed_sources() -> list[tuple[type, str]]:
    """The methods through which Keras's own random functions and layers get their seeds."""
    if KERAS_3:
        return [(keras.random.SeedGenerator, "next")]
    generator = keras_module("backend").RandomGenerator
    return [(generator, "make_legacy_seed"), (generator, "make_seed_for_stateless_op")]


def eager_op_seed() -> tuple[type, str]:
    """The method that gives the seed of a random op that has none of its own, outside a graph."""
    return context.Context, "_internal_operation_seed"
