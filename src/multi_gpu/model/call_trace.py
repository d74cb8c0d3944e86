"""One run of a model's Python on a whole batch: its graph, its results and what it left behind."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from multi_gpu.compat import calls, functions, keras, models
from multi_gpu.compat.functions import Bindings
from multi_gpu.compat.types import Nest
from multi_gpu.model.python_state import PLAIN_VALUES, Place, PythonState, global_draws
from multi_gpu.model.tracing import Tracer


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
    """The tensors among a call's arguments, each with the mask and logits that ride on it."""
    return [(leaf, calls.riders(leaf)) for leaf in tf.nest.flatten(arguments) if is_data(leaf)]


class CallTrace:
    def __init__(self, model: keras.Model, arguments: Nest, tracer: Tracer) -> None:
        self._model = model
        self._in_graph = not tf.executing_eagerly()
        self._returned: Nest = None
        self._storage = models.storage_of(model)
        others = [leaf for leaf in tf.nest.flatten(arguments) if not is_data(leaf)]
        self._before = self.state = PythonState(model, *others)
        draws = global_draws()
        self.source = self.attempt(lambda: tracer.trace(lambda: self._trace(arguments)))
        self.graph: tf.Graph = self.source.graph
        self._captures = len(self.graph.external_captures)
        objects = [
            leaf
            for leaf in tf.nest.flatten(self._returned)
            if not (is_data(leaf) or isinstance(leaf, PLAIN_VALUES))
        ]
        self.repeats = self.state.is_current() and draws == global_draws() and not objects
        """Whether the Python would do the same again, so that it need not run."""
        self._keepers: list[Place] = []
        if not self.repeats:
            self.state = PythonState(model, *others, *objects)
            self._keepers = [p for p in self.state.places if any(map(self._holds, p.items))]
        kept = [item for place in self._keepers for item in place.items if self._holds(item)]
        self.results = list({id(t): t for t in self._own((self._returned, kept))}.values())
        """The tensors that the caller can get at afterwards."""
        if inner := [tensor.name for tensor in self.results if tensor.graph is not self.graph]:
            raise self.undone(f"The model keeps {inner[0]} from inside a loop or branch")

    @property
    def captured(self) -> list[tf.Tensor]:
        """What the graph's last inputs stand for. Its gradient may add some."""
        return [*self.source.captured_inputs, *self.graph.external_captures[self._captures :]]

    def attempt(self, work: Callable[[], Any]) -> Any:
        """Trace some of the model's Python."""
        try:
            # Under a second tape, TensorFlow would prepare every loop for second derivatives.
            return calls.away_from_tapes(work)
        except Exception as error:
            raise self.undone(f"The model's call cannot be traced ({error!r:.200})") from error

    def undone(self, cause: str) -> UndividableError:
        """Take back what the Python did, as the plain model is about to do it again."""
        if self._storage == models.storage_of(self._model):  # a layer cannot be built twice
            self._before.restore()
        return UndividableError(cause)

    def _trace(self, arguments: Nest) -> Any:
        def run(data: list[tuple[Any, dict[str, Any]]]) -> None:
            args, kwargs = _with_data(arguments, data)
            outputs = self._model(*args, **kwargs)
            self._returned = outputs, calls.take_added_losses(self._model)

        return functions.trace_once(run, data_of(arguments), calls.STEPS_USE_AUTOGRAPH)

    def _holds(self, item: Any) -> bool:
        """Lists and dicts are places of their own; a tuple can only be replaced."""
        return (is_data(item) or isinstance(item, tuple)) and any(True for _ in self._own(item))

    def _own(self, structure: Nest) -> Iterator[tf.Tensor]:
        for leaf in filter(is_data, tf.nest.flatten(structure)):
            if traced := list(filter(self._is_traced, tensors_in(leaf))):
                yield from traced
                yield from filter(self._is_traced, tensors_in(self._riders(leaf)))

    def _riders(self, leaf: Any) -> dict[str, Any]:
        return calls.riders(leaf, in_graph=self._in_graph)

    def _is_traced(self, tensor: tf.Tensor) -> bool:
        graph = tensor.graph if tf.is_symbolic_tensor(tensor) else None
        while graph is not None and graph is not self.graph:
            graph = getattr(graph, "outer_graph", None)
        return graph is not None

    def deliver(self, results: list[tf.Tensor]) -> tuple[Nest, list[list[tf.Tensor]]]:
        """Put one run's `results` where the traced ones are. Returns outputs and added losses."""
        bindings: Bindings = {id(a): b for a, b in zip(self.results, results, strict=True)}

        def bound(structure: Nest) -> Nest:
            return tf.nest.map_structure(
                lambda leaf: bindings.get(id(leaf), leaf), structure, expand_composites=True
            )

        def with_riders(leaf: Any) -> Any:
            if not self._holds(leaf):
                return leaf
            calls.attach_riders(value := bound(leaf), bound(self._riders(leaf)))
            return value

        for place in self._keepers:
            assert place.write is not None
            place.write(
                [
                    tf.nest.map_structure(with_riders, item) if self._holds(item) else item
                    for item in place.items
                ]
            )
        return tf.nest.map_structure(with_riders, self._returned)


@tf.autograph.experimental.do_not_convert
def _with_data(arguments: Nest, data: list[tuple[Any, dict[str, Any]]]) -> Nest:
    for leaf, riders in data:
        calls.attach_riders(leaf, riders)
    remaining = (leaf for leaf, _ in data)
    return tf.nest.map_structure(lambda leaf: next(remaining) if is_data(leaf) else leaf, arguments)
