"""Placing probes around a model's layers, its losses and its optimizers."""

import functools
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any
from unittest import mock

import tensorflow as tf

from multi_gpu.compat import probing
from multi_gpu_bench.cell.inventory import Inventory, LayerEntry
from multi_gpu_bench.replay.probes import Trace, current_graph, is_plain
from multi_gpu_bench.replay.sites import LOSS, TRAIN_STEP, Site, Stage, Values


class Hooks:
    """Alters the model for good. Outside `train_step` the model behaves as it did."""

    def __init__(self, inventory: Inventory, wanted: Container[str] | None) -> None:
        self.last_trace: Trace | None = None
        self.offers: Values = {}
        self._inventory = inventory
        self._wanted = wanted
        self._trace: Trace | None = None
        self._callers: list[str] = []
        for entry in inventory.layers:
            _set(entry.layer, "call", self._probed_call(entry))
        for key, (_, optimizer) in inventory.optimizers.items():
            probe = functools.partial(self._probe_gradient, key)
            _set(optimizer, probing.APPLY_METHOD, probing.intercept_gradients(optimizer, probe))
        self._hook_train_step(inventory.layers[0].layer)

    def _hook_train_step(self, model: Any) -> None:
        original = model.train_step
        vars(model).pop("train_step", None)
        take_gradient = tf.GradientTape.gradient

        @probing.transparent_to_autograph
        def gradient(tape: tf.GradientTape, target: Any, *args: Any, **kwargs: Any) -> Any:
            self._probe_loss(target)
            return take_gradient(tape, target, *args, **kwargs)

        @probing.transparent_to_autograph
        def train_step(_: Any, data: Any) -> Any:
            self._trace = self.last_trace = Trace(current_graph(), self.offers, self._wanted)
            self._callers = []
            try:
                # Whatever a step differentiates is its loss, however it was computed.
                with mock.patch.object(tf.GradientTape, "gradient", gradient):
                    return probing.as_keras_would_call(original)(data)
            finally:
                self._trace = None

        # On the class, because a wrapped model shares this one's attributes but not its step.
        kind: Any = type(model)
        members = {"train_step": train_step, "__module__": kind.__module__}
        _set(model, "__class__", type(kind)(kind.__name__, (kind,), members))

    def _probed_call(self, entry: LayerEntry) -> Callable[..., Any]:
        original = entry.layer.call

        @probing.transparent_to_autograph
        @functools.wraps(original, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            trace = self._trace
            if trace is None or not trace.is_current():
                return probing.as_keras_would_call(original)(*args, **kwargs)
            earlier = trace.count(entry.facts.key)
            key = f"{entry.facts.key} call {earlier}"
            name = entry.layer.name + (f", call {earlier + 1}" if earlier else "")
            caller = self._callers[-1] if self._callers else TRAIN_STEP

            # What no probed layer has made comes from the caller's own code.
            inputs = Site(f"{key} input", Stage.LAYER, f"input of {name}", [caller])
            named = {word: value for word, value in kwargs.items() if "mask" not in word}
            args, named = _intercept_all(trace, inputs, (args, named), entry.label)
            for tensor in tf.nest.flatten((args, named)):
                trace.note_reader(tensor, entry.label, self._callers)

            probes_before = len(trace.probes)
            self._callers.append(entry.label)
            try:
                result = probing.as_keras_would_call(original)(*args, **(kwargs | named))
            finally:
                self._callers.pop()

            outputs = Site(f"{key} output", Stage.LAYER, f"output of {name}", [entry.label])
            outputs.self_contained = len(trace.probes) == probes_before
            result = _intercept_all(trace, outputs, result, caller)
            if not self._callers:
                for tensor in tf.nest.flatten(result):
                    trace.note_reader(tensor, LOSS)
            return result

        return call

    def _probe_loss(self, target: Any) -> None:
        trace = self._trace
        if trace is None or not trace.is_current() or self._callers:
            return
        for loss in tf.nest.flatten(target):
            earlier = trace.count("loss")
            label = f"loss {earlier + 1} of the step" if earlier else "loss"
            trace.exchange(Site(f"loss {earlier}", Stage.LOSS, label, [LOSS]), loss)

    def _probe_gradient(self, optimizer_key: str, gradient: Any, weight: Any) -> Any:
        trace, entry = self._trace, self._inventory.weight(weight)
        if trace is None or entry is None or not trace.is_current():
            return gradient
        facts, shape = entry.facts, entry.variable.shape
        key = f"{facts.key} gradient in {optimizer_key}"
        site = Site(
            f"{key} {trace.count(key)}",
            Stage.GRADIENT,
            f"gradient of {facts.label}",
            [facts.maker],
            sparse=isinstance(gradient, tf.IndexedSlices),
            of_weight=True,
        )
        if gradient is None:
            trace.without_gradient.add(facts.key)
            trace.exchange(site, tf.zeros(shape, entry.variable.dtype))
            return None
        if site.sparse:
            return trace.exchange_slices(site, gradient, shape)
        return trace.exchange(site, tf.ensure_shape(gradient, shape))


def _intercept_all(trace: Trace, site: Site, structure: Any, scope: str) -> Any:
    """Probe each tensor in `structure` that is not the result of a probe already."""
    leaves = tf.nest.flatten(structure)
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, tf.Tensor)}
    replaced = {}
    for position, (identity, tensor) in enumerate(tensors.items()):
        # The following cell probes wherever the recording cell did.
        if is_plain(tensor) and not (trace.wanted is None and trace.has_probed(tensor)):
            label = site.label + (f" [{position}]" if len(tensors) > 1 else "")
            one = replace(site, key=f"{site.key} {position}", label=label)
            replaced[identity] = trace.intercept(one, tensor, scope)
    if not replaced:
        return structure
    return tf.nest.pack_sequence_as(structure, [replaced.get(id(leaf), leaf) for leaf in leaves])


def _set(target: Any, attribute: str, value: Any) -> None:
    """Set an attribute behind the back of Keras's tracking."""
    object.__setattr__(target, attribute, value)
