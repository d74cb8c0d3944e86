"""Reaches into a running `fit`, whose data and callback list Keras does not show to callbacks."""

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.framework.auto_control_deps import LEGACY_RANDOM_OPS

from multi_gpu.compat.execution import op_types
from multi_gpu.compat.keras_loops import epoch_generator
from multi_gpu.compat.models import KERAS_3, all_layers, keras
from multi_gpu.compat.signatures import SkippedShapes
from multi_gpu.compat.step_functions import is_assigned
from multi_gpu.compat.types import Nest


def running_fit() -> "RunningFit":
    """The `fit` that has called the current callback."""
    source, kind = ("epoch_iterator", _Keras3Fit) if KERAS_3 else ("data_handler", _Keras2Fit)
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is inspect.unwrap(keras.Model.fit).__code__ or (
            frame.f_code.co_name == "fit" and source in frame.f_locals
        ):
            try:
                return kind(frame.f_locals, frame.f_locals[source])
            except (KeyError, AttributeError) as error:
                raise RuntimeError(
                    f"ExactResume cannot follow `fit` in this Keras, which lacks {error}. "
                    "Upgrade keras-multi-gpu, or use a Keras that it has been tested with."
                ) from error
    raise RuntimeError("ExactResume works only as a callback of Keras's own Model.fit.")


class RunningFit:
    """Moves `fit` on through its data, without training or calling callbacks."""

    steps_per_execution: int
    example: Nest  # This is the last batch that was skipped, or else the spec of a batch.

    def __init__(self, arguments: dict[str, Any], source: Any) -> None:
        self.callbacks: keras.callbacks.CallbackList = arguments["callbacks"]
        self.first_epoch: int = arguments["initial_epoch"]
        self.epochs: int = arguments["epochs"]
        self.steps_per_epoch: int | None = getattr(self.callbacks, "params", {}).get("steps")
        self._model = arguments["self"]
        self._source = source
        self._arguments = dict(arguments)
        _, self._steps_method = epoch_generator()
        # These attributes are needed only on resume, so check now that this Keras has them.
        for name in (self._steps_method, "catch_stop_iteration"):
            getattr(source, name)

    def skip_epochs(self, epoch: int, replay: bool) -> None:
        """Makes `fit` start at `epoch`. With `replay`, reads the data of the epochs before it."""
        raise NotImplementedError

    def skip_steps(self, count: int, then: Callable[[], None]) -> None:
        """When the next epoch has begun, drops its first `count` batches and calls `then`."""
        whole_epoch = getattr(self._source, self._steps_method)

        def rest_of_epoch() -> Iterator[Any]:
            delattr(self._source, self._steps_method)
            steps = whole_epoch()
            try:
                for _ in range(0, count, self.steps_per_execution):
                    self._discard(next(steps))
            except StopIteration:
                raise ValueError(
                    f"The checkpoint is at step {count} of its epoch, but the data ends sooner."
                ) from None
            then()
            yield from steps

        setattr(self._source, self._steps_method, rest_of_epoch)

    def warm_up(self) -> None:
        """Builds the graphs that the skipped steps would have. It may change any variable."""

    def _replay_epoch(self, epoch: int) -> None:
        """Reads an epoch's data. Validation data counts, as it may shuffle or share a generator."""
        self._read_all(self._source, self._discard)
        given = self._arguments
        if "val_x" in given and self._model._should_eval(epoch, given["validation_freq"]):
            self._replay_validation(
                {
                    "x": given["val_x"],
                    "y": given["val_y"],
                    "sample_weight": given["val_sample_weight"],
                    "batch_size": given["validation_batch_size"] or given["batch_size"],
                    "steps_per_epoch": given["validation_steps"],
                }
            )

    def _read_all(self, source: Any, discard: Callable[[Any], None]) -> None:
        with warnings.catch_warnings(), source.catch_stop_iteration():
            warnings.filterwarnings("ignore", "Your input ran out of data")
            for step in getattr(source, self._steps_method)():
                discard(step)

    def _replay_validation(self, options: dict[str, Any]) -> None:
        """Reads what one validation would, from the source that `fit` keeps for all of them."""
        raise NotImplementedError

    def _discard(self, step: Any) -> None:
        """Takes from the data what the training function would at `step`."""
        raise NotImplementedError


class _Keras3Fit(RunningFit):
    def __init__(self, arguments: dict[str, Any], source: Any) -> None:
        super().__init__(arguments, source)
        self.steps_per_execution = source.steps_per_execution
        self.example = source._distributed_dataset.element_spec
        self._skipped = SkippedShapes()

    def skip_epochs(self, epoch: int, replay: bool) -> None:
        for done in range(self.first_epoch, epoch) if replay else ():
            self._replay_epoch(done)
        self._model._initial_epoch = _ReadOnce(epoch, self._model)

    def _discard(self, step: Any) -> None:
        for _ in range(self.steps_per_execution):
            self.example = next(step[-1])
            self._skipped.note(self.example)

    def _replay_validation(self, options: dict[str, Any]) -> None:
        model = self._model
        if getattr(model, "_eval_epoch_iterator", None) is None:
            model._eval_epoch_iterator = type(self._source)(
                distribute_strategy=model.distribute_strategy,
                steps_per_execution=self.steps_per_execution,
                **options,
            )

        def discard(step: Any) -> None:
            for _ in range(self.steps_per_execution):
                next(step[-1])

        if hasattr(model._eval_epoch_iterator, "reset"):
            model._eval_epoch_iterator.reset()
        self._read_all(model._eval_epoch_iterator, discard)

    def warm_up(self) -> None:
        self._skipped.train_on_each(self._model)


class _ReadOnce(int):
    """An `_initial_epoch` that clears itself, or a later `fit` in Keras 3 would start there too."""

    _model: Any

    def __new__(cls, epoch: int, model: Any) -> "_ReadOnce":
        value = super().__new__(cls, epoch)
        value._model = model
        return value

    def __bool__(self) -> bool:
        # `fit` gets here by reading `_initial_epoch or initial_epoch`.
        self._model._initial_epoch = None
        return int(self) != 0


class _Keras2Fit(RunningFit):
    def __init__(self, arguments: dict[str, Any], source: Any) -> None:
        super().__init__(arguments, source)
        self.steps_per_execution = int(source._steps_per_execution)
        self.example = source._dataset.element_spec
        self._iterator: Any = None

    def skip_epochs(self, epoch: int, replay: bool) -> None:
        epochs = self._source.enumerate_epochs()
        for done in range(self.first_epoch, epoch) if replay else ():
            _, self._iterator = next(epochs, (None, None))
            if self._iterator is not None:
                self._replay_epoch(done)

        def remaining_epochs() -> Iterator[tuple[int, Any]]:
            if not replay:  # This is set late, since `fit` overwrites it after `on_train_begin`.
                self._source._initial_epoch = epoch
            for number, self._iterator in epochs:
                yield number, self._iterator

        self._source.enumerate_epochs = remaining_epochs

    def _discard(self, step: Any) -> None:
        for _ in range(self._source.step_increment + 1):
            self.example = next(self._iterator)

    def _replay_validation(self, options: dict[str, Any]) -> None:
        model = self._model
        if getattr(model, "_eval_data_handler", None) is None:
            for name in ("max_queue_size", "workers", "use_multiprocessing"):
                options[name] = self._arguments[name]
            model._eval_data_handler = type(self._source)(
                model=model, steps_per_execution=model._steps_per_execution, **options
            )
        source = model._eval_data_handler

        def discard(iterator: Any, _: int) -> None:
            for _ in range(source.step_increment + 1):
                next(iterator)

        for _, iterator in source.enumerate_epochs():
            self._read_all(source, functools.partial(discard, iterator))


def keep_random_state_in_variables(model: keras.Model) -> None:
    """Gives Keras 2's random layers generators whose state can be saved, as Keras 3's have.

    By default they draw from ops that keep their state inside TensorFlow's kernels.
    """
    sources: list[Any] = [getattr(layer, "_random_generator", None) for layer in all_layers(model)]
    hidden = [s for s in sources if getattr(s, "_rng_type", None) == "legacy_stateful"]
    for source in hidden:
        source._rng_type, source._built = "stateful", False
        source._maybe_init()
    function = getattr(model.train_function, "replaces", model.train_function)
    if hidden and not is_assigned(model, "train", function):
        model.train_function = model.make_train_function(force=True) or model.train_function


def written_variables(graph: tf.Graph) -> list[tf.Variable]:
    """The variables that a function's graph may change."""
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    read = {graph.inputs[index].ref() for index in read_only}
    written = {id(handle) for handle, inner in graph.captures if inner.ref() not in read}
    return [variable for variable in graph.variables if id(variable.handle) in written]


def unsaved_random_ops(graph: tf.Graph) -> list[str]:
    """The kinds of op in `graph` that draw from a state which no variable holds."""
    return sorted(op_types(graph) & LEGACY_RANDOM_OPS)
