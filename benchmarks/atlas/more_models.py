"""What the conformance suite has no need of, but the atlas has."""

from conformance.models.parts import joined, keras, layers
from conformance.models.training_options import tournament
from conformance.registry import case


@case()
def stacked_recurrent_with_masks(draw):
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(9, 3, mask_zero=True)(tokens)
    top = layers.LSTM(2)(layers.LSTM(2, return_sequences=True)(x))
    return joined(tokens, [top, top]), (draw.padded_tokens(9, 5), draw.normal(2))


@case(trains_only=True)
def long_standing_optimizers(draw):
    """`every_optimizer` does not run in the releases whose Muon fails on a sparse gradient."""
    names = ["Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lion"]
    names += ["Nadam", "RMSprop", "SGD"]
    return tournament(draw, [getattr(keras.optimizers, name)(0.01) for name in names])
