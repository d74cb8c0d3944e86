"""`parallel(x)`: the forward pass on all devices, with a backward pass that runs on them too."""

import contextvars
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from multi_gpu.cluster.batches import require_same_inputs
from multi_gpu.compat import calls, functions, graphs, keras, models, tapes
from multi_gpu.compat.types import Nest
from multi_gpu.model import own_rows
from multi_gpu.model.call_gradient import CallGradient, can_carry_gradient
from multi_gpu.model.call_trace import CallTrace, UndividableError, data_of, is_data, tensors_in
from multi_gpu.model.divided_call import DividedCall
from multi_gpu.model.python_state import PLAIN_VALUES
from multi_gpu.model.taped_call import TapedCall
from multi_gpu.model.tracing import Tracer, as_tensors, batch_rows, warn_unsplit
from multi_gpu.sharding import Sharding

_plain = contextvars.ContextVar("plain_calls", default=False)
# This many traces are kept for one signature, as a loop may freeze and unfreeze layers.
_MOST_TRACES = 4
_MOST_GRAPHS = 128


@contextmanager
def plain_calls() -> Iterator[None]:
    """Within a trace that will be partitioned, a wrapped model is just the plain one."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


@dataclass(frozen=True)
class _Prepared:
    trace: CallTrace
    watched: list[bool]
    divided: DividedCall


class Forward:
    """Divides the direct calls of one wrapped model.

    Plain Keras runs the model's Python in every eager call. Here a trace is reused as long as no
    Python value that it can reach has changed. A new trace with the same graph as an earlier one is
    not divided again.
    """

    def __init__(self, model: keras.Model, sharding: Sharding) -> None:
        self._model = model
        self._sharding = sharding
        # `jit_compile` applies only to the model's steps, and XLA would draw other numbers.
        self._tracers: dict[Hashable, Tracer] = defaultdict(
            lambda: Tracer("call", sharding, xla=False, is_step=False)
        )
        self._prepared: dict[Hashable, deque[_Prepared]] = {}
        self._divided: dict[Hashable, DividedCall] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self._model
        if _plain.get() or calls.is_managed_call() or calls.is_exporting():
            return model(*args, **kwargs)
        own_rows.refuse(self._sharding, "a direct call of the model")
        arguments = as_tensors((args, kwargs))
        if self._sharding.cluster:
            require_same_inputs(self._sharding.cluster, tensors_in(data_of(arguments)))
        earlier = calls.take_added_losses(model)
        try:
            outputs, losses = self._call_divided(arguments)
        except UndividableError as error:
            obstacle = str(error)
        else:
            if calls.is_inside_a_layer():  # Only the outermost call clears the added losses.
                for new, old in zip(losses, earlier, strict=False):
                    new[:0] = old
            calls.put_added_losses(model, losses)
            return outputs
        if len(earlier) == len(models.all_layers(model)):
            calls.put_added_losses(model, earlier)
        outputs = model(*args, **kwargs)
        warn_unsplit(self._sharding, f"{obstacle}, so one device does the work.")
        return outputs

    def _call_divided(self, arguments: Nest) -> tuple[Nest, list[list[tf.Tensor]]]:
        given = tensors_in(data_of(arguments))
        self._require_a_graph(arguments)
        training = calls.inherited_training_flag()
        if training is not None:
            arguments[1].setdefault("training", training)
        prepared = self._prepare(arguments, given)
        trace, divided = prepared.trace, prepared.divided
        inputs = [*given, *trace.captured]
        if not tf.executing_eagerly():
            inputs = list(map(tf.compat.v1.get_default_graph().capture, inputs))
        second_order = tapes.second_derivatives_possible(inputs)
        if second_order and divided.custom_gradients:
            raise trace.give_up(
                "Nested or persistent tapes need the tf.custom_gradient at "
                f"{divided.custom_gradients[0]} whole"
            )
        if tapes.has_tangents(inputs):
            raise trace.give_up("A ForwardAccumulator needs the model's own ops")
        return trace.bind_results(TapedCall(divided, inputs, second_order).run())

    def _require_a_graph(self, arguments: Nest) -> None:
        if self._model.run_eagerly:
            raise UndividableError("With run_eagerly=True there is no graph to divide")
        dense = [leaf for leaf in tf.nest.flatten(arguments) if isinstance(leaf, tf.Tensor)]
        if batch_rows(arguments) is None or any(t.shape.rank is None for t in dense):
            raise UndividableError("The enclosing tf.function leaves the batch's size open")

    def _prepare(self, arguments: Nest, given: list[tf.Tensor]) -> _Prepared:
        is_eager = tf.executing_eagerly()
        mode = is_eager, is_eager and graphs.tape_is_recording()
        key = mode, _signature(arguments), models.storage_of(self._model)
        for known in self._prepared.get(key, ()):
            if known.trace.state.is_current() and known.watched == _watched(known.trace, given):
                return known
        with plain_calls():
            trace = CallTrace(self._model, arguments, self._sharding)
            gradient = self._differentiate(trace, _watched(trace, given))
        watched = _watched(trace, given)
        handles = [id(tensor) for tensor in trace.captured if tensor.dtype == tf.resource]
        graph_key = mode, functions.fingerprint(trace.graph), *watched, *handles
        divided = self._divided.pop(graph_key, None) or DividedCall(
            trace, gradient, self._tracers[mode], batch_rows(arguments) or 1
        )
        _remember(self._divided, graph_key, divided)
        prepared = _Prepared(trace, watched, divided)
        if is_eager and trace.repeats:
            recent = self._prepared.pop(key, deque(maxlen=_MOST_TRACES))
            recent.appendleft(prepared)
            _remember(self._prepared, key, recent)
        return prepared

    def _differentiate(self, trace: CallTrace, watched: list[bool]) -> CallGradient | None:
        """Complete the trace's graph, with a backward pass if anything could ask for one."""
        graph = trace.graph
        graph.outputs = list(trace.results)
        sources = [tensor for tensor, is_on in zip(graph.inputs, watched, strict=True) if is_on]
        if not sources:
            return None

        def differentiate() -> CallGradient:
            gradient = CallGradient(graph, sources, trace.results)
            # Layers that the gradient runs again add their losses again, so those are dropped.
            calls.take_added_losses(self._model)
            return gradient

        gradient = trace.attempt(differentiate)
        if any(trace.state.changed_places()):
            raise trace.give_up("A tf.custom_gradient changes Python values in its backward pass")
        graph.outputs += [*gradient.choices, *tensors_in(list(gradient.gradients.values()))]
        return gradient


def _watched(trace: CallTrace, given: list[tf.Tensor]) -> list[bool]:
    """For each input of the trace's graph, whether its gradient could be asked for."""
    variables = trace.graph.variables
    tapes.note_use(variables)
    inputs = [*given, *trace.captured]
    if tf.executing_eagerly():
        return [can_carry_gradient(tensor) and tapes.is_watched(tensor) for tensor in inputs]
    # A tape may watch the enclosing function later, so every input that it could watch counts.
    trainable = {id(variable.handle) for variable in variables if variable.trainable}
    return [
        can_carry_gradient(tensor)
        and (tensor.dtype != tf.resource or id(tensor) in trainable or tapes.is_watched(tensor))
        for tensor in inputs
    ]


def _signature(arguments: Nest) -> Hashable:
    def describe(leaf: Any) -> Any:
        if is_data(leaf):
            return tf.type_spec_from_value(leaf), _signature(calls.attachments(leaf))
        return (type(leaf), leaf) if isinstance(leaf, PLAIN_VALUES) else id(leaf)

    layout = repr(tf.nest.map_structure(lambda _: None, arguments))
    return layout, *map(describe, tf.nest.flatten(arguments))


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    cache[key] = value
    if len(cache) > _MOST_GRAPHS:
        del cache[next(iter(cache))]
