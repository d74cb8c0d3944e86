"""Keeps the follower's variables equal to the leader's, and notes where they had come apart."""

import json
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf
from boltons.cacheutils import LRU

from gpu_matrix.cell import seeds
from gpu_matrix.cell.inventory import PROGRAM, Inventory, VariableEntry, trained_weights
from gpu_matrix.cell.pairing import LayerFacts, VariableFacts, read_facts
from gpu_matrix.cell.replay import initial
from gpu_matrix.cell.replay.channel import Message
from gpu_matrix.cell.replay.observations import Pair
from gpu_matrix.cell.replay.side import Call, Side
from gpu_matrix.cell.replay.sites import Site, Stage
from gpu_matrix.cell.replay.snapshot import Snapshot, for_the_replicas
from multi_gpu.compat import models
from multi_gpu.compat.types import Layer, Optimizer, Weight

_CACHED_INVENTORIES = 8


@dataclass
class Touched:
    """What a step or a callback has to do with."""

    roots: list[Layer] = field(default_factory=list)  # the outermost layers
    optimizers: list[Optimizer] = field(default_factory=list)
    differentiated: list[Weight] = field(default_factory=list)
    _inside: set[int] = field(default_factory=set)

    def add_layer(self, layer: Layer) -> None:
        if id(layer) not in self._inside:  # It may have been made since the last look.
            self._inside = {id(each) for root in self.roots for each in models.all_layers(root)}
        if id(layer) not in self._inside:
            self.roots.append(layer)
            self._inside.update(map(id, models.all_layers(layer)))

    def add(self, other: "Touched") -> None:
        for layer in other.roots:
            self.add_layer(layer)
        self.optimizers = _distinct([*self.optimizers, *other.optimizers])
        self.differentiated = _distinct([*self.differentiated, *other.differentiated])

    @property
    def signature(self) -> tuple[object, ...]:
        """It changes whenever an inventory of these would."""
        roots = (
            (
                id(r),
                len(models.all_layers(r)),
                len(models.weights_so_far(r)),
                len(trained_weights(r)),
            )
            for r in self.roots
        )
        counts = ((id(o), len(models.variables_of_optimizers([o]))) for o in self.optimizers)
        return (*roots, *counts, *map(id, self.differentiated))


@dataclass
class Paired:
    """An inventory with the leader's keys."""

    inventory: Inventory
    facts: str  # the leader's layers and variables, as JSON
    their_layers: Sequence[LayerFacts] = ()
    their_variables: Sequence[VariableFacts] = ()

    @cached_property
    def frozen_there(self) -> set[str]:
        return {facts.key for facts in self.their_variables if not facts.trainable}

    @cached_property
    def slot_groups(self) -> set[str]:
        return {entry.facts.group for entry in self.inventory.slots}


class State:
    """Both sides remember each variable's last agreed value, so only changes are sent."""

    def __init__(self, side: Side) -> None:
        self.initializers = initial.Initializers()
        self._side = side
        self._agreed: dict[int, np.ndarray] = {}
        self._inventories: LRU = LRU(_CACHED_INVENTORIES)

    def pair(self, touched: Touched, facts: str | None = None) -> Paired:
        """The follower passes the leader's `facts`."""
        key = touched.signature, facts
        if key not in self._inventories:
            layers, variables = read_facts(*json.loads(facts)) if facts else (None, [])
            own = Inventory(
                list(touched.roots), layers, variables, touched.optimizers, touched.differentiated
            )
            listed = own.layers, own.variables.values()
            facts = facts or json.dumps([[asdict(e.facts) for e in each] for each in listed])
            self._inventories[key] = Paired(own, facts, layers or (), variables)
        return self._inventories[key]

    def agree(self, call: Call, touched: Touched, maker: str, is_loaded: bool = False) -> None:
        """The event after `maker`, such as a callback, may have changed variables."""
        side = self._side
        paired = self.pair(touched) if side.leads else None
        header = side.event("has changed variables", **self.describe(paired) if paired else {})
        paired = paired or self.pair(touched, header["facts"])
        self.agree_on(call, paired.inventory, Snapshot(), header, maker, is_loaded)

    def describe(self, paired: Paired, sends_all: bool = False) -> Message:
        """The leader's facts for `agree_on`."""
        entries = paired.inventory.weights
        return {
            "facts": paired.facts,
            "draws": self.initializers.digest,
            "sends_all": sends_all,
            "has_new": sends_all or any(id(e.variable) not in self._agreed for e in entries),
        }

    def agree_on(
        self,
        call: Call,
        inventory: Inventory,
        snapshot: Snapshot,
        header: Message,
        maker: str,
        is_loaded: bool = False,
    ) -> bool:
        """Put the leader's values into `snapshot`, and say whether that changed any."""
        side, initializers = self._side, self.initializers
        drew_alike = header["draws"] == initializers.digest
        drawn: list[tuple[VariableEntry, Pair]] = []
        changed = False
        differing = self.exchange(inventory, snapshot, header["sends_all"], with_new_slots=False)
        for entry, theirs, ours, is_new in differing:
            changed = True
            a, b = map(initial.first_entries, (theirs, ours))
            is_weight = entry.variable.dtype.is_floating and not entry.facts.by_name_only
            if is_weight and not is_loaded and a.shape == b.shape:
                if is_new and not (drew_alike and initializers.has_set(entry.variable, a, b)):
                    if not initial.only_rounds(a, b):
                        drawn.append((entry, Pair(initializers.site(entry), 0, a, b)))
                    continue
                # A program may put back initial weights that it has kept, or draw new ones.
                is_drawn = not (
                    initial.only_rounds(a, b) or initial.differ_by_more_than_a_stream(a, b)
                )
                if maker == PROGRAM and is_drawn and not drew_alike:
                    pair = Pair(_site(entry, maker), 0, a, b)
                    initial.judge(pair, None, None, None, call.observations)
                    continue
            blamed = entry.facts.maker if is_new and not is_loaded else maker
            call.observations.compare(Pair(_site(entry, blamed), 0, theirs, ours))
        if header["has_new"]:
            self._compare_draws(call, inventory, drawn)
        else:
            for _, pair in drawn:
                initial.judge(pair, None, None, None, call.observations)
        side.keep_host_informed(call)
        return changed

    def exchange(
        self,
        inventory: Inventory,
        snapshot: Snapshot,
        sends_all: bool,
        with_new_slots: bool,
        is_known: bool = False,
    ) -> Iterator[tuple[VariableEntry, np.ndarray, np.ndarray, bool]]:
        """The follower gets each variable that differed, both values, and whether it is new.

        An optimizer's first state is part of its rule, so each side starts from its own. With
        `is_known`, the leader's values have been received already.
        """
        slots = {id(entry) for entry in inventory.slots if not entry.facts.by_name_only}
        entries = {
            key: entry
            for key, entry in inventory.variables.items()
            if with_new_slots or id(entry) not in slots or id(entry.variable) in self._agreed
        }
        if self._side.leads:
            self._side.channel.send_arrays(self._changes(entries, snapshot, sends_all))
            return
        for key, theirs in self._their_values(entries, is_known):
            entry = entries[key]
            ours, is_new = snapshot.value(entry.variable), id(entry.variable) not in self._agreed
            theirs = for_the_replicas(entry.variable, theirs, ours)
            if not _is_equal(theirs, ours):
                yield entry, theirs, ours, is_new
                if theirs.size == ours.size:
                    snapshot.put(entry.variable, theirs)
            self._remember(entry.variable, snapshot.value(entry.variable))

    def _changes(
        self, entries: dict[str, VariableEntry], snapshot: Snapshot, sends_all: bool
    ) -> Iterator[tuple[str, np.ndarray]]:
        for key, entry in entries.items():
            value, agreed = snapshot.value(entry.variable), self._agreed.get(id(entry.variable))
            self._remember(entry.variable, value)
            if sends_all or agreed is None or not _is_equal(agreed, value):
                yield key, value

    def _their_values(
        self, entries: dict[str, VariableEntry], is_known: bool
    ) -> Iterator[tuple[str, np.ndarray]]:
        """What the leader does not send still has its agreed value."""
        unsent = dict(entries)
        for key, value in () if is_known else self._side.channel.receive_arrays():
            if unsent.pop(key, None):
                yield key, value
        for key, entry in unsent.items():
            if (agreed := self._agreed.get(id(entry.variable))) is not None:
                yield key, agreed

    def _remember(self, variable: tf.Variable, value: np.ndarray) -> None:
        if id(variable) not in self._agreed:
            weakref.finalize(variable, self._agreed.pop, id(variable), None)
        self._agreed[id(variable)] = value

    def _compare_draws(
        self, call: Call, inventory: Inventory, drawn: Sequence[tuple[VariableEntry, Pair]]
    ) -> None:
        side = self._side
        keys = side.answer(keys=[entry.facts.key for entry, _ in drawn])["keys"]
        if not keys:
            return
        with seeds.preserved():
            ours = self.initializers.draw([inventory.variables[key].variable for key in keys])
        theirs = side.event("draws initial weights", draws=ours)["draws"]
        for (entry, pair), a, b in zip(drawn, theirs, ours, strict=False):
            initial.judge(pair, a, b, self.initializers.of(entry.variable), call.observations)


def _site(entry: VariableEntry, maker: str) -> Site:
    label = entry.facts.label.replace("learning_rate", "learning rate")
    if maker.startswith("callback ") and not entry.facts.by_name_only:
        label = "course of the weights"
    return Site(f"{label} after {maker}", Stage.FIT, label, [maker])


def _is_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.may_share_memory(a, b) or np.array_equal(a, b)


def _distinct(things: list[Any]) -> list[Any]:
    return list({id(each): each for each in things}.values())
