"""A model's layers, weights and optimizer state, under keys that both cells share."""

import hashlib
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from gpu_matrix.cell.pairing import LayerFacts, VariableFacts, pair_trees, pair_variables
from multi_gpu.compat import KERAS_3, backing_variable, keras, models, probing
from multi_gpu.compat.types import Layer, Optimizer, Weight

ROOT = "model"

PROGRAM = "the program"  # It is named as the cause where no layer is.
UNPAIRED = "+"  # It starts the key of a layer or variable that only the follower has.

_FIRST_CALLS: "weakref.WeakKeyDictionary[Layer, int]" = weakref.WeakKeyDictionary()
_CALL_NUMBERS = itertools.count()


@dataclass(frozen=True)
class LayerEntry:
    facts: LayerFacts
    layer: Any
    label: str
    depth: int


@dataclass(frozen=True)
class VariableEntry:
    facts: VariableFacts
    variable: tf.Variable


class Inventory:
    """Given the other side's layers and variables, it takes their keys for its own."""

    def __init__(
        self,
        roots: Sequence[Layer],
        their_layers: Sequence[LayerFacts] | None = None,
        their_variables: Sequence[VariableFacts] = (),
        optimizers: Sequence[Optimizer] = (),
        loose: Sequence[Weight] = (),
    ) -> None:
        """`roots` are the outermost layers. `loose` has trained variables, in a layer or not."""
        self._their_variables = their_variables
        self._mark = "" if their_layers is None else UNPAIRED
        self._roots = roots
        seen = set(map(id, roots))
        self.layers: list[LayerEntry] = []
        for number, root in enumerate(roots):
            key = f"{ROOT} {number}" if number else ROOT
            self._add_layer(_layer_entry(root, key, None, ""), seen)
        keys = pair_trees([entry.facts for entry in self.layers], their_layers or ())
        for at, entry in enumerate(self.layers):
            key, parent = (keys.get(each, each) for each in (entry.facts.key, entry.facts.parent))
            self.layers[at] = replace(entry, facts=replace(entry.facts, key=key, parent=parent))
        self._layer_keys = {id(entry.layer): entry.facts.key for entry in self.layers}
        self._keras_weights: list[Weight] = []
        self.weights = self._adopt_keys([*self._find_weights(), *self._find_loose(loose)])
        self._weights_by_id = {id(entry.variable): entry for entry in self.weights}
        self.optimizers = self._name_optimizers(optimizers)
        self.slots = self._adopt_keys(list(self._find_slots()))
        self.variables = {entry.facts.key: entry for entry in self.weights + self.slots}

    def layer_key(self, layer: Layer) -> str | None:
        return self._layer_keys.get(id(layer))

    def weight(self, variable: Weight) -> VariableEntry | None:
        return self._weights_by_id.get(id(backing_variable(variable)))

    def _find_slots(self) -> Iterator[VariableEntry]:
        numbers = itertools.count()
        for key, (label, optimizer) in self.optimizers.items():
            for role, weight, slot in probing.optimizer_state(optimizer, self._keras_weights):
                served = self.weight(weight) if weight is not None else None
                variable = backing_variable(slot)
                facts = VariableFacts(
                    key=f"{self._mark}slot {next(numbers)}",
                    group=f"{key} for {served.facts.key}" if served else key,
                    name=role,
                    shape=tuple(variable.shape),
                    label=f"{role} of {served.facts.label}" if served else role,
                    maker=label,
                    by_name_only=served is None,
                )
                yield VariableEntry(facts, variable)

    def _add_layer(self, entry: LayerEntry, seen: set[int]) -> None:
        self.layers.append(entry)
        layer = entry.layer
        # The layers inside one of Keras's own change with the release, so they are skipped.
        if probing.is_stock(layer) and not isinstance(layer, keras.Model):
            return
        inside = [child for child in probing.sublayers(layer) if id(child) not in seen]
        seen.update(map(id, inside))
        attributes = {}
        if not probing.is_stock(layer):
            inside.sort(key=lambda child: _FIRST_CALLS.get(child, math.inf))
            attributes = {id(value): name for name, value in vars(layer).items()}
        for position, child in enumerate(inside):
            key = f"{self._mark}{entry.facts.key}/{position}"
            self._add_layer(_layer_entry(child, key, entry, attributes.get(id(child), "")), seen)

    def _find_weights(self) -> Iterator[VariableEntry]:
        metrics = (metric for root in self._roots for metric in root.metrics)
        seen = {id(backing_variable(v)) for metric in metrics for v in metric.variables}
        seen |= {
            id(backing_variable(v)) for each in self.layers for v in probing.tallies(each.layer)
        }
        # Keras 2 leaves the weights of a frozen layer, and recurrent state, marked as trainable.
        trained = {id(backing_variable(w)) for root in self._roots for w in trained_weights(root)}
        # A weight belongs to the innermost layer that has it.
        for entry in sorted(self.layers, key=lambda entry: -entry.depth):
            states = probing.recurrent_states(entry.layer)
            named = [(state, "state") for state in states]
            named += [(w, probing.variable_path(w)) for w in models.weights_so_far(entry.layer)]
            for weight, path in named:
                variable = backing_variable(weight)
                if id(variable) in seen or not variable.dtype.is_numeric:
                    continue
                seen.add(id(variable))
                self._keras_weights.append(weight)
                name = path.rpartition(f"{entry.layer.name}/")[2]
                facts = VariableFacts(
                    key=f"{self._mark}weight {len(self._keras_weights)}",
                    group=entry.facts.key,
                    name=name,
                    shape=tuple(variable.shape),
                    label=f"{entry.layer.name}/{name}",
                    maker=entry.label,
                    trainable=id(variable) in trained
                    and not any(weight is state for state in states),
                )
                yield VariableEntry(facts, variable)

    def _find_loose(self, loose: Sequence[Weight]) -> Iterator[VariableEntry]:
        held = {id(backing_variable(weight)) for weight in self._keras_weights}
        for weight in (each for each in loose if id(backing_variable(each)) not in held):
            self._keras_weights.append(weight)
            variable, name = backing_variable(weight), probing.variable_path(weight)
            key, shape = f"{self._mark}weight {len(self._keras_weights)}", tuple(variable.shape)
            yield VariableEntry(VariableFacts(key, "", name, shape, name, PROGRAM, True), variable)

    def _name_optimizers(self, optimizers: Sequence[Optimizer]) -> dict[str, tuple[str, Optimizer]]:
        """An optimizer that a model holds, as a GAN does, is named after its attribute."""
        names: dict[int, str] = {}
        for entry in self.layers if optimizers else ():
            for name, optimizer in models.held_optimizers(entry.layer):
                names.setdefault(id(optimizer), f"{entry.facts.key}.{name}")
        named = {}
        for number, optimizer in enumerate(optimizers, start=1):
            key = names.get(id(optimizer), f".optimizer {number}" if number > 1 else ".optimizer")
            named[key] = f"{key.partition('.')[2]} ({_algorithm(optimizer)})", optimizer
        return named

    def _adopt_keys(self, entries: list[VariableEntry]) -> list[VariableEntry]:
        theirs = self._their_variables
        for ours, other in pair_variables([entry.facts for entry in entries], theirs).items():
            facts = replace(entries[ours].facts, key=theirs[other].key)
            entries[ours] = replace(entries[ours], facts=facts)
        return entries


def label_of(layer: Layer) -> str:
    kind = "model" if isinstance(layer, keras.Model) else "layer"
    return f"{kind} {layer.name} ({type(layer).__name__})"


def trained_weights(layer: Layer) -> list[Weight]:
    try:
        return list(layer.trainable_weights)
    except ValueError:  # Keras 2 refuses to list them before a model is built.
        return []


def note_call(layer: Layer) -> None:
    """Code can make its layers in any order, but the order of their calls is the model's."""
    if layer not in _FIRST_CALLS:
        _FIRST_CALLS[layer] = next(_CALL_NUMBERS)


def _layer_entry(layer: Layer, key: str, parent: LayerEntry | None, attribute: str) -> LayerEntry:
    shapes = tuple(sorted(tuple(weight.shape) for weight in trained_weights(layer)))
    config = {}
    if probing.is_stock(layer) and not isinstance(layer, keras.Model):
        with suppress(Exception):  # A function among its settings may have no name.
            config = layer.get_config()
    plain = {k: v for k, v in config.items() if k != "name" and isinstance(v, str | int | float)}
    kind = type(layer).__name__ if probing.is_stock(layer) else ""
    # Keras 2 and 3 list the layers of one model in different orders.
    settings = hashlib.sha256(repr((KERAS_3, kind, plain)).encode()).hexdigest()[:8]
    facts = LayerFacts(
        key, parent.facts.key if parent else "", layer.name, shapes, settings, attribute
    )
    return LayerEntry(facts, layer, label_of(layer), parent.depth + 1 if parent else 0)


def _algorithm(optimizer: Any) -> str:
    return type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
