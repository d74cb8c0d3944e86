"""Keras's own objects as Python source, without what they may have taken from the user's data."""

import inspect
import re
import textwrap
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from multi_gpu.compat import keras, probing

SEEDING = "keras.utils.set_random_seed({})"

_MODULES = ["layers", "regularizers", "initializers", "constraints", "losses", "metrics"]
_MODULES += ["optimizers", "optimizers.schedules", "optimizers.legacy"]
_LEFT_OUT = {"name", "seed", "dtype", "batch_input_shape", "jit_compile", "vocabulary_size"}
_LONGEST_SETTING = 4
_SETTINGS_THAT_ARE_LISTS = {"value_range", "factor", "scale", "boundaries", "values"}
_WIDTH = 96
_SHOW = """def show(label, values):
    flat = np.ravel(np.asarray(values, "float64"))
    checksum = flat @ np.cos(np.arange(flat.size)) / flat.size**0.5
    print(f"{label}: mean {flat.mean():.6g}, deviation {flat.std():.6g}, checksum {checksum:.6g}")
"""


class NotStockError(Exception):
    """It takes more than Keras and NumPy."""


def script(body: str, as_tf_keras: bool) -> str:
    imports = "import keras\nimport numpy as np"
    if as_tf_keras:
        imports = (
            "import numpy as np\nfrom tensorflow import keras  # TF_USE_LEGACY_KERAS picks one"
        )
    return "\n".join(
        [
            '"""Prints other values in two releases of Keras, on the TensorFlow backend."""\n',
            f"{imports}\n",
            *([f"\n{_SHOW}\n"] if "show(" in body else []),
            'print("Keras", getattr(keras, "__version__", 2))',
            SEEDING.format(0),
            "random = np.random.RandomState(0)\n",
            f"{body.strip()}\n",
        ]
    )


def constructor(thing: Any, outermost: bool = True, seeded: bool = False) -> str:
    """Such as `keras.layers.Dense(units=3)`, with only the arguments that are not the defaults."""
    kind = type(thing)
    module = _module_of(kind.__name__, kind)
    config = _config(thing)
    parameters = inspect.signature(kind.__init__).parameters.values()
    required = {p.name for p in parameters if p.default is p.empty and p.name in config}
    defaults: dict[str, Any] = {}
    with suppress(Exception):
        defaults = _config(kind.from_config({name: thing.get_config()[name] for name in required}))
    arguments = []
    for name in (name for name in config if name not in _LEFT_OUT):
        try:
            text = _argument(name, config)
            if name in required or name not in defaults or text != _argument(name, defaults):
                arguments.append(f"{name}={text}")
        except NotStockError:
            if name in required:
                raise
    if seeded and "seed" in config:
        arguments.append("seed=1")
    if isinstance(thing, keras.layers.Layer) and "float16" in thing.dtype_policy.name:
        arguments.append(f"dtype={literal(thing.dtype_policy.name)}")
    name = f"keras.{module}.{kind.__name__}"
    if outermost and len(name) + len(", ".join(arguments)) > _WIDTH - 12:
        lines = textwrap.indent("".join(f"{each},\n" for each in arguments), "    ")
        return f"{name}(\n{lines})"
    return f"{name}({', '.join(arguments)})"


def literal(value: Any) -> str:
    if isinstance(value, dict) and "class_name" in value:
        return _serialized(value)
    if isinstance(value, list | tuple):
        inside = ", ".join(map(literal, value))
        return (
            f"[{inside}]"
            if isinstance(value, list)
            else f"({inside}{',' if len(value) == 1 else ''})"
        )
    if isinstance(value, np.ndarray | np.generic):
        return literal(value.tolist())
    if isinstance(value, float):
        return repr(float(f"{value:.7g}")) if np.isfinite(value) else f'float("{value}")'
    if isinstance(value, str) and re.fullmatch(r"[\w.,>-]{0,40}", value, re.ASCII):
        return f'"{value}"'
    if value is None or isinstance(value, int):
        return repr(value)
    if hasattr(value, "get_config"):
        return constructor(value, outermost=False)
    raise NotStockError


def _serialized(value: dict[str, Any]) -> str:
    name, config = value["class_name"], value.get("config")
    if name in ("__tuple__", "__numpy__", "__tensor__"):
        inside: Any = config["value"] if isinstance(config, dict) else value.get("items", config)
        return literal(tuple(inside) if name == "__tuple__" else inside)
    if not str(value.get("module") or "keras").startswith(("keras", "tf_keras")):
        raise NotStockError
    kind = getattr(attrgetter(_module_of(name))(keras), name)
    return constructor(kind.from_config(dict(config or {})), outermost=False)


def _module_of(name: str, kind: type | None = None) -> str:
    for module in _MODULES:
        with suppress(AttributeError, ImportError):
            found = getattr(attrgetter(module)(keras), name)
            if inspect.isclass(found) and kind in (None, found) and name != "Lambda":
                return module
    raise NotStockError


def _config(thing: Any) -> dict[str, Any]:
    config = dict(thing.get_config())
    if getattr(thing, "activity_regularizer", None) and probing.is_stock(thing):
        config["activity_regularizer"] = thing.activity_regularizer  # not all versions list it
        if "l1" in config:
            del config["activity_regularizer"]
    if hasattr(thing, "get_vocabulary") and thing.vocabulary_size() > 2:
        is_number = isinstance(thing, keras.layers.IntegerLookup)
        config["vocabulary"] = [1, 2, 3] if is_number else ["a", "b", "c"]
    return config


def _argument(name: str, config: dict[str, Any]) -> str:
    """Tables and statistics come from the user's data, so others take their place."""
    value = config[name]
    if isinstance(value, dict) and value.get("class_name") in ("__numpy__", "__tensor__"):
        value = value["config"]["value"]
    if value is None or name == "vocabulary":
        return literal(value if value in (None, [1, 2, 3]) else ["a", "b", "c"])
    if name in ("mean", "variance") and "variance" in config:
        return "0.5"
    if name == "idf_weights":
        return "[1.0, 2.0, 3.0]"
    if isinstance(value, list | tuple | np.ndarray) and _is_a_table(name, value):
        shape = np.shape(value)
        return f"np.linspace(0.1, 0.9, {np.prod(shape)}).reshape({shape}).tolist()"
    return literal(value)


def _is_a_table(name: str, value: Any) -> bool:
    with suppress(ValueError):
        array = np.asarray(value)
        if array.dtype.kind == "f" and not (name in _SETTINGS_THAT_ARE_LISTS or "factor" in name):
            return array.size > 0
        return array.dtype.kind in "fiu" and array.size > 2 * _LONGEST_SETTING
    return False
