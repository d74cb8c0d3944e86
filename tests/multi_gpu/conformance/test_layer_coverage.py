"""Every public Keras layer has a case, or an exemption that says why not."""

import functools
import inspect

from multi_gpu.compat import keras
from multi_gpu.compat.introspection import layer_paths

from .harness import precision
from .models import CASES
from .models.parts import keras_3_up_to
from .registry import Draw

EXEMPT = {
    "AbstractRNNCell": "a base class with no computation",
    "Layer": "a base class with no computation",
    "Wrapper": "a base class with no computation",
    "DenseFeatures": "reads tf.feature_column, which TensorFlow has deprecated",
    "FlaxLayer": "needs JAX and Flax, which are not dependencies",
    "JaxLayer": "needs JAX, which is not a dependency",
    "TorchModuleWrapper": "runs only on the PyTorch backend",
}
if keras_3_up_to(8):
    EXEMPT["TFSMLayer"] = "this Keras cannot train it"
if keras_3_up_to(10):
    EXEMPT["RandomGrayscale"] = "this Keras drops it from a Functional model"


def public_layers():
    classes = [value for value in vars(keras.layers).values() if inspect.isclass(value)]
    return {cls.__name__ for cls in classes if issubclass(cls, keras.layers.Layer)}


@functools.cache
def layers_with_a_case():
    names = set()
    for case in CASES.values():
        if not case.unsupported:
            with precision(case.policy):
                model, _ = case.build(Draw(2 * case.batch_size))
            names |= {type(layer).__name__ for layer in layer_paths(model).values()}
    return names


def unaccounted():
    return sorted(public_layers() - layers_with_a_case() - EXEMPT.keys())


def test_every_public_layer_has_a_case_or_an_exemption():
    assert len(public_layers()) > 90
    assert unaccounted() == []


def test_no_exempt_layer_has_a_case():
    assert EXEMPT.keys() & layers_with_a_case() == set()


def test_a_new_layer_is_noticed(monkeypatch):
    novelty = type("Novelty", (keras.layers.Layer,), {})
    monkeypatch.setattr(keras.layers, "Novelty", novelty, raising=False)
    assert unaccounted() == ["Novelty"]
