"""`parallel(x)`: the forward pass on all devices, with a backward pass that runs on them too."""

import contextvars
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from multi_gpu.compat import backing_variable, calls, graphs, keras, models
from multi_gpu.compat.types import (
    Nest,
)
from multi_gpu.model.tracing import Tracer, as_tensors, batch_rows, warn_unsplit
from multi_gpu.partition.ir.values import Program
from multi_gpu.sharding import Sharding

_plain = contextvars.ContextVar("plain_calls", default=False)
_BACKWARD_STARTS = "backward_starts"


@contextmanager
def plain_calls() -> Iterator[None]:
    """Within a trace that will be partitioned, a wrapped model is just the plain one."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


class _UntraceableError(Exception):
    """The model's `call` cannot be turned into a graph."""


class _CustomGradientError(Exception):
    """A second derivative would go through the divided ops, and miss this custom gradient."""


@dataclass(frozen=True)
class _Setting:
    """What changes the trace of a call without showing in its arguments."""

    in_graph: bool
    differentiable: bool
    twice_differentiable: bool
    trainable: tuple[bool, ...]
    storage: Any


@dataclass
class _Trace:
    """What the whole-batch trace of one call returned, beside its tensors."""

    results: Nest = None
    variables: list[tf.Variable] = field(default_factory=list)
    upstream: list[tf.Tensor] = field(default_factory=list)
    gradients: list[Any] = field(default_factory=list)


class Forward:
    def __init__(self, model: keras.Model, sharding: Sharding) -> None:
        self._model = model
        self._sharding = sharding
        self._functions: dict[_Setting, Any] = {}
        self._undivided: dict[_Setting, str] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self._model
        if _plain.get() or calls.is_managed_call():
            return model(*args, **kwargs)
        arguments = as_tensors((args, kwargs))
        setting = self._setting(arguments)
        if (obstacle := self._undivided.get(setting) or self._obstacle(arguments)) is None:
            try:
                return self._call_sharded(arguments, setting)
            except _CustomGradientError as error:
                obstacle = self._undivided[setting] = (
                    f"Nested or persistent tapes need the tf.custom_gradient at {error} whole"
                )
            except _UntraceableError as error:
                obstacle = f"The model's call cannot be traced ({error.__cause__!r:.200})"
        outputs = model(*args, **kwargs)
        warn_unsplit(self._sharding, f"{obstacle}, so one device does the work.")
        return outputs

    def _obstacle(self, arguments: Nest) -> str | None:
        if self._model.run_eagerly:
            return "With run_eagerly=True there is no graph to divide"
        dense = [leaf for leaf in tf.nest.flatten(arguments) if isinstance(leaf, tf.Tensor)]
        if batch_rows(arguments) is None or not all(t.shape.is_fully_defined() for t in dense):
            return "The enclosing tf.function leaves the batch's shape open"
        return None

    def _setting(self, arguments: Nest) -> _Setting:
        in_graph = not tf.executing_eagerly()
        weights = [backing_variable(weight) for weight in self._model.trainable_weights]
        return _Setting(
            in_graph,
            differentiable=in_graph or graphs.tape_is_recording(),
            twice_differentiable=graphs.second_derivatives_possible(_tensors(arguments), weights),
            trainable=tuple(layer.trainable for layer in models.all_layers(self._model)),
            storage=models.storage_of(self._model),
        )

    def _call_sharded(self, arguments: Nest, setting: _Setting) -> Nest:
        model = self._model
        training = calls.inherited_training_flag()
        if training is not None:
            arguments[1].setdefault("training", training)
        if setting not in self._functions:
            call = _ShardedCall(model, self._sharding, setting)
            self._functions[setting] = tf.function(call.run, autograph=False)
        masks = [calls.riders(leaf) for leaf in tf.nest.flatten(arguments)]
        outputs, riders, losses = self._functions[setting](arguments, masks)
        for leaf, found in zip(tf.nest.flatten(outputs), riders, strict=True):
            calls.attach_riders(leaf, found)
        calls.put_added_losses(model, losses)
        return outputs


class _ShardedCall:
    """Traces the call and its gradient as one graph, so that one plan covers both."""

    def __init__(self, model: keras.Model, sharding: Sharding, setting: _Setting) -> None:
        self._model = model
        self._setting = setting
        self._tracer = Tracer("call", sharding, calls.wants_xla(model), all_reduce=False)

    def _whole_batch(self, trace: _Trace, arguments: Nest, masks: list[Any]) -> list[tf.Tensor]:
        for leaf, found in zip(tf.nest.flatten(arguments), masks, strict=True):
            calls.attach_riders(leaf, found)
        inputs = _tensors((arguments, masks))
        with tf.GradientTape() as tape:
            tape.watch(list(filter(_is_differentiable, inputs)))
            outputs = self._model(*arguments[0], **arguments[1])
            riders = [
                calls.riders(y, in_graph=self._setting.in_graph) for y in tf.nest.flatten(outputs)
            ]
            trace.results = (outputs, riders, calls.take_added_losses(self._model))
            results = _tensors(trace.results)
        if not self._setting.differentiable:
            return results
        tf.constant(0, name=_BACKWARD_STARTS)
        trace.variables = list(tape.watched_variables())
        targets = list(filter(_is_differentiable, results))
        upstream = trace.upstream = [
            tf.raw_ops.Placeholder(dtype=target.dtype, shape=target.shape) for target in targets
        ]
        sources = [*filter(_is_differentiable, inputs), *trace.variables]
        trace.gradients = (
            tape.gradient(targets, sources, upstream) if targets else [None] * len(sources)
        )
        return [*results, *_tensors(trace.gradients)]

    def run(self, arguments: Nest, masks: list[Any]) -> Nest:
        trace = _Trace()
        whole = tf.function(
            lambda *given: self._whole_batch(trace, *given), autograph=calls.STEPS_USE_AUTOGRAPH
        )
        make = functools.partial(whole.get_concrete_function, arguments, masks)
        try:
            # Under a second tape, TensorFlow would prepare every loop for second derivatives.
            with plain_calls():
                source = self._tracer.trace(lambda: calls.away_from_tapes(make))
        except Exception as error:
            raise _UntraceableError from error
        inputs = _tensors((arguments, masks))
        given = source.graph.inputs
        parameters = [*given[: len(inputs)], *trace.upstream, *given[len(inputs) :]]
        program = self._tracer.read(source, parameters=parameters)
        if self._setting.twice_differentiable and program.custom_gradients:
            raise _CustomGradientError(program.custom_gradients[0])
        emitter = self._tracer.start(source, program, inputs, batch_rows(arguments) or 1)
        count = len(_tensors(trace.results))
        split = next(
            (i for i, node in enumerate(program.nodes) if node.name == _BACKWARD_STARTS),
            len(program.nodes),
        )
        with graphs.unrecorded():
            emitter.run(program.nodes[:split])
        results = [emitter.whole(value) for value in program.outputs[:count]]
        self._tracer.finish(emitter)
        if self._setting.differentiable:
            results = self._with_gradient(trace, program, split, emitter, inputs, results)
        return _with_tensors(trace.results, results)

    def _with_gradient(
        self,
        trace: _Trace,
        program: Program,
        split: int,
        forward: Any,
        inputs: list[tf.Tensor],
        results: list[tf.Tensor],
    ) -> list[tf.Tensor]:
        """The same results, whose gradient is the program's second part."""
        targets = list(filter(_is_differentiable, results))

        def backward(*upstream: tf.Tensor) -> list[Any]:
            emitter = forward.fork()
            parameters = program.inputs[len(inputs) :]
            for value, target, gradient in zip(parameters, targets, upstream, strict=False):
                dense = (
                    tf.zeros_like(target) if gradient is None else tf.convert_to_tensor(gradient)
                )
                emitter.feed(value, dense, target.device)
            emitter.run(program.nodes[split:])
            gradients = [emitter.whole(value) for value in program.outputs[len(results) :]]
            self._tracer.finish(emitter)
            return _with_tensors(trace.gradients, gradients)

        sources = [*filter(_is_differentiable, inputs), *map(tf.convert_to_tensor, trace.variables)]
        if not (targets and sources):
            return results
        linked = iter(tf.custom_gradient(lambda *_: (targets, backward))(*sources))
        return [next(linked) if _is_differentiable(result) else result for result in results]


def _is_differentiable(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _tensors(structure: Nest) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(structure, expand_composites=True)
    return [leaf for leaf in leaves if isinstance(leaf, tf.Tensor)]


def _with_tensors(structure: Nest, tensors: list[tf.Tensor]) -> Nest:
    """`structure` with its tensors replaced, in the order of `_tensors`."""
    remaining = iter(tensors)
    leaves = tf.nest.flatten(structure, expand_composites=True)
    replaced = [next(remaining) if isinstance(leaf, tf.Tensor) else leaf for leaf in leaves]
    return tf.nest.pack_sequence_as(structure, replaced, expand_composites=True)
