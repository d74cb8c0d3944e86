"""Turns a workload's function or script into a model and data that are the same in every cell."""

import hashlib
import importlib
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from gpu_matrix.cell import initial_weights
from gpu_matrix.cell.fit_arguments import callbacks_in
from gpu_matrix.cell.script.data import KEPT_BATCHES, sources
from gpu_matrix.cell.script.fits import run_with_fits
from gpu_matrix.protocol import CellError, CellSpec, WorkloadSpec
from multi_gpu.compat import keras, models
from multi_gpu.fit_data import as_arrays, rows_of, take_rows
from multi_gpu_bench.datasets.steady_input import without_autotuning

# Either arrays, as (x, y) or (x, y, sample_weight), or a finite dataset of batches.
Data: TypeAlias = tuple[Any, ...] | tf.data.Dataset

_CONTRACT = "(model, train, test), where the data are (x, y) arrays or a batched tf.data.Dataset"
_FIT_OPTIONS = ("callbacks", "class_weight", "validation_data", "validation_freq")


@dataclass
class Workload:
    model: keras.Model
    train: Data
    test: Data
    batch_size: int
    seed: int
    weights_sha256: str | None = None  # of the stored initial weights
    fit_options: dict[str, Any] = field(default_factory=dict)  # some of _FIT_OPTIONS
    drawn_sha256: str | None = None  # of the weights that this cell's own initializers gave
    # The rest comes from a script's call of `fit`.
    epochs: int | None = None
    steps: int | None = None  # in an epoch; a dataset may then be endless
    shuffle: bool = True
    first_epoch: int = 0

    @property
    def steps_per_epoch(self) -> int:
        if self.steps:
            return self.steps
        if not isinstance(self.train, tf.data.Dataset):
            return -(-rows_of(self.train) // self.batch_size)
        known = int(self.train.cardinality())
        return known if known >= 0 else sum(1 for _ in self.train)

    def order(self, epoch: int) -> np.ndarray | None:
        """Arrays are shuffled by the seed alone, not by Keras. It is None for a fixed order."""
        if isinstance(self.train, tf.data.Dataset) or not self.shuffle or _is_stateful(self.model):
            return None
        rows = np.random.RandomState([self.seed, epoch]).permutation(rows_of(self.train))
        return rows[: self.steps and self.steps * self.batch_size]

    def epoch(self, index: int) -> Data:
        """One epoch's training data."""
        if self.steps and isinstance(self.train, tf.data.Dataset):
            return self.train.repeat().skip(index * self.steps).take(self.steps)
        order = self.order(index)
        return self.train if order is None else take_rows(self.train, order)

    def shuffled(self) -> tuple[tf.data.Dataset, Callable[[int], None]]:
        """Training batches for one `fit` of many epochs, and a function to call before each."""
        first = self.order(0)
        if first is None:
            return self.dataset(self.train), lambda epoch: None
        with tf.device("CPU:0"):
            order = tf.Variable(first, trainable=False)
            arrays = tf.nest.map_structure(_on_each(tf.constant), as_arrays(self.train))

        def batches_of_rows(_: tf.Tensor) -> tf.data.Dataset:
            rows = tf.data.Dataset.from_tensor_slices(order.read_value())
            return rows.batch(self.batch_size, drop_remainder=len(first) % self.batch_size == 0)

        def look_up(rows: tf.Tensor) -> Any:
            return tf.nest.map_structure(_on_each(lambda array: tf.gather(array, rows)), arrays)

        batches = tf.data.Dataset.range(1).flat_map(batches_of_rows).map(look_up)
        batches = batches.apply(tf.data.experimental.assert_cardinality(self.steps_per_epoch))
        return without_autotuning(batches.prefetch(2)), lambda e: order.assign(self.order(e))

    def dataset(self, data: Data) -> tf.data.Dataset:
        """`data` as the batches that `fit` and `evaluate` would make of it."""
        if not isinstance(data, tf.data.Dataset):
            whole_batches = rows_of(data) % self.batch_size == 0
            rows = tf.data.Dataset.from_tensor_slices(as_arrays(data))
            data = rows.batch(self.batch_size, drop_remainder=whole_batches).prefetch(2)
        return without_autotuning(data)

    def data_sha256(self) -> str:
        parts = [self.train, self.test, self.fit_options.get("validation_data", ())]
        if self.epochs:  # a script's pipeline may be endless, or readable only once
            parts = [p.take(KEPT_BATCHES) if isinstance(p, tf.data.Dataset) else p for p in parts]
        return hash_arrays(array for data in parts for array in _arrays(data))

    def save_weights(self, path: Path) -> None:
        self.weights_sha256 = hash_arrays(initial_weights.save(self.model, path))

    def load_weights(self, path: Path) -> None:
        self.weights_sha256 = hash_arrays(initial_weights.load(self.model, path))


def each_workload(spec: CellSpec, train: Callable[[Workload], Any]) -> list[str]:
    """Call `train` with a function's one workload, or with each `fit` of a script as it runs.

    `train` gives the history. The first workload holds the run's stored initial weights. The
    result has remarks for the user.
    """
    script = spec.workload.script
    if script is None:
        train(load_workload(spec))
        return []
    specs = itertools.chain([spec], itertools.repeat(replace(spec, initial_weights=None)))

    def on_fit(model: keras.Model, arguments: dict[str, Any]) -> Any:
        return train(_prepared(_from_fit(model, arguments, spec), next(specs)))

    return run_with_fits(script, spec, on_fit)


def load_workload(spec: CellSpec) -> Workload:
    """A function's fresh compiled model with its data, holding the run's stored initial weights."""
    return _prepared(_from_function(spec), spec)


def _prepared(workload: Workload, spec: CellSpec) -> Workload:
    model, size = workload.model, workload.batch_size
    if spec.train_rows is not None:
        whole = workload.epoch(0) if workload.steps else workload.train
        workload.train = _first_rows(whole, spec.train_rows, size)
        workload.steps = None
        workload.fit_options.pop("steps_per_epoch", None)
    if not model.built:
        batch = next(iter(workload.dataset(_first_rows(workload.epoch(0), size, size))))
        model(batch[0] if isinstance(batch, tuple) else batch)
    # The hashes are sorted, as versions list the weights in different orders.
    workload.drawn_sha256 = hash_arrays(sorted(hash_arrays([each]) for each in model.get_weights()))
    if spec.initial_weights:
        workload.load_weights(Path(spec.initial_weights))
    return workload


def _from_fit(model: keras.Model, given: dict[str, Any], spec: CellSpec) -> Workload:
    train, validation = sources(given, spec.seed)
    test = (validation or train).one_epoch()
    options = {"callbacks": callbacks_in(given["callbacks"]), "class_weight": given["class_weight"]}
    if validation:
        options |= {"validation_data": test, "validation_freq": given["validation_freq"]}
    workload = Workload(model, train.data, test, train.batch_size, spec.seed)
    workload.epochs, workload.first_epoch = spec.epochs, given["initial_epoch"]
    if spec.workload.script and spec.workload.script.own_epochs:
        workload.epochs = max(given["epochs"] - workload.first_epoch, 1)
    workload.shuffle = bool(given["shuffle"])
    if isinstance(train.data, tf.data.Dataset):
        train.one_epoch()  # This refuses an endless dataset.
        workload.steps = options["steps_per_epoch"] = train.steps
    elif workload.order(0) is None:
        workload.train = train.one_epoch()
    elif train.steps and train.steps < workload.steps_per_epoch:
        workload.steps = train.steps
    workload.fit_options = {name: value for name, value in options.items() if value is not None}
    return workload


def _from_function(spec: CellSpec) -> Workload:
    keras.utils.set_random_seed(spec.seed)
    name = f"{Path(spec.workload.file).name if spec.workload.file else spec.workload.module}"
    name += f":{spec.workload.function}"
    given = _call(_find_function(spec.workload, name), spec)
    if not (isinstance(given, tuple | list) and len(given) in (3, 4)):
        raise CellError(f"{name} must return {_CONTRACT}.")
    model = given[0]
    if not isinstance(model, keras.Model):
        raise CellError(
            f"{name} returned a {type(model).__module__}.{type(model).__name__}, which is not a "
            "model of this cell's Keras. Use `from tensorflow import keras`."
        )
    if getattr(model, "optimizer", None) is None:
        raise CellError(f"{name} returned a model that is not compiled.")
    train, test = _as_data(given[1], name), _as_data(given[2], name)
    workload = Workload(model, train, test, spec.batch_size, spec.seed)
    workload.fit_options = _fit_options(given[3] if len(given) > 3 else {}, name)
    return workload


def hash_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in map(np.asarray, arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        is_text = array.dtype.kind == "O"  # The bytes of such an array are only pointers.
        digest.update(repr(array.tolist()).encode() if is_text else array.tobytes())
    return digest.hexdigest()


def _find_function(spec: WorkloadSpec, name: str) -> Callable[..., Any]:
    if spec.folder:
        sys.path.append(spec.folder)
    if spec.file:
        # The module gets a name of ours, since the user's file may be called random.py.
        found = importlib.util.spec_from_file_location("gpu_matrix_workload", spec.file)
        if not (found and found.loader):
            raise CellError(f"{spec.file} is not a Python file.")
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
    else:
        module = importlib.import_module(spec.module)
    function = getattr(module, spec.function, None)
    if not callable(function):
        raise CellError(f"{name}: there is no such function.")
    return function


def _call(function: Callable[..., Any], spec: CellSpec) -> Any:
    """Pass only what the function asks for by name."""
    offered = {
        "data": {name: Path(folder) for name, folder in spec.workload.data.items()},
        "seed": spec.seed,
        "batch_size": spec.batch_size,
    }
    parameters = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in parameters})


def _fit_options(given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, dict) or not set(given) <= set(_FIT_OPTIONS):
        found = f"the keys {list(given)}" if isinstance(given, dict) else type(given).__name__
        raise CellError(
            f"The fourth value of {name} must be a dict with some of the keys "
            f"{', '.join(_FIT_OPTIONS)}, not {found}."
        )
    options = {key: value for key, value in given.items() if value is not None}
    if "callbacks" in options:
        options["callbacks"] = callbacks_in(options["callbacks"])
    if "validation_data" in options:
        options["validation_data"] = _as_data(options["validation_data"], name)
    return options


def _as_data(data: Any, name: str) -> Data:
    if isinstance(data, tf.data.Dataset):
        if data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise CellError(f"{name} returned an endless dataset, so an epoch would never end.")
        return data
    if not (isinstance(data, tuple | list) and 1 <= len(data) <= 3):
        raise CellError(f"{name} must return {_CONTRACT}.")
    arrays = tf.nest.map_structure(_on_each(np.asarray), tuple(data))
    rows = {array.shape[:1] for array in _arrays(arrays)}
    if len(rows) != 1 or rows & {(), (0,)}:
        shapes = ", ".join(str(array.shape) for array in _arrays(arrays)[:6])
        raise CellError(f"{name} must return arrays with equal numbers of rows, not {shapes}.")
    return arrays


def _arrays(data: Data) -> Any:
    if isinstance(data, tf.data.Dataset):
        return (
            a.numpy()
            for batch in data
            for a in tf.nest.flatten(batch, expand_composites=True)
            if a is not None
        )
    return [array for array in tf.nest.flatten(data) if array is not None]


def _on_each(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For `tf.nest.map_structure` over data that may leave a part out."""
    return lambda array: None if array is None else function(array)


def _first_rows(data: Data, rows: int, batch_size: int) -> Data:
    if isinstance(data, tf.data.Dataset):
        return data.take(-(-rows // batch_size))
    return take_rows(data, slice(rows))


def _is_stateful(model: keras.Model) -> bool:
    """Each row of a stateful model continues the same row of the batch before."""
    return any(getattr(layer, "stateful", False) for layer in models.all_layers(model))
