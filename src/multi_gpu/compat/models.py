"""Where Keras 2 and Keras 3 keep a model's state."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from packaging.version import Version

from multi_gpu.compat.graphs import eager_variable
from multi_gpu.compat.types import Layer, Nest, Optimizer, Weight
from multi_gpu.devices import local_name

# Reading a class from `tf.keras` makes TensorFlow load the Keras that TF_USE_LEGACY_KERAS selects.
if tf.keras.Model.__module__.startswith("tf_keras"):
    import tf_keras as keras
else:
    import keras

KERAS_3: bool = hasattr(keras, "ops")
TENSORFLOW_SERIES = Version(tf.__version__).release[:2]
# Keras 2 is numbered as TensorFlow is.
KERAS_SERIES = Version(keras.__version__).release[:2] if KERAS_3 else TENSORFLOW_SERIES
FRAMEWORKS = {"keras", "tf_keras", "tensorflow", "numpy", "multi_gpu", *sys.stdlib_module_names}
"""The packages whose code and objects are not the user's."""


def keras_module(name: str) -> Any:
    """A private module of the Keras in use, such as `engine.data_adapter`."""
    return importlib.import_module(f"{keras.__name__}.src.{name}")


def backing_variable(variable: Weight) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    if isinstance(variable, tf.Variable):
        # Under mixed precision, Keras 2 wraps the variable in another.
        return getattr(variable, "_variable", variable)
    return variable._value


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """The model and every layer in it, each once, in a stable order."""
    return list(model._flatten_layers())


def has_fixed_inputs(model: keras.Model) -> bool:
    """Whether the model states every size of its inputs except the batch size."""
    try:
        inputs = tf.nest.flatten(model.inputs)
    except (AttributeError, ValueError):  # A subclassed or unbuilt model has no `inputs`.
        return False
    return all(each is not None and None not in tuple(each.shape)[1:] for each in inputs)


def weights_so_far(model: keras.Model) -> list[Weight]:
    """The weights that exist. Keras 2's `weights` raises until the model's `build` has run."""
    try:
        weights = model.weights
    except ValueError:
        owners = all_layers(model)
        weights = [w for one in owners for w in one._trainable_weights + one._non_trainable_weights]
    # Keras 2 also lists a vocabulary's table, which is no variable.
    return [weight for weight in weights if KERAS_3 or isinstance(weight, tf.Variable)]


def recurrent_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """The layers that carry state from one batch to the next."""
    return [
        layer
        for layer in all_layers(model)
        if not isinstance(layer, keras.Model) and getattr(layer, "stateful", False)
    ]


def state_variables(model: keras.Model) -> dict[str, tf.Variable]:
    """Weights, seeds and recurrent state. Names are positions, as layer names vary by process."""
    metrics = {id(variable) for variable in metric_variables(model).values()}
    recurrent = [getattr(layer, "states", None) for layer in recurrent_layers(model)]
    groups = {
        "weights": weights_so_far(model),
        "recurrent": [state for state in tf.nest.flatten(recurrent) if state is not None],
        "seeds": _seed_variables(model),
    }
    named: dict[str, tf.Variable] = {}
    for group, variables in groups.items():
        taken = metrics | {id(variable) for variable in named.values()}
        fresh = [v for v in variables if id(backing_variable(v)) not in taken]
        named |= _numbered(group, fresh)
    return named


def _seed_variables(model: keras.Model) -> list[Any]:
    if KERAS_3:
        return [seeds.state for layer in all_layers(model) for seeds in layer._seed_generators]
    sources = [getattr(layer, "_random_generator", None) for layer in all_layers(model)]
    generators = [getattr(source, "_generator", None) for source in sources]
    return [generator.state for generator in generators if generator is not None]


def _is_optimizer(value: Any) -> bool:
    return hasattr(type(value), "apply_gradients") and not isinstance(value, keras.layers.Layer)


def held_optimizers(layer: Layer) -> Iterator[tuple[str, Any]]:
    """The optimizers in a layer's attributes, however deep in lists, dicts or helper objects."""
    seen = {id(layer)}

    def within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if _is_optimizer(value):
            yield name, value
        elif id(value) not in seen:
            seen.add(id(value))
            for key, member in _members(value):
                yield from within(f"{name}[{key}]", member)

    for attribute, value in list(vars(layer).items()):
        if not attribute.startswith("_self_"):
            yield from within(attribute.strip("_"), value)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        return value.items() if isinstance(value, dict) else enumerate(value)
    package = type(value).__module__.partition(".")[0]
    is_helper = isinstance(value, tf.Module | SimpleNamespace) or package not in FRAMEWORKS
    if not is_helper or isinstance(value, keras.layers.Layer | type):
        return ()
    return [pair for pair in getattr(value, "__dict__", {}).items() if pair[0][:6] != "_self_"]


def direct_optimizers(model: keras.Model) -> list[Optimizer]:
    """The compiled optimizer and those that are attributes of the model itself."""
    held = [getattr(model, "optimizer", None), *vars(model).values()]
    return list({id(each): each for each in held if _is_optimizer(each)}.values())


def optimizers(model: keras.Model) -> list[Optimizer]:
    """The direct optimizers, and after them all others that the model or its layers hold."""
    held = [each for layer in all_layers(model) for _, each in held_optimizers(layer)]
    return list({id(each): each for each in (*direct_optimizers(model), *held)}.values())


def learning_rate_variable(optimizer: Optimizer) -> tf.Variable | None:
    rate = getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)
    return backing_variable(rate) if hasattr(rate, "assign") else None


def variables_of_optimizers(chosen: Iterable[Optimizer]) -> dict[str, tf.Variable]:
    variables: list[Weight] = []
    for optimizer in chosen:
        inner: Optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        for owner in (optimizer, inner):
            variables += owner.variables() if callable(owner.variables) else owner.variables
        # Keras 2 lists neither the learning rate nor the loss scale.
        scale = getattr(optimizer, "_loss_scale", None)
        unlisted = [learning_rate_variable(optimizer), *getattr(scale, "_weights", {}).values()]
        variables += [item for item in unlisted if isinstance(item, tf.Variable)]
    return _numbered("optimizer", variables)


def optimizer_variables(model: keras.Model) -> dict[str, tf.Variable]:
    """The state of every optimizer of the model, as far as it has been built."""
    return variables_of_optimizers(optimizers(model))


def metric_variables(model: keras.Model) -> dict[str, tf.Variable]:
    """The running totals of the model's metrics, as far as they have been built."""
    return _numbered("metrics", (v for metric in model.metrics for v in metric.variables))


def build_optimizer(model: keras.Model) -> None:
    """Create the compiled optimizer's variables, which Keras leaves until the first step."""
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None:
        return
    if KERAS_3:
        if not optimizer.built:
            optimizer.build(model.trainable_weights)
        return
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "build"):
        optimizer.build(model.trainable_weights)
    else:
        optimizer._create_all_weights(model.trainable_weights)


def _numbered(group: str, variables: Iterable[Weight]) -> dict[str, tf.Variable]:
    unique = {id(variable): variable for variable in map(backing_variable, variables)}
    return {f"{group}/{index}": variable for index, variable in enumerate(unique.values())}


def storage_of(model: keras.Model) -> tuple[int, ...]:
    """A key that changes when a weight is moved or added, so that graphs are traced again."""
    return tuple(id(backing_variable(weight).handle) for weight in weights_so_far(model))


def move_variable(variable: tf.Variable, device: str) -> bool:
    """Moves a variable in place, so that references to it stay valid. Returns whether it moved."""
    if local_name(variable.device) == local_name(device):
        return False
    variable._handle = eager_variable(variable, device).handle
    variable._cached_value = None
    return True


def require_model(model: object) -> None:
    """Raises unless `model` belongs to the Keras that `tf.keras` stands for in this process."""
    if isinstance(model, keras.Model):
        return
    message = f"to_multi_gpu takes a {keras.__name__}.Model, not {type(model)}."
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__}
    if ("tf_keras", "Model") in bases:
        message += (
            " This is a tf-keras model, as Hugging Face's TensorFlow models are. Set the "
            "environment variable TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."
        )
    elif ("keras", "Model") in bases:
        message += (
            " The environment variable TF_USE_LEGACY_KERAS has selected tf-keras. Unset it, or "
            "build the model with tf.keras."
        )
    raise TypeError(message)


def require_plain_variables(model: keras.Model) -> None:
    distributed = any(
        isinstance(backing_variable(weight), tf.distribute.DistributedValues)
        for weight in weights_so_far(model)
    )
    if distributed or tf.distribute.has_strategy():
        raise ValueError(
            "to_multi_gpu takes the place of a tf.distribute strategy. Build and wrap the model "
            "outside strategy.scope()."
        )


def is_symbolic(arguments: Nest) -> bool:
    """Whether these are the placeholders from which a Functional model is built."""
    return any(type(leaf).__name__.endswith("KerasTensor") for leaf in tf.nest.flatten(arguments))
