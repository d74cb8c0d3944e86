"""One trace of a model's call on a whole batch: its graph, results and side effects in Python."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tensorflow as tf

from multi_gpu.compat import calls, functions, keras, models
from multi_gpu.compat.execution import from_inside_out
from multi_gpu.compat.functions import Bindings
from multi_gpu.compat.types import Nest
from multi_gpu.model.python_state import PLAIN_VALUES, Place, PythonState, global_draws
from multi_gpu.model.variables import trace_and_place
from multi_gpu.sharding import Sharding


class UndividableError(Exception):
    """Only the plain model can do what this call asks. The message says why."""


def is_data(leaf: Any) -> bool:
    """Whether it is a dense, sparse, ragged or other composite tensor."""
    is_tensor = isinstance(leaf, tf.Tensor | tf.__internal__.CompositeTensor)
    return is_tensor and not isinstance(leaf, tf.Variable)


def tensors_in(structure: Nest) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]


def data_of(arguments: Nest) -> list[tuple[Any, dict[str, Any]]]:
    """The tensors among a call's arguments, each with the mask and logits attached to it."""
    return [(leaf, calls.attachments(leaf)) for leaf in tf.nest.flatten(arguments) if is_data(leaf)]


class CallTrace:
    def __init__(self, model: keras.Model, arguments: Nest, sharding: Sharding) -> None:
        self._model = model
        self._in_graph = not tf.executing_eagerly()
        self._returned: Nest = None
        self._storage = models.storage_of(model)
        # The arguments that are no tensors are kept alive, so that their ids are not reused.
        self._others = [leaf for leaf in tf.nest.flatten(arguments) if not is_data(leaf)]
        self._before = self.state = PythonState(model, *self._others)
        draws = global_draws()
        self.source = self.attempt(lambda: self._trace(arguments, sharding))
        self.graph: tf.Graph = self.source.graph
        self._captures = len(self.graph.external_captures)
        objects = [
            leaf
            for leaf in tf.nest.flatten(self._returned)
            if not (is_data(leaf) or isinstance(leaf, PLAIN_VALUES))
        ]
        self.repeats = self.state.is_current() and draws == global_draws() and not objects
        """Whether the Python would do the same again, so that it need not run."""
        self._places_with_tensors: list[Place] = []
        if not self.repeats:
            self.state = PythonState(model, *self._others, *objects)
            self._places_with_tensors = [
                p for p in self.state.places if any(map(self._has_traced_tensors, p.items))
            ]
        kept = [
            item
            for place in self._places_with_tensors
            for item in place.items
            if self._has_traced_tensors(item)
        ]
        self.results = list(
            {id(t): t for t in self._traced_tensors((self._returned, kept))}.values()
        )
        """The tensors that the call returns or stores, which the caller can use afterwards."""
        if inner := [tensor.name for tensor in self.results if tensor.graph is not self.graph]:
            raise self.give_up(f"The model keeps {inner[0]} from inside a loop or branch")

    @property
    def captured(self) -> list[tf.Tensor]:
        """The outer tensors that are the graph's last inputs. Its gradient may add more."""
        return [*self.source.captured_inputs, *self.graph.external_captures[self._captures :]]

    def attempt(self, work: Callable[[], Any]) -> Any:
        """Runs `work`, which traces some of the model's Python, and gives up if that fails."""
        try:
            # Under a second tape, TensorFlow would prepare every loop for second derivatives.
            return calls.run_outside_tapes(work)
        except Exception as error:
            raise self.give_up(f"The model's call cannot be traced ({error!r:.200})") from error

    def give_up(self, cause: str) -> UndividableError:
        """Undoes the side effects, which the plain model will repeat.

        Returns the error to raise.
        """
        # If the trace has built a layer, nothing is undone, as it cannot be built twice.
        if self._storage == models.storage_of(self._model):
            self._before.restore()
        return UndividableError(cause)

    def _trace(self, arguments: Nest, sharding: Sharding) -> Any:
        def run(data: list[tuple[Any, dict[str, Any]]]) -> None:
            args, kwargs = _with_data(arguments, data)
            outputs = self._model(*args, **kwargs)
            self._returned = outputs, calls.take_added_losses(self._model)

        trace = partial(functions.trace_once, run, data_of(arguments), calls.STEPS_USE_AUTOGRAPH)
        return trace_and_place(self._model, sharding, trace)

    def _has_traced_tensors(self, item: Any) -> bool:
        """Whether a tensor or tuple is from this trace.

        Lists and dicts have a Place of their own.
        """
        return (is_data(item) or isinstance(item, tuple)) and any(
            True for _ in self._traced_tensors(item)
        )

    def _traced_tensors(self, structure: Nest) -> Iterator[tf.Tensor]:
        for leaf in filter(is_data, tf.nest.flatten(structure)):
            if traced := list(filter(self._is_traced, tensors_in(leaf))):
                yield from traced
                yield from filter(self._is_traced, tensors_in(self._attachments(leaf)))

    def _attachments(self, leaf: Any) -> dict[str, Any]:
        return calls.attachments(leaf, in_graph=self._in_graph)

    def _is_traced(self, tensor: tf.Tensor) -> bool:
        return tf.is_symbolic_tensor(tensor) and self.graph in from_inside_out(tensor.graph)

    def bind_results(self, results: list[tf.Tensor]) -> tuple[Nest, list[list[tf.Tensor]]]:
        """Replaces the traced results by one run's values. Returns the outputs and added losses."""
        bindings: Bindings = {id(a): b for a, b in zip(self.results, results, strict=True)}

        def bound(structure: Nest) -> Nest:
            return tf.nest.map_structure(
                lambda leaf: bindings.get(id(leaf), leaf), structure, expand_composites=True
            )

        def with_attachments(leaf: Any) -> Any:
            if not self._has_traced_tensors(leaf):
                return leaf
            calls.set_attachments(value := bound(leaf), bound(self._attachments(leaf)))
            return value

        for place in self._places_with_tensors:
            assert place.write is not None
            place.write(
                [
                    tf.nest.map_structure(with_attachments, item)
                    if self._has_traced_tensors(item)
                    else item
                    for item in place.items
                ]
            )
        return tf.nest.map_structure(with_attachments, self._returned)


@tf.autograph.experimental.do_not_convert
def _with_data(arguments: Nest, data: list[tuple[Any, dict[str, Any]]]) -> Nest:
    for leaf, attachments in data:
        calls.set_attachments(leaf, attachments)
    remaining = (leaf for leaf, _ in data)
    return tf.nest.map_structure(lambda leaf: next(remaining) if is_data(leaf) else leaf, arguments)
