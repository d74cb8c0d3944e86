import warnings

import pytest
import tensorflow as tf

from multi_gpu import UntestedVersionWarning, to_multi_gpu
from multi_gpu.compat import keras, tested


@pytest.mark.parametrize(
    ("tensorflow", "own_keras", "named"),
    [
        (f"{tested.NEWEST_TENSORFLOW}.9", "2.15.0", []),
        ("2.100.0-rc1", "2.15.0", ["TensorFlow 2.100.0-rc1"]),
        ("2.16.2", "3.100.0.dev20270101", ["Keras 3.100.0"]),
        ("3.0.0", "4.0.0", ["TensorFlow 3.0.0", "Keras 4.0.0"]),
    ],
)
def test_a_newer_release_gives_one_warning(monkeypatch, tensorflow, own_keras, named):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    monkeypatch.setattr(tf, "__version__", tensorflow)
    monkeypatch.setattr(keras, "__version__", own_keras)
    tested.warn_once_if_untested.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        to_multi_gpu(model, 1)
        to_multi_gpu(model, 1)
    given = [each for each in caught if each.category is UntestedVersionWarning]
    assert len(given) == bool(named)
    for warning in given:
        assert all(word in str(warning.message) for word in [*named, "verify"])
        assert warning.filename == __file__
