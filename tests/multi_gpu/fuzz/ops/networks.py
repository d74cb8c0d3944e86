"""Keras layers, convolutions and pooling."""

from multi_gpu.compat import KERAS_3

from ..writer import require
from .table import op


def layer(w, x, maker, options=""):
    return w.with_part(f"built(layers.{maker}, {x.shape})", f"{{}}({x}{options})")


@op(4)
def dense(w, x):
    require(x.rank >= 2)
    return layer(w, x, f"Dense({w.size()}, {w.pick([None, 'tanh'])!r})")


@op(1.5)
def normalization(w, x):
    require(x.rank >= 2)
    axis = w.random.randrange(1, x.rank)
    if w.chance(0.3):
        return layer(w, x, f"LayerNormalization({axis}, epsilon=0.1)")
    return layer(w, x, f"BatchNormalization({axis}, epsilon=0.1)", f", training={w.chance(0.8)}")


@op(0.7)
def dropout(w, x):
    # Keras 2's own draws differ between eager code and graphs.
    require(KERAS_3 and x.rank)
    return layer(w, x, f"Dropout(0.4, seed={w.random.randrange(100)})", ", training=True")


@op(1)
def embedding(w, x):
    require(1 <= x.rank <= 2)
    words = w.pick([w.rows, 2 * w.rows, 50])
    return layer(w, w.indices(x.shape, 0, words), f"Embedding({words}, {w.size()})")


@op(0.12)
def recurrent(w, x):
    require(x.rank == 3 and not w.depth and x.shape[1] <= 5)
    options = f"return_sequences={w.chance(0.5)}, go_backwards={w.chance(0.3)}"
    kind = w.pick(["SimpleRNN", "SimpleRNN", "GRU", "LSTM"])
    return layer(w, x, f"{kind}({w.size()}, {options})")


@op(1)
def bias(w, x):
    require(x.rank >= 2)
    form, channel = ("NCHW", 1) if x.rank > 2 and w.chance(0.5) else ("NHWC", -1)
    return w.let(f'tf.nn.bias_add({x}, {w.operand([x.shape[channel]])}, "{form}")')


def images(w, x):
    require(2 <= x.rank <= 4)
    return x if x.rank == 4 else w.let(f"{x}[..., {', '.join(['None'] * (4 - x.rank))}]")


@op(2)
def convolution(w, x):
    x = images(w, x)
    kind = w.pick(["Conv2D", "Conv2D", "Conv2DTranspose", "DepthwiseConv2D"])
    filters = "" if kind == "DepthwiseConv2D" else f"{w.size()}, "
    return layer(w, x, f'{kind}({filters}2, {w.pick([1, 2])}, "same")')


@op(1.5)
def pooling(w, x):
    x = images(w, x)
    if w.chance(0.3):
        return w.let(f'tf.image.resize({x}, [{w.size()}, {w.size()}], "nearest")')
    # If max pooling keeps the shape, its second derivative varies from one plain run to another.
    if max(x.shape[1:3]) > 1 and w.chance(0.5):
        return w.let(f'tf.nn.max_pool2d({w.untied(x)}, 2, 2, "SAME")')
    return w.let(f'tf.nn.avg_pool2d({x}, 2, {w.pick([1, 2])}, "SAME")')
