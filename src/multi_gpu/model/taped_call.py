"""Runs a `DividedCall` once, and records it on the gradient tapes.

A tape sees each level of results as one op, which takes the level below and a token. The token
makes the tape go on to the lower level even if none of its results has a gradient. A tape fills in
zeros for an op's unused outputs, so each result also passes through an op of its own, which notes
that a real gradient has arrived.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from multi_gpu.compat import graphs, tapes
from multi_gpu.compat.functions import Bindings
from multi_gpu.compat.types import Gradient
from multi_gpu.model.call_gradient import CallGradient, sources_of
from multi_gpu.model.divided_call import DividedCall, Stage


@dataclass
class _BackwardRun:
    """How far one backward pass has come."""

    stage: Stage
    bindings: Bindings
    given: set[int]
    """The ids of the results that have received a gradient."""


class TapedCall:
    """With `second_order`, the gradients of the results can be differentiated again."""

    def __init__(self, call: DividedCall, inputs: list[tf.Tensor], second_order: bool) -> None:
        self._call = call
        self._is_eager = tf.executing_eagerly()
        self._inputs = dict(zip(map(id, call.parameters), inputs, strict=True))
        self._bindings = dict(self._inputs)
        self._real_gradients: dict[int, tf.Tensor] = {}
        # For each level, the token and the backward pass that the level above has passed on.
        self._passed_down: dict[int, tuple[tf.Tensor, _BackwardRun]] = {}
        self._second_order = _SecondOrder() if second_order else None

    def run(self) -> list[tf.Tensor]:
        """The values of the trace's results."""
        self._run_forward()
        traced = self._call.results
        # An input that the model returns unchanged stays the caller's own tensor.
        visible = {id(tensor): self._forward_value(tensor) for tensor in traced} | self._inputs
        if self._call.gradient and self._call.gradient.sources:
            self._record_levels(self._call.gradient, visible)
        if self._second_order:
            used = (t for t in traced if id(t) not in self._inputs and _is_used(t))
            self._second_order.inner_results = {tapes.key_of(visible[id(t)]) for t in used}
        return [visible[id(tensor)] for tensor in traced]

    def _run_forward(self) -> None:
        second, gradient = self._second_order, self._call.gradient
        if second and gradient:
            for key in self._inputs.keys() & set(map(id, gradient.sources)):
                self._bindings[key] = second.wrap_source(key, self._inputs[key])
        with contextlib.nullcontext() if second else graphs.unrecorded():
            self._call.forward_stage.fragment.run(self._bindings)
        if second and gradient and gradient.choices:
            by_any_branch = gradient.reached(gradient.upstream, None)
            second.bypassed = by_any_branch - gradient.reached(gradient.upstream, self._branches())

    def _branches(self) -> tuple[int, ...] | None:
        """Which way each branch went. None in a graph, where both sides get gradients."""
        if not (self._is_eager and self._call.gradient):
            return None
        return tuple(int(self._forward_value(each).numpy()) for each in self._call.gradient.choices)

    def _forward_value(self, traced: tf.Tensor) -> tf.Tensor:
        return self._bindings[id(self._call.forward_stage.outputs[id(traced)])]

    def _record_levels(self, gradient: CallGradient, visible: Bindings) -> None:
        """Puts each level on the tapes, and replaces its results in `visible` by recorded ones."""
        below = [visible[id(tensor)] for tensor in gradient.sources]
        for level, results in enumerate(gradient.levels):
            outputs = [*map(self._forward_value, results), tf.zeros([])]
            *linked, token = tapes.link(outputs, below, _bound(self._backward, level))
            for result, tensor in zip(results, linked, strict=True):
                note = _bound(self._note_real_gradient, id(result))
                [visible[id(result)]] = tapes.link([tensor], [tensor], note)
            below = [*(visible[id(result)] for result in results), token]

    def _note_real_gradient(self, key: int, upstream: Gradient) -> list[Gradient]:
        self._real_gradients[key] = tf.convert_to_tensor(upstream)
        return [self._real_gradients[key]]

    def _backward(self, level: int, *upstream: Gradient) -> list[Gradient]:
        """The gradient function of a level's op. The last of `upstream` is that of the token."""
        gradient = self._call.gradient
        assert gradient is not None
        run = self._continue_or_start(level, upstream[-1])
        self._take_real_gradients(run, gradient, level, upstream)
        gradients = self._run_level(run, gradient, level)
        if level == 0:
            return gradients
        token = tf.identity(0.0)
        self._passed_down[level - 1] = token, run
        return [*gradients, token]

    def _continue_or_start(self, level: int, token: Gradient) -> _BackwardRun:
        """Another token than the one passed down means that a new backward pass starts here."""
        expected, run = self._passed_down.pop(level, (None, None))
        if run is None or token is not expected:
            return _BackwardRun(self._call.forward_stage, dict(self._bindings), set())
        return run

    def _take_real_gradients(
        self, run: _BackwardRun, gradient: CallGradient, level: int, upstream: Sequence[Gradient]
    ) -> None:
        for result, given in zip(gradient.levels[level], upstream, strict=False):
            if given is not None and self._real_gradients.pop(id(result), None) is given:
                run.given.add(id(result))
                run.bindings[id(gradient.upstream[id(result)])] = given

    def _run_level(self, run: _BackwardRun, gradient: CallGradient, level: int) -> list[Gradient]:
        """The gradient of each tensor below the level, or None where a tape would give none."""
        reached = gradient.reached(run.given, self._branches())
        below = list(map(id, gradient.levels[level - 1] if level else gradient.sources))
        wanted = [key for key in below if key in reached and key in gradient.gradients]
        stage = run.stage = self._call.backward_stage(run.stage, level, run.given, wanted)
        stage.fragment.run(run.bindings)

        def value(traced: tf.Tensor) -> tf.Tensor:
            emitted = stage.outputs[id(traced)]
            tensor, second = run.bindings[id(emitted)], self._second_order
            return second.wrap_gradient(tensor, emitted, stage) if second else tensor

        traced = {key: gradient.gradients[key] for key in wanted}
        found = tf.nest.map_structure(value, traced, expand_composites=True)
        return [found.get(key) for key in below]


class _SecondOrder:
    """Keeps a second derivative None where the gradient does not depend on the source.

    TensorFlow differentiates the emitted functions, and would give zeros for all their inputs.
    """

    def __init__(self) -> None:
        self._reached: set[int] = set()
        self.inner_results: set[int] = set()
        """The results that later ops use shard by shard, and so not through the caller's tensor."""
        # These sources are used only by a branch that was not taken.
        self.bypassed: set[int] = set()

    def wrap_source(self, key: int, source: tf.Tensor) -> tf.Tensor:
        """A copy of `source` that passes on a gradient only if `wrap_gradient` has reached it."""

        def backward(gradient: Gradient) -> list[Gradient]:
            is_reached = key in self._reached and key not in self.bypassed
            self._reached.discard(key)
            return [gradient if is_reached else None]

        return tapes.link_on_tapes([source], [source], backward)[0]

    def wrap_gradient(self, tensor: tf.Tensor, emitted: tf.Tensor, stage: Stage) -> tf.Tensor:
        """A copy of a gradient that notes which sources it depends on when it is differentiated."""

        def backward(gradient: Gradient) -> list[Gradient]:
            if self.inner_results & tapes.current_sources():
                raise NotImplementedError(
                    "A wrapped model has no second derivative with respect to an output that its "
                    "later layers or its gradient use. Call multi_gpu.unwrap(model) under these "
                    "tapes."
                )
            self._reached |= sources_of([emitted], stage.captures)
            return [gradient]

        if not tapes.is_watched(tensor):
            return tensor
        return tapes.link_on_tapes([tensor], [tensor], backward)[0]


def _is_used(tensor: tf.Tensor) -> bool:
    return any(op.type not in ("Shape", "ZerosLike") for op in tensor.consumers())


def _bound(method: Callable[..., list[Gradient]], key: int) -> Callable[..., list[Gradient]]:
    """Binds `key` with a lambda, which `tf.custom_gradient` can inspect and AutoGraph skips."""
    return tf.autograph.experimental.do_not_convert(lambda *upstream: method(key, *upstream))
