"""Element-wise ops, reductions, products and draws."""

from ..writer import require
from .table import op, replaced

SMOOTH = ["tf.sin({})", "tf.tanh({})", "tf.sigmoid({})", "tf.square({})", "-{}", "tf.nn.silu({})"]
SMOOTH += ["tf.nn.softplus({})", "tf.math.erf({})", "tf.math.rsqrt(1 + tf.square({}))"]
JUMPING = ["tf.nn.relu({})", "tf.abs({})", "tf.nn.elu({})", "tf.floor({})", "tf.nn.leaky_relu({})"]
BINARY = ["{} + {}", "{} - {}", "{} * {}", "{} / (2 + tf.sin({}))"]
BINARY += ["tf.math.squared_difference({}, {})"]


@op(3)
def unary(w, x):
    if w.chance(0.3):
        return w.let(w.pick(JUMPING).format(w.untied(x)))
    return w.let(w.pick(SMOOTH).format(x))


def broadcastable(w, x):
    shape = [1 if w.chance(0.3) else w.size() if size == 1 else size for size in x.shape]
    return w.operand(shape[w.axis(x, 1) :] if w.chance(0.5) else shape)


@op(6)
def binary(w, x):
    return w.let(w.pick(BINARY).format(*w.random.sample([x, broadcastable(w, x)], 2)))


@op(2)
def choice(w, x):
    test, other = w.untied(broadcastable(w, x)), w.operand(x.shape)
    if x.rank and w.chance(0.4):
        rows = w.untied(w.operand(x.shape[:1]))
        return w.let(f"tf.raw_ops.Select(condition={rows} > 0, x={x}, y={other})")
    return w.let(w.pick([f"tf.where({test} > 0, {x}, {other})", f"tf.maximum({x}, {test})"]))


@op(7)
def reduction(w, x):
    axes = sorted({w.axis(x) for _ in range(w.pick([1, 1, 2]))})
    where = f"{[w.signed(axis, x.rank) for axis in axes]}, keepdims={w.chance(0.4)}"
    kind = w.pick(["sum", "sum", "mean", "mean", "max", "min", "prod", "any", "all"])
    if kind in ("any", "all"):
        limit = 0.7 if kind == "any" else -0.7
        return w.let(f"tf.cast(tf.reduce_{kind}({w.untied(x)} > {limit}, {where}), f64)")
    return w.let(f"tf.reduce_{kind}({x if kind in ('sum', 'mean') else w.untied(x)}, {where})")


@op(2)
def centred(w, x):
    return w.let(f"{x} - tf.reduce_mean({x}, {w.axis(x)}, keepdims=True)")


@op(2)
def partial_sums(w, x):
    """What can be done to the terms of a sum over rows, and what cannot."""
    total = w.let(f"tf.reduce_sum({x}, {w.axis(x)})")
    other = w.let(f"tf.reduce_{w.pick(['sum', 'mean'])}(tf.sin({x}), 0)")
    options = [f"-{total}", f"{total} + 1", f"tf.square({total})", f"{total} + tf.reduce_sum({x})"]
    if total.shape == other.shape:
        options += [f"tf.stack([{total}, {other}])", f"{total} * {other}", f"{total} + {other}"]
    if total.rank:
        margins = [[1, 0]] * total.rank
        options += [f"tf.pad({total}, {margins}, constant_values={fill})" for fill in (0, 2)]
    return w.let(w.pick(options))


@op(4)
def along_an_axis(w, x):
    axis = w.signed(w.axis(x), x.rank)
    options = [
        f"tf.cumsum({x}, {axis}, exclusive={w.chance(0.5)}, reverse={w.chance(0.5)})",
        f"tf.roll({x}, 1, {axis})",
        f"tf.reverse({x}, [{axis}])",
        f"tf.nn.softmax({x}, {axis})",
        f"tf.nn.log_softmax({x}, {axis})",
        f"tf.nn.l2_loss({x})",
    ]
    return w.let(w.pick(options))


@op(4)
def matrix_product(w, x):
    require(x.rank >= 2)
    flip_a, flip_b = w.chance(0.4), w.chance(0.4)
    batch = [w.pick([size, size, 1]) for size in x.shape[:-2]][w.pick([0, 0, 1]) :]
    sizes = [x.shape[-2 if flip_a else -1], w.size()]
    other = w.operand([*batch, *(sizes[::-1] if flip_b else sizes)])
    return w.let(f"tf.matmul({x}, {other}, transpose_a={flip_a}, transpose_b={flip_b})")


@op(3)
def einsum(w, x):
    require(x.rank)
    first = "abcde"[: x.rank]
    sizes = dict(zip(first, x.shape, strict=True)) | {"z": w.size()}
    second = w.random.sample(list(sizes), w.random.randint(1, min(3, len(sizes))))
    labels = sorted({*first, *second})
    result = w.random.sample(labels, w.random.randint(0, min(3, len(labels))))
    other = w.operand(sizes[label] for label in second)
    return w.let(f'tf.einsum("{first},{"".join(second)}->{"".join(result)}", {x}, {other})')


@op(1.5)
def tensordot(w, x):
    axis = w.axis(x)
    if w.chance(0.5):
        require(x.rank <= 3)
        return w.let(f"tf.tensordot({x}, {x}, [[{axis}], [{axis}]])")
    return w.let(f"tf.tensordot({x}, {w.operand([x.shape[axis], w.size()])}, [[{axis}], [0]])")


@op(0.3)
def wide_product(w, x):
    """A weight that is large enough to be relayed, with a gradient that is all-reduced."""
    require(x.rank == 2)
    up = w.with_part(f"weight(m, {(x.shape[1], 6144 // x.shape[1] + 1)})", f"{x} @ {{}}")
    return w.let(f"tf.reduce_mean(tf.sin({up}), 1)")


@op(1)
def matrices(w, x):
    require(x.rank >= 2)
    square = f"tf.matmul({x}, {x}, transpose_b=True) + tf.eye({x.shape[-2]}, dtype=f64)"
    options = [f"tf.linalg.band_part({x}, 1, 0)", f"tf.linalg.diag_part({square})"]
    return w.let(w.pick([*options, f"tf.linalg.inv({square})"]))


@op(2.5)
def draw(w, x):
    shape = replaced(x.shape, w.axis(x), 1) if w.chance(0.2) else x.shape
    size = f"tf.shape({x})" if shape == x.shape and x.rank else list(shape)
    given = f"{size}, [{w.random.randrange(100)}, 1]"
    options = [
        f"tf.random.stateless_normal({given}, dtype=f64)",
        f"tf.random.stateless_uniform({given}, dtype=f64)",
        f"tf.random.stateless_truncated_normal({given}, dtype=f64)",
        f"tf.cast(tf.random.stateless_uniform({given}), f64)",
        f"tf.cast(tf.random.stateless_uniform({given}, -2, 3, i32), f64)",
    ]
    return w.let(f"{x} * {w.pick(options)}")


@op(1)
def by_size(w, x):
    """A shard must see the whole batch's size."""
    axis = w.axis(x)
    size, ones = f"tf.shape({x})[{axis}]", [1] * (x.rank - axis - 1)
    places = f"tf.reshape(tf.cast(tf.range({size}), f64), {[-1, *ones]})"
    return w.let(w.pick([f"{x} / tf.cast({size}, f64)", f"{x} + {places}"]))


@op(1.5)
def other_gradient(w, x):
    return w.let(w.pick(["tf.stop_gradient({})", "centred_gradient({})"]).format(x))
