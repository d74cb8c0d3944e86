"""Ops that move elements about."""

from ..writer import require
from .table import along, op, replaced


@op(6)
def reshape(w, x):
    dims, left = [], x.size
    for _ in range(w.pick([0, 1, 1, 2, 2, 3])):
        divisors = [size for size in range(1, left + 1) if left % size == 0]
        dims.append(w.rows if w.rows in divisors and w.chance(0.4) else w.pick(divisors))
        left //= dims[-1]
    return w.let(f"tf.reshape({x}, {[*dims, w.pick([left, -1])]})")


@op(1.5)
def unit_axes(w, x):
    if 1 in x.shape and w.chance(0.7):
        return w.let(f"tf.squeeze({x}, {x.shape.index(1)})")
    return w.let(f"tf.expand_dims({x}, {w.signed(w.axis(x, 1), x.rank + 1)})")


@op(5)
def transpose(w, x):
    require(x.rank > 1)
    return w.let(f"tf.transpose({x}, {w.random.sample(range(x.rank), x.rank)})")


@op(4)
def join(w, x):
    if w.chance(0.5):
        axis = w.signed(w.axis(x, 1), x.rank + 1)
        parts = ", ".join(map(str, [x, *(w.operand(x.shape) for _ in range(w.pick([1, 2])))]))
        return w.let(f"tf.stack([{parts}], {axis})")
    axis = w.axis(x)
    other = w.operand(replaced(x.shape, axis, w.pick([x.shape[axis], w.size()])))
    return w.let(f"tf.concat([{x}, {other}], {w.signed(axis, x.rank)})")


@op(3)
def take_apart(w, x):
    axis = w.axis(x)
    size, named = x.shape[axis], w.signed(axis, x.rank)
    require(size > 1)
    options = [f"tf.split({x}, [{size // 2}, -1], {named})"]
    options += [f"tf.split({x}, 2, {named})"] * (size % 2 == 0)
    options += [f"tf.unstack({x}, {size}, {named})"] * (size <= 6)
    return w.let(f"{w.pick(options)}[{w.pick([0, 1])}]")


@op(5)
def subscript(w, x):
    def entry(size):
        cuts = ["::-1", "::2", f"{size // 2}:", f"{-size}:{size}", ":1", "1:", ":-1", "-1", "0"]
        return w.pick([":", w.pick(cuts)]) + ", None" * w.chance(0.15)

    count = w.axis(x) + 1
    if w.chance(0.3):
        return w.let(f"{x}[..., {', '.join(map(entry, x.shape[-count:]))}]")
    return w.let(f"{x}[{'None, ' * w.chance(0.15)}{', '.join(map(entry, x.shape[:count]))}]")


@op(1.5)
def window(w, x):
    axis = w.axis(x)
    size = w.pick([w.random.randint(1, x.shape[axis]), (x.shape[axis] + 1) // 2])
    room = x.shape[axis] - size + 1
    start = w.indices((), 0, room) if w.chance(0.3) else w.random.randrange(room)
    begin = ", ".join(map(str, along(x, axis, start, 0)))
    return w.let(f"tf.slice({x}, [{begin}], {list(replaced(x.shape, axis, size))})")


@op(2)
def pad(w, x):
    axis, mode = w.axis(x), w.pick(["CONSTANT", "CONSTANT", "SYMMETRIC"])
    margins = w.pick([[0, x.shape[axis]], [x.shape[axis], 0], [1, 1]])
    return w.let(f'tf.pad({x}, {along(x, axis, margins, [0, 0])}, "{mode}")')


@op(3.5)
def repeat(w, x):
    axis = w.axis(x)
    spread = [w.size() if size == 1 else size for size in x.shape]
    options = [
        f"tf.tile({x}, {along(x, axis, w.pick([2, w.rows]), 1)})",
        f"tf.tile({x}, {along(x, axis, w.pick([2, w.rows]), 1)})",
        f"tf.broadcast_to({x}, {[w.size(), *spread]})",
        f"tf.repeat({x}, 2, {axis})",
        f"{x} * tf.fill({list(x.shape)}, tf.reduce_mean({x}))",
    ]
    return w.let(w.pick(options))
