"""Ops that hold programs of their own: branches, loops, functions and tapes."""

from ..writer import require
from .table import grow, op


def inner_result(w, shape, *operands):
    """A few ops on `operands`, for a block that must give `shape`."""
    w.pool += operands
    return w.fitted(grow(w, w.pick([1, 1, 2])), shape)


def branches(w, x, count):
    require(w.depth < 2)
    for _ in range(count):
        with w.block() as (finish,):
            block = finish(inner_result(w, x.shape, x, x))
        yield block


@op(0.8)
def branch(w, x):
    one, other = blocks = list(branches(w, x, 2))
    if w.chance(0.5):
        test = f"tf.reduce_sum({w.untied(w.recent())}) > 0"
    elif w.chance(0.7):  # a draw is not folded away, and depends on no row
        test = f"tf.random.stateless_uniform((), [{w.random.randrange(100)}, 0]) > 0.5"
    else:
        test = f"tf.size({x}) > {w.pick([x.size - 1, x.size])}"
    chosen = f"tf.cond({test}, {one.name}, {other.name})"
    return w.let(f"tf.nest.flatten({chosen})[0]", blocks=blocks)


@op(0.4)
def switch(w, x):
    blocks = list(branches(w, x, w.pick([2, 3])))
    # An index out of range selects the last branch.
    if w.chance(0.5):
        index = w.indices((), 0, 4)
    elif w.chance(0.7):
        index = f"tf.random.stateless_uniform((), [{w.random.randrange(100)}, 0], 0, 4, i32)"
    else:
        index = f"tf.size({x}) - {x.size - w.pick([-1, 0, 1, 3])}"
    chosen = f"tf.switch_case({index}, [{', '.join(b.name for b in blocks)}])"
    return w.let(f"tf.nest.flatten({chosen})[0]", blocks=blocks)


@op(0.4)
def loop(w, x):
    require(w.depth < 2)
    turns = w.indices((), 0, 3) if w.chance(0.4) else w.pick([2, w.rows])
    start = w.pick([x, w.operand(x.shape)])
    with w.block("tf.constant(0)", start) as (finish, turn, state):
        result = inner_result(w, x.shape, x, state)
        result = w.let(f"tf.ensure_shape(tf.sin({result} + {state}), {x.shape})")
        body = finish(f"{turn} + 1", result)
    start = f"[tf.constant(0), tf.ensure_shape({start}, {x.shape})]"
    return w.let(f"tf.while_loop(lambda i, _: i < {turns}, {body.name}, {start})[1]", blocks=[body])


@op(0.35)
def scan(w, x):
    require(w.depth < 2)
    axis = w.axis(x)
    require(x.shape[axis] <= 6)
    order = [axis, *(other for other in range(x.rank) if other != axis)]
    steps = w.let(f"tf.ensure_shape(tf.transpose({x}, {order}), {[x.shape[i] for i in order]})")
    with w.block(f"{steps}[0]", f"{steps}[0]") as (finish, state, item):
        result = inner_result(w, item.shape, state, item)
        body = finish(w.let(f"tf.ensure_shape(tf.sin({result} + {item}), {item.shape})"))
    if w.chance(0.3):
        return w.let(f"tf.map_fn(lambda a: {body.name}(a, a)[0], {steps})", blocks=[body])
    return w.let(f"tf.scan(lambda a, b: {body.name}(a, b)[0], {steps})", blocks=[body])


def function_of(w, x):
    require(w.depth < 2)
    with w.block(x) as (finish, parameter):
        w.pool += [parameter, parameter]
        return finish(result := grow(w, w.pick([1, 2, 3]))), result


@op(0.3)
def of_open_size(w, x):
    require(x.rank >= 2)
    block, result = function_of(w, x)
    return w.let(f"tf.ensure_shape(opened({block.name}, {x})[0], {result.shape})", blocks=[block])


@op(0.7)
def inner_tape(w, x):
    block, _ = function_of(w, x)
    return w.let(f"slope({block.name}, {x})", blocks=[block])
