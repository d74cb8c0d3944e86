"""Suggests short scripts that might show a cause with Keras and NumPy alone. The host tries them.

Only classes, their settings and the shapes of tensors are taken from the user's model.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from multi_gpu_bench.cell.inventory import Inventory
from multi_gpu_bench.check.reproducers import layers, training
from multi_gpu_bench.check.reproducers.calls import LayerCall, observe_calls
from multi_gpu_bench.check.reproducers.source import SEEDING, NotStockError, script
from multi_gpu_bench.check.subjects import Arrival
from multi_gpu_bench.replay.sites import LOSS
from multi_gpu_bench.replay.stepper import build_weights
from multi_gpu_bench.script import data

__all__ = ["SEEDING", "suggest"]

_MOST_CANDIDATES = 12


def suggest(
    arrival: Arrival, causes: Sequence[dict[str, Any]], as_tf_keras: bool
) -> list[list[str]]:
    """For each cause, the candidates from the simplest on."""
    model = arrival.call.model
    batch = arrival.batches(data.sources(arrival.call, seed=0)[0])[0]
    build_weights(model, batch)
    inventory = Inventory(model)
    sources = {maker for cause in causes for maker in cause["source"].split(" or ")}
    blamed = [each.layer for each in inventory.layers if each.label in sources]
    calls = observe_calls(model, batch, blamed)
    found = []
    for cause in causes:
        bodies: list[str] = []
        for maker in cause["source"].split(" or "):
            with suppress(NotStockError):
                bodies += _bodies(maker, cause, arrival, inventory, calls, batch)
        chosen = list(dict.fromkeys(bodies))[:_MOST_CANDIDATES]
        found.append([script(body, as_tf_keras) for body in chosen])
    return found


def _bodies(
    maker: str,
    cause: dict[str, Any],
    arrival: Arrival,
    inventory: Inventory,
    calls: Sequence[LayerCall],
    batch: Any,
) -> Iterator[str]:
    model = arrival.call.model
    for entry in (entry for entry in inventory.layers if entry.label == maker):
        for call in (call for call in calls if call.layer is entry.layer):
            yield from layers.candidates(call, cause["stage"], cause.get("detail") or "")
    for label, optimizer in inventory.optimizers.values():
        if label == maker:
            yield from training.for_optimizer(optimizer)
    if maker == LOSS or maker.startswith("metric "):
        yield from training.for_compiled(model, batch, maker)
    for weight, initializer in arrival.noted if maker.startswith("initializer ") else ():
        found = inventory.weight(weight)
        if found and cause["site"].endswith(f" {found.facts.label}"):
            with suppress(NotStockError):
                yield training.for_initializer(initializer, found.facts.shape)
            owner = next(each.layer for each in inventory.layers if each.label == found.facts.maker)
            for call in (call for call in calls if call.layer is owner):
                yield layers.initial_weights(call)
