"""Ops whose indices or sizes depend on the data."""

from ..writer import require
from .table import op, replaced


@op(4)
def gather(w, x):
    axis = w.axis(x)
    shared = w.random.randint(0, axis)
    shape = [*x.shape[:shared], *(w.size() for _ in range(w.pick([0, 1, 1, 2])))]
    if w.chance(0.2) and not shared:
        indices = [w.random.randrange(x.shape[axis]) for _ in range(x.shape[axis])]
    else:
        require(len(shape) < 4)
        indices = w.indices(shape, 0, x.shape[axis])
    return w.let(f"tf.gather({x}, {indices}, axis={axis}, batch_dims={shared})")


def flat_places(w, groups, stride, count):
    """`count` places for each group, counted from its start. They may reach into its neighbours."""
    low, high = w.pick([(0, stride), (0, stride), (-1, stride), (0, stride + 1)])
    places = w.indices((groups, count), low, high)
    starts = f"tf.range({groups})[:, None] * {stride}"
    if (low, high) != (0, stride):
        own = f"tf.maximum({places}, -({starts}))"
        places = w.let(f"tf.minimum({own}, {groups * stride - 1} - {starts})")
    return w.let(f"tf.reshape({places} + {starts}, [-1])")


@op(2)
def flat_gather(w, x):
    require(x.rank >= 2)
    groups = w.pick([size for size in (x.shape[0], x.shape[0], 2) if x.shape[0] % size == 0])
    length = x.shape[0] * x.shape[1]
    places = flat_places(w, groups, length // groups, w.size())
    return w.let(f"tf.gather(tf.reshape({x}, {[length, *x.shape[2:]]}), {places})")


@op(2)
def segments(w, x):
    require(x.rank)
    if x.rank >= 2 and w.chance(0.5):
        stride = w.size()
        places = flat_places(w, x.shape[0], stride, x.shape[1])
        flat = f"tf.reshape({x}, {[-1, *x.shape[2:]]})"
        return w.let(f"tf.math.unsorted_segment_sum({flat}, {places}, {x.shape[0] * stride})")
    count = w.size()
    places = w.indices(x.shape[: w.axis(x) + 1], w.pick([0, -1]), count)
    return w.let(f"tf.math.unsorted_segment_sum({x}, {places}, {count})")


@op(1)
def by_coordinates(w, x):
    require(x.rank)
    places = w.indices((x.shape[0], 1), 0, x.shape[0])
    options = [f"tf.gather_nd({x}, {places})", f"tf.scatter_nd({places}, {x}, {list(x.shape)})"]
    return w.let(w.pick(options))


@op(1.5)
def one_hot(w, x):
    require(x.rank < 4)
    depth, axis = w.size(), w.pick([-1, w.axis(x, 1)])
    hot = w.let(f"tf.one_hot({w.indices(x.shape, 0, depth)}, {depth}, axis={axis}, dtype=f64)")
    return w.let(f"{hot} * tf.expand_dims({x}, {axis})")


@op(1.5)
def ranking(w, x):
    axis, y = w.axis(x), w.untied(x)
    options = [
        f"tf.math.top_k({y}, {w.random.randint(1, x.shape[-1])}).values",
        f"tf.cast(tf.argmin({y}, {axis}), f64)",
        f"tf.gather({x}, tf.argsort({y}), batch_dims={x.rank - 1})",
    ]
    return w.let(w.pick(options))


@op(0.7)
def reverse_sequence(w, x):
    require(x.rank >= 2)
    rows, steps = w.random.sample(range(x.rank), 2)
    lengths = w.indices([x.shape[rows]], 0, x.shape[steps] + 1)
    return w.let(f"tf.reverse_sequence({x}, {lengths}, {steps}, {rows})")


@op(1.2)
def of_unknown_size(w, x):
    axis = w.axis(x)
    if w.chance(0.5):
        mask = w.untied(w.fitted(x, [x.shape[axis]]))
        kept = f"tf.boolean_mask({x}, {mask} > 0, axis={axis})"
    else:
        kept = f"{x}[{':, ' * axis}:{w.indices((), 0, x.shape[axis] + 1)}]"
    total = f"tf.reduce_sum(tf.cos({kept}), {axis})"
    return w.let(f"tf.reshape({total}, {replaced(x.shape, axis)})")


@op(1.5)
def cross_entropy(w, x):
    require(x.rank >= 2)
    if w.chance(0.6):
        labels = w.indices(x.shape[:-1], 0, x.shape[-1])
        return w.let(f"tf.nn.sparse_softmax_cross_entropy_with_logits({labels}, {x})")
    require(x.rank == 2)
    labels = w.operand(w.pick([x.shape, x.shape[1:], (1, x.shape[1])]))
    labels = f"tf.stop_gradient({labels})"  # TensorFlow's gradient forgets that they broadcast
    return w.let(f"tf.raw_ops.SoftmaxCrossEntropyWithLogits(features={x}, labels={labels}).loss")
