"""How a step calls each of Keras's own layers: the shapes, the options, and which layer fed it."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from multi_gpu.compat import keras, probing, scripts
from multi_gpu.compat.types import Layer, Nest

_ANY_SIZE = 8  # for a size that the graph leaves open


@dataclass(frozen=True, eq=False)
class Slot:
    """Stands for a tensor. One that is passed twice has one slot."""

    shape: tuple[int, ...]
    dtype: tf.DType
    masked: bool
    maker: "LayerCall | None"


@dataclass(frozen=True, eq=False)
class LayerCall:
    layer: Layer
    args: Nest
    kwargs: dict[str, Any]
    training: bool | None  # It is None if the layer was not told.
    has_several_outputs: bool

    @property
    def slots(self) -> list[Slot]:
        leaves = tf.nest.flatten((self.args, self.kwargs))
        return list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Slot)))


class LayerCalls(list[LayerCall]):
    def __init__(self) -> None:
        # Holding each output keeps its id from reuse.
        self._makers: dict[int, tuple[object, LayerCall]] = {}

    def note(self, layer: Layer, args: Nest, kwargs: dict[str, Any], outputs: Nest) -> None:
        if not probing.is_stock(layer) or isinstance(layer, keras.Model):
            return
        slots: dict[int, Slot] = {}

        def slot_for(leaf: Any) -> Any:
            if not isinstance(leaf, tf.Tensor) or leaf.shape.rank is None:
                return leaf
            shape = tuple(size or _ANY_SIZE for size in leaf.shape)
            maker = self._makers.get(id(leaf), (None, None))[1]
            # Keras 3.0 has made integers of this layer's input before a probe can see it.
            dtype = tf.float32 if isinstance(layer, keras.layers.Discretization) else leaf.dtype
            return slots.setdefault(id(leaf), Slot(shape, dtype, scripts.has_mask(leaf), maker))

        named = {
            name: each for name, each in kwargs.items() if name != "training" and each is not None
        }
        training = kwargs.get("training")
        training = training if isinstance(training, bool) else None
        args, named = tf.nest.map_structure(slot_for, (args, named))
        self.append(LayerCall(layer, args, named, training, tf.nest.is_nested(outputs)))
        for first in tf.nest.flatten(outputs)[:1]:
            self._makers[id(first)] = first, self[-1]
