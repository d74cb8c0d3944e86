"""Finding and moving a model's state, which Keras 2 and 3 keep in different places."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu.compat import keras, models, probing
from multi_gpu.compat.fit_loop import keep_random_state_in_variables
from multi_gpu.devices import available_devices, local_name


def dense(optimizer="adam", shape=(2,)):
    model = keras.Sequential([keras.Input(shape), keras.layers.Dense(3)])
    model.compile(optimizer, "mse")
    return model


def test_state_is_named_by_position_and_has_seeds_and_recurrent_state():
    layers = [keras.layers.Dropout(0.5), keras.layers.SimpleRNN(3, stateful=True)]
    model = keras.Sequential([keras.Input((4, 2), batch_size=5), *layers])
    keep_random_state_in_variables(model)
    state = models.state_variables(model)
    shapes = {name: variable.shape.as_list() for name, variable in state.items()}
    assert [shapes[f"weights/{i}"] for i in range(3)] == [[2, 3], [3, 3], [3]]
    assert shapes["recurrent/0"] == [5, 3]
    assert state["seeds/0"].dtype.is_integer
    assert len(set(map(id, state.values()))) == len(state)


def test_optimizers_are_found_inside_helper_objects_and_only_once():
    model, other = dense(), keras.optimizers.SGD()
    model.helper = SimpleNamespace(parts={"critic": [other, model.optimizer]})
    assert models.direct_optimizers(model) == [model.optimizer]
    assert models.optimizers(model) == [model.optimizer, other]


def test_an_optimizers_state_has_its_slots_and_its_rate():
    model = dense(keras.optimizers.Adam(0.25))
    models.build_optimizer(model)
    state = probing.optimizer_state(model.optimizer, model.weights)
    slots = [models.backing_variable(v) for _, weight, v in state if weight is model.weights[0]]
    rate = models.learning_rate_variable(model.optimizer)
    assert [slot.shape for slot in slots] == [(2, 3)] * 2
    assert float(rate) == 0.25
    assert set(map(id, [*slots, rate])) <= set(map(id, models.optimizer_variables(model).values()))


def test_a_moved_variable_keeps_its_identity_and_value(all_devices):
    if all_devices < 2:
        pytest.skip("needs two devices")
    model, device = dense(), available_devices()[1]
    kernel, before = models.backing_variable(model.weights[0]), models.storage_of(model)
    value, old_handle = kernel.numpy(), kernel.handle
    assert [models.move_variable(kernel, device) for _ in range(2)] == [True, False]
    assert local_name(kernel.device) == local_name(device)
    assert kernel.handle is not old_handle and models.storage_of(model) != before
    np.testing.assert_array_equal(model.get_weights()[0], value)


@pytest.mark.parametrize(("shape", "is_fixed"), [((4, 2), True), ((None, 2), False)])
def test_fixed_inputs(shape, is_fixed):
    assert models.has_fixed_inputs(dense(shape=shape)) == is_fixed
    assert not models.has_fixed_inputs(keras.Sequential([keras.layers.Dense(1)]))


def test_only_kerass_placeholders_are_symbolic():
    assert models.is_symbolic({"x": [keras.Input((2,))]})
    assert not models.is_symbolic({"x": [tf.ones(2)]})
