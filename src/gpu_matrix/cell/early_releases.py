"""Lets a side run on TensorFlow 2.12 to 2.14, where some modules and attributes have other names.

The wrapper does not support these releases, but the hooks import its `compat` package. So this must
run before anything of `multi_gpu` is imported.
"""

import importlib
import importlib.util
import sys
from types import ModuleType

import tensorflow as tf

_EAGER = "tensorflow.python.eager"
_FUNCTIONS = f"{_EAGER}.polymorphic_function"
_EARLIER_NAMES = {
    f"{_EAGER}.record": f"{_EAGER}.tape",
    f"{_FUNCTIONS}.concrete_function": f"{_FUNCTIONS}.monomorphic_function",
}


def add_later_names() -> None:
    for name, earlier in _EARLIER_NAMES.items():
        if importlib.util.find_spec(name) is None:
            sys.modules[name] = importlib.import_module(earlier)
    if not hasattr(tf.DType, "is_numeric"):
        tf.DType.is_numeric = property(lambda d: d.is_floating or d.is_integer or d.is_complex)
    if not hasattr(tf, "is_symbolic_tensor"):
        tf.is_symbolic_tensor = lambda value: type(value) is tf.Tensor
    if not tf.keras.Model.__module__.startswith(("keras.src.", "tf_keras.")):
        listed = {name: each for name, each in sys.modules.items() if name.startswith("keras.")}
        sys.modules.update({name.replace(".", ".src.", 1): each for name, each in listed.items()})
        _import_with_the_public_keras()


def _import_with_the_public_keras() -> None:
    """In 2.12 the package `keras` is the source tree, where public names mean other things."""
    own, public = sys.modules["keras"], ModuleType("keras")
    vars(public).update({name: getattr(tf.keras, name) for name in dir(tf.keras) if name[0] != "_"})
    sys.modules["keras"] = public
    try:
        importlib.import_module("multi_gpu")
    finally:
        sys.modules["keras"] = own
