"""Places probes around the calls of layers, losses, tapes and optimizers."""

import functools
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gpu_matrix.cell import frames
from gpu_matrix.cell.inventory import label_of, note_call
from gpu_matrix.cell.replay.distributing import Distribution
from gpu_matrix.cell.replay.probes import Trace, is_plain
from gpu_matrix.cell.replay.sites import LOSS, Site, Stage
from gpu_matrix.cell.replay.state import Touched
from gpu_matrix.cell.replay.watcher import Watcher
from multi_gpu import unwrap
from multi_gpu.compat import (
    backing_variable,
    calls,
    execution,
    graphs,
    keras,
    keras_loops,
    models,
    probing,
)
from multi_gpu.compat.types import Layer, Optimizer, Weight
from multi_gpu.model.parallel_model import ParallelModel

Original = Callable[..., Any]


class Hooks:
    def __init__(self, watcher: Watcher, distribution: Distribution) -> None:
        self._watcher, self._distribution = watcher, distribution
        self._metric_numbers = itertools.count()
        hook = watcher.hook
        hook(keras.layers.Layer, "__call__", self._call_layer)
        hook(ParallelModel, "__call__", self._call_wrapper)
        hook(keras.layers.Layer, "add_weight", self._add_weight)
        hook(keras.Model, "compute_loss", self._compute_loss)
        hook(keras.losses.Loss, "__call__", self._call_loss)
        hook(keras.metrics.Metric, "__init__", self._make_metric)
        hook(tf.GradientTape, "__enter__", self._enter_tape)
        hook(tf.GradientTape, "gradient", self._take_gradient)
        for kind in keras_loops.optimizers_that_apply():
            hook(kind, probing.APPLY_METHOD, self._apply_gradients)
        for owner, name in keras_loops.seed_sources():
            hook(owner, name, self._draw_seed)

    def _call_layer(self, original: Original, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        watcher = self._watcher
        note_call(layer)
        around = () if tf.executing_eagerly() else execution.enclosing_graphs()
        if not watcher.follows or any(map(execution.is_side_graph, around)):
            return original(layer, *args, **kwargs)
        followed = functools.partial(self._follow_layer, original)
        if watcher.position.callers or watcher.stepping or frames.is_called_by_keras():
            return followed(layer, *args, **kwargs)
        return self._distribution.call(followed, layer, *args, **kwargs)

    def _call_wrapper(self, original: Original, handle: Layer, *args: Any, **kwargs: Any) -> Any:
        """The program's own call of a wrapped model is a graph already, so it is one site."""
        watcher = self._watcher
        if (
            not watcher.follows
            or watcher.position.callers
            or watcher.stepping
            or models.is_symbolic((args, kwargs))
        ):
            return original(handle, *args, **kwargs)

        def unprobed(*given: Any, **named: Any) -> Any:
            with watcher.muted():
                return original(handle, *given, **named)

        return self._probed_call(unwrap(handle), probing.transparent_to_autograph(unprobed))(
            *args, **kwargs
        )

    def _follow_layer(self, original: Original, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        watcher = self._watcher
        # Building a layer takes other calls in each release, so only its `call` is followed.
        with watcher.muted():
            if self._is_keras_at_work(layer, (args, kwargs)):
                return original(layer, *args, **kwargs)
            attributes: dict[str, Any] = layer.__dict__
            own = attributes.get("call")
            if not hasattr(own, "is_probed"):  # Otherwise another replica is inside this layer.
                attributes["call"] = self._probed_call(layer, layer.call)
            try:
                return original(layer, *args, **kwargs)
            finally:
                if own is None:
                    attributes.pop("call", None)
                elif not hasattr(own, "is_probed"):
                    attributes["call"] = own

    def _is_keras_at_work(self, layer: Layer, arguments: Any) -> bool:
        """The inside of one of Keras's own layers changes with the release, so it is one site."""
        watcher = self._watcher
        callers = watcher.position.callers
        if callers and probing.is_stock(callers[-1]) and not isinstance(callers[-1], keras.Model):
            return True
        if (
            probing.is_bookkeeping(layer)
            or calls.is_managed_call()
            or models.is_symbolic(arguments)
        ):
            return True
        is_outermost = tf.executing_eagerly() and not (callers or watcher.stepping)
        return is_outermost and frames.is_called_by_keras()

    def _probed_call(self, layer: Layer, original: Original) -> Original:
        watcher = self._watcher

        def run(*args: Any, **kwargs: Any) -> Any:
            watcher.position.callers.append(layer)
            try:
                return watcher.of_the_program(probing.as_keras_would_call(original))(
                    *args, **kwargs
                )
            finally:
                watcher.position.callers.pop()

        def call(*args: Any, **kwargs: Any) -> Any:
            with watcher.muted(False):
                trace = watcher.trace(may_begin=not watcher.position.callers)
                if trace is None:
                    return run(*args, **kwargs)
                trace.touched.add_layer(unwrap(layer))
                step = watcher.eager if trace.graph is None else None
                if step and not (isinstance(layer, keras.Model) and watcher.position.callers):
                    step.watch(models.weights_so_far(layer))
                if not trace.is_current():
                    return run(*args, **kwargs)
                result = self._probe_layer(trace, layer, run, args, kwargs)
                if step and not watcher.position.callers:
                    watcher.last_inputs[unwrap(layer)] = args[0] if args else None
                    if not (step.has_tape or watcher.stepping):
                        step.finish()
                return result

        probed = functools.wraps(original, updated=())(watcher.guarded(call))
        probed.is_probed = True  # type: ignore[attr-defined]
        return probed

    def _probe_layer(
        self, trace: Trace, layer: Layer, run: Original, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        label, owner, earlier = label_of(layer), unwrap(layer), trace.count(id(layer))
        name = layer.name + (f", call {earlier + 1}" if earlier else "")
        callers = list(map(label_of, self._watcher.position.callers))
        caller = callers[-1] if callers else trace.activity.code

        # What no probed layer has made comes from the caller's own code.
        given = Site(f"input {earlier}", Stage.LAYER, f"input of {name}", [caller], owner=owner)
        named = {word: value for word, value in kwargs.items() if "mask" not in word}
        args, named = trace.intercept_all(given, (args, named), label)
        inputs = tf.nest.flatten((args, named))
        for tensor in inputs:
            trace.note_reader(tensor, label, callers)

        probes_before = len(trace.probes)
        result = run(*args, **(kwargs | named))

        made = Site(f"output {earlier}", Stage.LAYER, f"output of {name}", [label], owner=owner)
        made.inputs = trace.sites_of(inputs)
        made.self_contained = len(trace.probes) == probes_before
        made.masked = any(mask is not None for mask in tf.nest.flatten(kwargs.get("mask")))
        # A layer that hands its input on may act on the other side, and so may another last layer.
        is_the_result = not callers and self._watcher.side.request.may_work_otherwise
        result = trace.intercept_all(
            made, result, caller, again=made.self_contained or is_the_result
        )
        for tensor in tf.nest.flatten(result):
            if getattr(layer, "activity_regularizer", None) is not None:
                trace.note_reader(tensor, label)
            if not callers:
                trace.note_reader(tensor, LOSS)
        if not self._watcher.side.leads:
            trace.layer_calls.note(layer, args, named, result)
        return result

    def _add_weight(self, original: Original, layer: Layer, *args: Any, **kwargs: Any) -> Weight:
        with self._watcher.muted():
            weight = original(layer, *args, **kwargs)
            given = probing.initializer_argument(args, kwargs)
            if given is not None:
                self._watcher.state.initializers.note(weight, given)
        return weight

    def _make_metric(self, original: Original, metric: Any, *args: Any, **kwargs: Any) -> None:
        original(metric, *args, **kwargs)
        outside = (f for f in frames.stack() if f.f_code.co_name != "__init__")
        if self._watcher.follows and not frames.is_called_by_keras(outside):
            self._watcher.metrics[next(self._metric_numbers)] = metric

    def _draw_seed(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        watcher, position = self._watcher, self._watcher.position
        in_pipeline = any(map(execution.is_side_graph, execution.enclosing_graphs()))
        is_in_a_step = position.callers or watcher.stepping or execution.is_tracing()
        if not (position.is_muted or calls.is_managed_call()) and (in_pipeline or not is_in_a_step):
            watcher.keras_has_drawn = True
        return original(*args, **kwargs)

    def _outermost_trace(self, may_begin: bool = False) -> Trace | None:
        """A loss or a tape inside a layer is a part of that layer."""
        watcher = self._watcher
        if not watcher.follows or watcher.position.callers:
            return None
        if tf.executing_eagerly() and not (watcher.stepping or watcher.eager or may_begin):
            return None if frames.is_called_by_keras() else watcher.trace()
        return watcher.trace(may_begin)

    def _compute_loss(self, original: Original, model: Layer, *args: Any, **kwargs: Any) -> Any:
        trace = self._outermost_trace()
        total = original(model, *args, **kwargs)
        if trace and trace.is_current() and is_plain(total):
            penalties = self._probe_penalties(trace, [unwrap(model)], total)
            key, label = f"compiled loss {trace.count('compiled loss')}", _loss_label(model.loss)
            trace.exchange(Site(key, Stage.LOSS, label, [LOSS]), total - penalties)
        return total

    def _call_loss(self, original: Original, loss: Any, *args: Any, **kwargs: Any) -> Any:
        trace = None if frames.is_called_by_keras() else self._outermost_trace()
        if trace is None or not trace.is_current():
            return original(loss, *args, **kwargs)
        key, label, code = (
            f"loss call {trace.count('loss call')}",
            _loss_label(loss),
            trace.activity.code,
        )
        given = Site(f"{key} input", Stage.LAYER, f"input of the {label}", [code])
        args, kwargs = trace.intercept_all(given, (args, kwargs), LOSS)
        trace.loss_calls.append((loss, trace.sites_of(args[:2])))
        with self._watcher.muted():
            result = original(loss, *args, **kwargs)
        return trace.intercept(Site(key, Stage.LOSS, label, [LOSS]), result, code)

    def _probe_penalties(self, trace: Trace, roots: list[Layer], like: tf.Tensor) -> tf.Tensor:
        """Take the penalties apart, so that a regularizer is not taken for the loss."""
        call, losses = trace.count("penalties"), [each for root in roots for each in root.losses]
        total = _penalty(losses, like)
        if not losses:
            return total
        layers = self._watcher.state.pair(Touched(list(roots))).inventory.layers
        parents = {entry.facts.parent for entry in layers}
        named: list[tf.Tensor] = []
        for entry in (entry for entry in layers if entry.facts.key not in parents):
            if own := entry.layer.losses:
                label = f"penalty of {entry.layer.name}"
                site = Site(f"penalty {call}", Stage.LOSS, label, [entry.label], owner=entry.layer)
                trace.exchange(site, _penalty(own, like))
                trace.penalised.append(entry.label)
                named += own
        # It is exactly zero where nothing else is added, and not what a subtraction leaves.
        rest = total - _penalty(named, like) if len(named) < len(losses) else tf.zeros_like(total)
        makers = list(map(label_of, roots[:1]))
        trace.penalised += makers
        trace.exchange(
            Site(f"penalties {call}", Stage.LOSS, "sum of other penalties", makers), rest
        )
        return total

    def _enter_tape(self, original: Original, tape: tf.GradientTape) -> Any:
        watcher = self._watcher
        is_followed = tf.executing_eagerly() and (
            watcher.stepping or not frames.is_called_by_keras()
        )
        if is_followed and self._outermost_trace(may_begin=True) and watcher.eager:
            watcher.eager.has_tape = True
        return original(tape)

    def _take_gradient(
        self, original: Original, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Whatever a step differentiates is its loss, however it was computed."""
        if (trace := self._outermost_trace()) is None:
            return original(tape, target, sources, *args, **kwargs)
        variables = list(filter(probing.is_variable, tf.nest.flatten(sources)))
        trace.touched.add(Touched(differentiated=variables))
        losses = list(filter(is_plain, tf.nest.flatten(target))) if trace.is_current() else []
        if losses and not trace.count("gradient") and not trace.count("penalties"):
            with suppress(TypeError, ValueError):  # Some may be left from another graph.
                self._probe_penalties(trace, trace.touched.roots, losses[0])
        for loss in losses:
            earlier = trace.count("loss")
            label = f"loss {earlier + 1} of the step" if earlier else "loss"
            site = Site(f"loss {earlier}", Stage.LOSS, label, [LOSS], trace.penalised)
            trace.exchange(replace(site, is_differentiated=True), loss)
        step = self._watcher.eager if trace.graph is None else None
        if step:
            step.watch(variables)
        gradients = original(tape, target, sources, *args, **kwargs)
        if step and not graphs.tape_is_recording():
            step.has_gradients = True
        return gradients

    def _apply_gradients(
        self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        watcher, trace = self._watcher, self._outermost_trace()
        inner = (
            (getattr(each, "inner_optimizer", None) for each in trace.touched.optimizers)
            if trace
            else ()
        )
        if trace is None or any(each is optimizer for each in inner):
            return original(optimizer, *args, **kwargs)
        trace.touched.add(Touched(optimizers=[optimizer]))
        if trace.graph is None and watcher.eager:
            watcher.eager.watch(models.variables_of_optimizers([optimizer]).values())
            watcher.eager.has_gradients = True
        apply, weights = functools.partial(original, optimizer), []

        def probe(gradient: Any, weight: Weight) -> Any:
            weights.append(weight)
            return _probe_gradient(trace, gradient, weight)

        with watcher.muted():
            result = probing.intercept_gradients(optimizer, apply, probe)(*args, **kwargs)
        trace.touched.add(Touched(differentiated=weights))
        return result


def _probe_gradient(trace: Trace, gradient: Any, weight: Weight) -> Any:
    if not trace.is_current():
        return gradient
    variable = backing_variable(weight)
    site = Site(f"gradient {trace.count(id(variable))}", Stage.GRADIENT, "", owner=weight)
    site.of_weight, site.sparse = True, isinstance(gradient, tf.IndexedSlices)
    if gradient is None:
        trace.without_gradient.add(id(variable))
        trace.exchange(site, tf.zeros(variable.shape, variable.dtype))
        return None
    if site.sparse:
        return trace.exchange_slices(site, gradient, variable.shape)
    return trace.exchange(site, tf.ensure_shape(gradient, variable.shape))


def _penalty(losses: list[Any], like: tf.Tensor) -> tf.Tensor:
    terms = [tf.reduce_sum(tf.cast(loss, like.dtype)) for loss in losses if is_plain(loss)]
    return sum(terms, tf.zeros((), like.dtype))


def _loss_label(given: Any) -> str:
    losses = [loss for loss in tf.nest.flatten(given) if loss is not None]
    names = (
        loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        for loss in losses
    )
    return f"loss ({', '.join(dict.fromkeys(names))})" if losses else "loss"
