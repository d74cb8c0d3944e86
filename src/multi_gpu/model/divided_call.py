"""A traced direct call, `parallel(x)`, as functions that run on all devices.

The forward and the backward pass are planned as one program, so that intermediate tensors stay on
their devices. The forward pass is emitted at once. The backward pass is emitted when a tape asks
for it, one level of results at a time (see `call_gradient`), and only for the gradients it has.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from multi_gpu.compat.functions import Bindings, Fragment
from multi_gpu.model.call_gradient import BACKWARD_STARTS, CallGradient
from multi_gpu.model.call_trace import CallTrace, tensors_in
from multi_gpu.model.tracing import Tracer
from multi_gpu.partition import TracedFunction
from multi_gpu.partition.emit.backward import BackwardPass
from multi_gpu.partition.emit.emitter import Emitter
from multi_gpu.partition.ir.values import Node, Value


@dataclass
class Stage:
    """One emitted function: the forward pass, or one level of the backward pass."""

    fragment: Fragment
    outputs: Bindings
    """The emitted tensor for each wanted tensor of the trace."""
    emitter: Emitter
    pending: list[Node]
    """The nodes that are left for later stages."""
    captures: Bindings
    """What the inputs of this function and of the earlier ones stand for."""
    next_stages: dict[object, Stage] = field(default_factory=dict)


class DividedCall:
    def __init__(
        self, trace: CallTrace, gradient: CallGradient | None, tracer: Tracer, rows: int
    ) -> None:
        self.parameters = list(trace.graph.inputs)
        self.results = trace.results
        self.gradient = gradient
        self._tracer = tracer
        self._values: dict[int, Value] = {}
        upstream = list(gradient.upstream.values()) if gradient else []
        emitter = self._plan(trace, upstream, rows)
        self.custom_gradients = emitter.plan.program.custom_gradients
        forward_nodes, backward_nodes = self._split_passes(emitter.plan.program.nodes)
        self._backward = BackwardPass(emitter.plan, backward_nodes, self._values_of(upstream))
        self.forward_stage = self._emit_forward(emitter, forward_nodes)

    def _plan(self, trace: CallTrace, upstream: list[tf.Tensor], rows: int) -> Emitter:
        """Partitions the trace. The results' gradients have rows, so they count as arguments."""
        count = len(self.parameters) - len(trace.captured)
        inputs = [*self.parameters[:count], *upstream, *self.parameters[count:]]
        traced = TracedFunction(trace.source, count + len(upstream), lambda _: [rows], inputs)
        emitter = self._tracer.plan(traced)
        self._tracer.adopt(emitter)
        program = emitter.plan.program
        tensors, values = [*inputs, *trace.graph.outputs], program.inputs + program.outputs
        self._values.update(zip(map(id, tensors), values, strict=True))
        return emitter

    def _split_passes(self, nodes: list[Node]) -> tuple[list[Node], list[Node]]:
        names = [node.name for node in nodes]
        split = names.index(BACKWARD_STARTS) if self.gradient else len(names)
        return nodes[:split], nodes[split:]

    def _emit_forward(self, planned: Emitter, nodes: list[Node]) -> Stage:
        def emit(emitter: Emitter) -> list[Node]:
            self._feed(emitter, [(tensor, tensor) for tensor in self.parameters])
            emitter.run(nodes)
            return self._backward.nodes

        choices = self.gradient.choices if self.gradient else []
        return self._emit_stage(planned, {}, emit, [*self.results, *choices])

    def backward_stage(
        self, previous: Stage, level: int, given: Collection[int], wanted: Sequence[int]
    ) -> Stage:
        """The function that takes the gradients of a level's results, and gives those below it.

        `given` has the ids of the results that have received a gradient so far, and `wanted` has
        those of the tensors whose gradients are needed.
        """
        gradient = self.gradient
        assert gradient is not None
        key = level, frozenset(given), tuple(wanted)
        if key in previous.next_stages:
            return previous.next_stages[key]
        tensors, is_last = tensors_in([gradient.gradients[each] for each in wanted]), level == 0

        def emit(emitter: Emitter) -> list[Node]:
            self._feed_upstream(emitter, gradient, level, given)
            live = self._values_of([gradient.upstream[each] for each in given])
            values = self._values_of(tensors)
            return self._backward.emit(emitter, previous.pending, live, values, is_last=is_last)

        stage = self._emit_stage(previous.emitter, previous.captures, emit, tensors, is_last)
        previous.next_stages[key] = stage
        return stage

    def _feed_upstream(
        self, emitter: Emitter, gradient: CallGradient, level: int, given: Collection[int]
    ) -> None:
        """Feeds this level's gradients, and zeros for the results from here up that have none."""
        for result in (each for results in gradient.levels[level:] for each in results):
            upstream = gradient.upstream[id(result)]
            if id(result) not in given:
                zeros = tf.zeros_like(self.forward_stage.outputs[id(result)])
                self._feed(emitter, [(upstream, zeros)])
            elif any(result is each for each in gradient.levels[level]):
                self._feed(emitter, [(upstream, upstream)])

    def _emit_stage(
        self,
        emitter: Emitter,
        captures: Bindings,
        emit: Callable[[Emitter], list[Node]],
        wanted: Sequence[tf.Tensor],
        is_last: bool = False,
    ) -> Stage:
        """A function with the ops that `emit` adds. `emit` returns the nodes that it has left."""
        emitter = emitter.fork()
        outputs: Bindings = {}
        pending: list[Node] = []

        def build() -> list[tf.Tensor]:
            pending.extend(emit(emitter))
            outputs.update({id(t): emitter.whole(self._values[id(t)]) for t in wanted})
            self._tracer.finish(emitter)
            gradients = tensors_in(self.gradient.gradients) if self.gradient else []
            needed_later = [
                *self._backward.needs(pending),
                *((value, None) for value in self._values_of(gradients)),
            ]
            return [*outputs.values(), *emitter.keep_only([] if is_last else needed_later)]

        fragment = Fragment("call", build)
        return Stage(fragment, outputs, emitter, pending, captures | fragment.captures)

    def _feed(self, emitter: Emitter, inputs: list[tuple[tf.Tensor, tf.Tensor]]) -> None:
        """Each pair is an input of the trace and the tensor that takes its place."""
        graph = tf.compat.v1.get_default_graph()
        self._tracer.feed(emitter, [(self._values[id(a)], graph.capture(b)) for a, b in inputs])

    def _values_of(self, tensors: Sequence[tf.Tensor]) -> list[Value]:
        return [self._values[id(tensor)] for tensor in tensors]
