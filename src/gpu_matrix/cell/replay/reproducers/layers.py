"""Reproducers for a layer: alone on made-up inputs, and then behind the layers that feed it."""

import inspect
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from gpu_matrix.cell.replay.layer_calls import LayerCall, Slot
from gpu_matrix.cell.replay.reproducers.outputs import CONTROL
from gpu_matrix.cell.replay.reproducers.source import NotStockError, constructor, literal
from gpu_matrix.cell.replay.sites import Stage
from multi_gpu.compat.types import Layer

_ROWS = 4
_DEEPEST = 3
_SAME_WEIGHTS = """
for weight in {owner}:
    shape = tuple(weight.shape)
    values = np.random.RandomState(1).normal(size=shape) / np.prod(shape[:-1]) ** 0.5
    weight.assign(values.astype("float32"))
"""
_ALONE = {
    Stage.LAYER: """show("output", forward({inputs}, training={training}))\n""",
    Stage.LOSS: """forward({inputs}, training={training})
print(f"penalty: {{float(sum(layer.losses)):.6g}}")
""",
    Stage.STATE: """forward({inputs}, training={training})
state = [np.ravel(weight.numpy()) for weight in layer.non_trainable_weights]
show("state after one more batch", np.sort(np.concatenate(state)))
""",
}
_DRAWS = """
draws = np.array([forward({inputs}, training=True) for _ in range(100)], "float64")
unchanged = np.isclose(draws, forward({inputs}, training=False))
print(f"over 100 calls: mean {{draws.mean():.4g}}, deviation {{draws.std(axis=0).mean():.4g}}")
print(f"share of values that training leaves as they are: {{unchanged.mean():.4g}}")
rows = unchanged.reshape(100, {rows}, -1).all(axis=2)
print(f"share of such rows: {{rows.mean():.4g}}")
apart = np.abs(np.diff(draws - draws.mean(axis=0), axis=1)).mean()
print(f"difference between the noise of two rows: {{apart:.4g}}")
"""
_PREDICTION = """
show("prediction", model.predict_on_batch([{inputs}]))
"""
_OUTPUT_IN_TRAINING = """
show("output in training", model([{inputs}], training=True))
"""
_STEP = f"""
model.compile(keras.optimizers.SGD(0.1), "mse")
predicted = model.predict_on_batch([{{inputs}}])
show("{CONTROL} prediction", predicted)
before = [weight.numpy() for weight in model.{{weights}}]
loss = model.train_on_batch([{{inputs}}], random.normal(size=predicted.shape))
"""
_LOSS = """print(f"loss: {{float(loss):.6g}}")\n"""
_CHANGES = """changes = [np.ravel(new.numpy() - old) for old, new in zip(before, model.{weights})]
show("change of the weights", np.sort(np.concatenate([[0], *changes])))
"""


def candidates(
    call: LayerCall, stage: Stage, detail: str, trains: bool, differing: Sequence[Layer]
) -> Iterator[str]:
    """Each prints the value of `stage`, and no other that could differ.

    `detail` is the finding's, and `trains` says whether its step did. The layers in `differing`
    feed no other, or their own change would pass for this one's.
    """
    for at, chain in enumerate(_chains(call, differing)):
        with suppress(NotStockError):
            # A fixed seed helps only where both sides draw the same numbers.
            built = _Chain(chain, trains, seeded="same random numbers" in detail)
            if stage in _ALONE:
                yield built.called_directly(_ALONE[stage])
            if "random" in detail and not at and call.training is not False:
                yield _Chain(chain, trains).called_directly(_DRAWS)
                yield _Chain(chain, trains).called_in_a_model(_DRAWS)
            if stage is Stage.LAYER:
                yield built.as_a_model(_OUTPUT_IN_TRAINING if trains else _PREDICTION)
                if trains and not any(map(_has_a_training_mode, chain)):
                    # These layers act alike in `predict`, for which Keras traces a graph.
                    yield built.as_a_model(_PREDICTION)
            else:
                weights = "non_trainable_weights" if stage is Stage.STATE else "trainable_weights"
                shown = _STEP + (_LOSS if stage is Stage.LOSS else _CHANGES)
                yield built.as_a_model(shown.replace("{weights}", weights), with_front=True)
                if stage is Stage.STATE:  # One side may train a weight that the other has frozen.
                    own = shown.replace("{weights}", "layers[-2].weights")
                    yield built.as_a_model(own, with_front=True)


def initial_weights(call: LayerCall) -> str:
    built = _Chain([call], trains=False)
    loop = f"""{built.definitions}
{built.calls("x", "")[-1]}
for weight in layer.weights:
    sizes.setdefault(tuple(weight.shape), []).append(np.abs(weight.numpy()).mean())"""
    return f"""{built.data}
sizes = {{}}
for _ in range(50):
{textwrap.indent(loop, "    ")}
for shape in sorted(sizes):
    print(f"mean size of the initial weights of shape {{shape}}: {{np.mean(sizes[shape]):.4g}}")
"""


def _chains(call: LayerCall, differing: Sequence[Layer]) -> Iterator[list[LayerCall]]:
    chain = [call]
    yield chain
    while len(chain) <= _DEEPEST and chain[0].slots and (maker := chain[0].slots[0].maker):
        if any(maker.layer is each for each in differing):
            return
        chain = [maker, *chain]
        yield chain


class _Chain:
    """Each layer's first input is the output of the one before. All others are made up."""

    def __init__(self, calls: list[LayerCall], trains: bool, seeded: bool = False) -> None:
        self._calls, self._trains = calls, trains
        self._layers = [*(f"before_{at}" for at in range(1, len(calls))), "layer"]
        readers = {slot: call for at, call in enumerate(calls) for slot in call.slots[bool(at) :]}
        if not readers:
            raise NotStockError
        self._inputs = {slot: f"x{at or ''}" for at, slot in enumerate(readers)}
        self.data = "\n".join(
            _made_up(name, slot, readers[slot].layer) for slot, name in self._inputs.items()
        )
        self.definitions = "\n".join(
            f"{name} = {constructor(call.layer, seeded=seeded)}"
            for name, call in zip(self._layers, calls, strict=True)
        )

    def calls(self, result: str, option: str, prefix: str = "") -> list[str]:
        names = {
            slot: f"keras.layers.Masking()({prefix}{name})" if _is_masked(slot) else prefix + name
            for slot, name in self._inputs.items()
        }
        lines = []
        for at, (name, call) in enumerate(zip(self._layers, self._calls, strict=True)):
            here = names | ({call.slots[0]: result} if at else {})
            words = [_expression(each, here) for each in call.args]
            words += [f"{key}={_expression(each, here)}" for key, each in call.kwargs.items()]
            # A layer that was told otherwise than its step must be told so here too.
            own = f"training={call.training}" if call.training is (not self._trains) else option
            arguments = ", ".join(filter(None, [*words, own]))
            lines.append(
                f"{result} = {name}({arguments}){'[0]' if call.has_several_outputs else ''}"
            )
        return lines

    def called_directly(self, observation: str) -> str:
        inputs = ", ".join(self._inputs.values())
        body = textwrap.indent("\n".join(self.calls("y", "training=training")), "    ")
        owner = " + ".join(f"{name}.trainable_weights" for name in self._layers)
        weights = f"forward({inputs}, training=False){_SAME_WEIGHTS.format(owner=owner)}"
        shown = observation.lstrip().format(inputs=inputs, rows=_ROWS, training=self._trains)
        has_weights = any(call.layer.trainable_weights for call in self._calls)
        return (
            f"{self.data}\n{self.definitions}\n\n\n"
            f"def forward({inputs}, training):\n{body}\n    return y\n\n\n"
            f"{weights if has_weights else ''}{shown}"
        )

    def called_in_a_model(self, observation: str) -> str:
        inputs = ", ".join(self._inputs.values())
        forward = (
            f"def forward({inputs}, training):\n    return model([{inputs}], training=training)"
        )
        seen = observation.format(inputs=inputs, rows=_ROWS)
        return f"{self._model(with_front=False)}\n\n{forward}\n\n{seen}"

    def as_a_model(self, observation: str, with_front: bool = False) -> str:
        return self._model(with_front) + observation.format(inputs=", ".join(self._inputs.values()))

    def _model(self, with_front: bool) -> str:
        """A trainable layer in front shows the gradient that reaches the input."""
        lines = []
        for slot, name in self._inputs.items():
            shape, dtype = (_ROWS, *slot.shape[1:]), _dtype(slot)
            lines.append(f'{name}_in = keras.Input(batch_shape={shape}, dtype="{dtype}")')
            front = f"keras.layers.Dense({shape[-1]}, use_bias=False)({name}_in)"
            is_dense = with_front and slot.dtype.is_floating and len(shape) > 1
            lines.append(f"from_{name} = {front if is_dense else f'{name}_in'}")
        placeholders = ", ".join(f"{name}_in" for name in self._inputs.values())
        lines += [
            *self.calls("y", "", "from_"),
            f"model = keras.Model([{placeholders}], keras.layers.Identity()(y))",
        ]
        # Some releases list a frozen layer's weights as trainable.
        in_front = "[weight for each in model.layers[:-2] for weight in each.trainable_weights]"
        is_frozen = not self._calls[-1].layer.trainable
        weights = _SAME_WEIGHTS.format(owner=in_front if is_frozen else "model.trainable_weights")
        return "\n".join([self.data, self.definitions, *lines]) + weights


def _has_a_training_mode(call: LayerCall) -> bool:
    return "training" in inspect.signature(type(call.layer).call).parameters


def _is_masked(slot: Slot) -> bool:
    return slot.masked and slot.dtype.is_floating and len(slot.shape) > 2


def _dtype(slot: Slot) -> str:
    return "float32" if slot.dtype.is_floating else slot.dtype.name


def _made_up(name: str, slot: Slot, reader: Any) -> str:
    shape = (_ROWS, *slot.shape[1:])
    if slot.dtype == tf.string:
        return f'{name} = random.choice(["a", "b", "c", "d"], size={shape}).astype(object)'
    if slot.dtype.is_floating:
        is_image = "preprocessing" in type(reader).__module__ and len(shape) > 3
        low, high = getattr(reader, "value_range", None) or (0, 255)
        values = f"uniform({literal(low)}, {literal(high)}, " if is_image else "normal("
    else:
        limit = getattr(reader, "input_dim", None) or getattr(reader, "num_tokens", None) or 4
        values = f"randint({2 if slot.dtype.is_bool else min(limit, 8)}, "
    line = f'{name} = random.{values}size={shape}).astype("{_dtype(slot)}")'
    if _is_masked(slot) or (getattr(reader, "mask_zero", False) and len(shape) > 1):
        line += f"\n{name}[::2, {((shape[1] or 2) + 1) // 2}:] = 0  # padding"
    return line


def _expression(value: Any, names: dict[Slot, str]) -> str:
    if isinstance(value, Slot):
        return names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_expression(each, names) for each in value)}]"
    return literal(value)
