"""Trains a registered model, plain or wrapped, and compares what the two runs leave behind.

The two runs use twins built from one seed, never one model restored in between, so the
comparison does not rest on the library's own idea of what a model's state is.
"""

import contextlib
import functools
import sys
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, settings
from tensorflow.python.framework import config

from multi_gpu import UnsplitWarning, to_multi_gpu
from multi_gpu.compat import KERAS_3, keras
from multi_gpu.devices import available_devices

from .registry import FLOAT64_TOLERANCE, Draw


@dataclass(frozen=True)
class Schedule:
    batches: int
    extra_rows: int = 0
    epochs: int = 1
    infers: bool = False
    """Also evaluate and predict."""


# Tracing costs far more than running, and each batch shape and kind of step is traced once.
BRIEF = Schedule(batches=3)
THOROUGH = Schedule(batches=2, extra_rows=3, epochs=2, infers=True)
HUNDRED_STEPS = Schedule(batches=100)


def seeded(examples):
    """The same examples in every run, and no shrinking: each try costs a trace."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
    )


def at_most_available(count):
    return min(count, len(available_devices()))


def uneven_count():
    """The one device count for checks that are not crossed with all of them."""
    return at_most_available(3)


@contextlib.contextmanager
def _float64_uncapped():
    """Early Keras 3 rounds the result of most ops to float32, which would hide small faults."""
    dtypes = sys.modules.get("keras.src.backend.common.dtypes")
    if not KERAS_3 or keras.backend.result_type("float64", "float64") == "float64":
        yield
        return
    forget = getattr(dtypes._lattice_result_type, "cache_clear", lambda: None)
    with mock.patch.dict(dtypes.BIT64_TO_BIT32_DTYPE, float64="float64"):
        forget()
        try:
            yield
        finally:
            forget()


@contextlib.contextmanager
def precision(policy):
    """A fresh, seeded Keras that computes under the dtype policy."""
    if KERAS_3:
        keras.backend.clear_session(free_memory=False)
    else:
        keras.backend.clear_session()
    keras.backend.set_floatx("float64" if policy == "float64" else "float32")
    keras.mixed_precision.set_global_policy(policy)
    keras.utils.set_random_seed(1)
    try:
        with _float64_uncapped() if policy == "float64" else contextlib.nullcontext():
            yield
    finally:
        keras.backend.set_floatx("float32")
        keras.mixed_precision.set_global_policy("float32")


@contextlib.contextmanager
def must_split(unless=None):
    """Running whole on one device is always exact, so it must not pass for a success."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if unless else "error", UnsplitWarning)
        yield


@contextlib.contextmanager
def xla_allowed():
    """Keras 3 quietly turns jit_compile off while ops have to be deterministic."""
    was_deterministic = config.is_op_determinism_enabled()
    config.disable_op_determinism()
    try:
        yield
    finally:
        if was_deterministic:
            config.enable_op_determinism()


def named_arrays(prefix, structure):
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return {f"{prefix} {index}": np.array(leaf) for index, leaf in enumerate(leaves)}


def variables_of(model):
    """Weights, seeds, recurrent state and the state of every optimizer, by position and name."""
    variables = list(model.variables)
    for value in tf.nest.flatten([v for v in vars(model).values() if _holds_optimizers(v)]):
        variables += value.variables
    return {
        f"variable {index} {getattr(variable, 'path', variable.name)}": variable.numpy()
        for index, variable in enumerate(variables)
    }


def _holds_optimizers(value):
    first = value[0] if isinstance(value, list) and value else value
    return hasattr(first, "apply_gradients")


def prepare(case, schedule):
    """The case's model and its batches. Call it inside `precision`."""
    extra_rows = 0 if case.whole_batches else schedule.extra_rows
    rows = schedule.batches * case.batch_size + extra_rows
    if case.rows and schedule is not HUNDRED_STEPS:
        rows = case.rows
    model, data = case.build(Draw(rows))
    batches = tf.data.Dataset.from_tensor_slices(data)
    # Up to Keras 3.11, this leaves the batch size open in every trace; later, in the second.
    return model, batches.batch(case.batch_size, drop_remainder=case.whole_batches)


def train(case, schedule, wrap):
    compiler = xla_allowed() if case.xla else contextlib.nullcontext()
    with precision(case.policy), must_split(unless=case.unsplit), compiler:
        model, batches = prepare(case, schedule)
        assert bool(model.jit_compile) == case.xla
        handle = wrap(model)
        history = handle.fit(batches, epochs=schedule.epochs, shuffle=False, verbose=0).history
        results = {f"fit {name}": np.array(values) for name, values in history.items()}
        if schedule.infers and not case.trains_only:
            results |= named_arrays("evaluate", handle.evaluate(batches, verbose=0))
            results |= named_arrays("predict", handle.predict(batches, verbose=0))
        return results | variables_of(model)


@functools.cache
def plain_results(case, schedule):
    def plain(model):
        if case.eager_reference:
            model.run_eagerly = True
        return model

    return train(case, schedule, plain)


def wrapped_results(case, schedule, n_gpus, **options):
    return train(case, schedule, lambda model: to_multi_gpu(model, n_gpus, **options))


def assert_same(actual, expected, tolerance):
    """A tolerance of 0 asks for equal values. NaN never passes, not even against NaN."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (value.shape, value.dtype), name
        if np.issubdtype(value.dtype, np.inexact):
            np.testing.assert_allclose(
                actual[name], value, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=name
            )
        else:
            np.testing.assert_array_equal(actual[name], value, err_msg=name)


def assert_as_on_one_device(case, schedule, n_gpus, **options):
    expected = plain_results(case, schedule)
    assert_same(wrapped_results(case, schedule, n_gpus, **options), expected, case.tolerance)


def assert_wrapping_changes_nothing(scenario, n_gpus=None, unsplit=None):
    """`scenario(wrap)` builds and uses a model, and returns it with whatever else it saw."""

    def outcome(wrap):
        with precision("float64"), must_split(unless=unsplit):
            model, seen = scenario(wrap)
            return variables_of(model) | named_arrays("seen", seen)

    wrapped = outcome(functools.partial(to_multi_gpu, n_gpus=n_gpus or uneven_count()))
    assert_same(wrapped, outcome(lambda model: model), FLOAT64_TOLERANCE)


@functools.cache
def _four_shards_on_one_device(case, schedule):
    return wrapped_results(case, schedule, 1, shards=4)


def assert_same_bits(case, schedule, n_gpus):
    expected = _four_shards_on_one_device(case, schedule)
    actual = wrapped_results(case, schedule, n_gpus, shards=4)
    assert_same(actual, expected, tolerance=0)
    assert [name for name in expected if actual[name].tobytes() != expected[name].tobytes()] == []


def over(cases):
    """Parametrises the argument `case`."""
    return pytest.mark.parametrize(
        "case",
        [
            pytest.param(
                case,
                id=case.name,
                marks=[pytest.mark.skip(reason=case.unsupported)] if case.unsupported else [],
            )
            for case in cases
        ],
    )
