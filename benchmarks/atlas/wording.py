"""Says what a finding means to a user of Keras, with no name from inside a test model."""

import re
from typing import NamedTuple

from gpu_matrix.check import known_changes

_BY_STAGE = {
    "layer output": "Its output differs",
    "gradient": "Its gradient differs",
    "update": "It updates the weights differently",
    "initial weights": "It gives other initial weights",
    "fit": "It follows another learning rate",
}
_STATE = {
    "iterations": "It counts its steps differently",
    "model_variables_moving_average": "Its moving average of the weights differs",
}
# A reproducer keeps little that it does not need, so these parts of its source are conditions.
_CONDITIONS = {
    "Masking(": "with masked inputs",
    "trainable=False": "when it is frozen",
    "Embedding(": "with an embedding's sparse gradient",
    "use_ema=True": "with `use_ema`",
    "LossScaleOptimizer(": "under loss scaling",
    "activity_regularizer=": "with an `activity_regularizer`",
}


class Part(NamedTuple):
    """One of Keras's own parts, such as the layer Dense."""

    kind: str
    name: str


def part_of(change, stock):
    """It is None for anything else, such as a test model's own layer or its data."""
    if not change.cause:
        return None
    if change.source == "the loss":
        named = re.search(r"loss \((.*?)\)", change.cause.site)
        return Part("loss", named[1] if named else "compiled loss")
    if change.source.startswith("initializer "):
        return Part("initializer", change.source.split()[1])
    names = [name for name in re.findall(r"\((\w+)\)", change.source) if name in stock]
    if change.reproducer:  # It settles which of several parts is meant.
        names = [n for n in names if f".{n}(" in change.reproducer.source] or names
    kind = "layer" if change.source.startswith("layer ") else "optimizer"
    return Part(kind, " or ".join(dict.fromkeys(names))) if names else None


def entry_of(change, stock):
    """The part and the aspect under which the page lists a change, if it does."""
    part = part_of(change, stock)
    return part and (part, aspect_of(part, change.cause))


def aspect_of(part, cause):
    return known_changes.aspect_of(part.kind == "layer", cause)


def sentence(part, cause, reproducer):
    detail = cause.detail or ""
    if part.kind == "initializer":
        layer = re.search(r"layer = keras\.layers\.(\w+)", reproducer)
        return _BY_STAGE["initial weights"] + (f" in `{layer[1]}`." if layer else ".")
    if "shapes" in detail:
        what = f"Its {aspect_of(part, cause)} has another shape"
    elif "distribution" in detail:
        what = f"Its random {aspect_of(part, cause)} follows another distribution"
    elif cause.stage == "loss":
        what = "Its value differs" if part.kind == "loss" else "It adds another penalty to the loss"
    elif cause.stage == "state":
        name = _variable(cause)
        what = _STATE.get(name, f"Its `{name}` changes differently in training")
    else:
        what = _BY_STAGE.get(cause.stage, f"Its {cause.stage} differs")
    inference = ["at inference"] if cause.site.endswith((" in evaluate", " in predict")) else []
    conditions = [*inference, *(text for mark, text in _CONDITIONS.items() if mark in reproducer)]
    return f"{what} {' and '.join(conditions)}".strip() + "."


def size_of(cause):
    """The largest difference as a share of the largest value, where both are plain numbers."""
    if cause.difference is None or not cause.scale or "distribution" in (cause.detail or ""):
        return ""
    return f"{100 * cause.difference / cause.scale:.3g}%"


def change_in_a_loop(change, call):
    """What Keras's `call` itself does differently. It is None if the test model may be at fault."""
    if change.kind == "crash":
        return "Training that ran before crashes."
    if change.source in ("fit", "evaluate") and change.cause:
        is_a_count = change.cause.site.startswith("number of values")
        return f"`{change.source}` returns {'another number of' if is_a_count else 'other'} values."
    if not change.source.startswith("metric "):
        return None
    name = change.source.removeprefix("metric ")
    what = "the loss of an output" if name.endswith("_loss") else f"`{name}`"
    reporter = "A metric" if call == "own code" else f"`{call}`"
    return f"{reporter} reports another value for {what}."


def _variable(cause):
    return cause.site.partition(" of ")[0].rpartition("/")[2]
