"""Turns the graph of a whole-batch step into one that runs shard by shard. Start at `partition`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from multi_gpu.compat.types import ConcreteFunction
from multi_gpu.partition.emit.emitter import Emitter
from multi_gpu.partition.emit.exchange import Exchange
from multi_gpu.partition.emit.mirrors import Mirrors
from multi_gpu.partition.emit.step_emitter import StepEmitter
from multi_gpu.partition.emit.streams import Streams
from multi_gpu.partition.ir.sizes import Open, Size
from multi_gpu.partition.ir.values import Program, Value
from multi_gpu.partition.plan.broadcasts import defer_broadcasts
from multi_gpu.partition.plan.planner import make_plan
from multi_gpu.partition.plan.routes import only_read
from multi_gpu.partition.plan.segment_sums import unjoin_segment_sums
from multi_gpu.partition.read.lookups import expand_lookups
from multi_gpu.partition.read.program import read_program
from multi_gpu.partition.read.stated_shapes import StatedShapes, lacks_shapes, stated_shapes
from multi_gpu.sharding import Sharding


@dataclass(frozen=True)
class TracedFunction:
    """A function that was traced on the whole batch, and what is known about its inputs."""

    function: ConcreteFunction
    batch_inputs: int
    """How many inputs come from the batch. They are the first, and captured tensors follow."""
    leading_sizes: Callable[[Sequence[Value]], Sequence[Size]]
    """Given the inputs, returns the sizes that the batch's tensors start with, its rows first."""
    parameters: Sequence[tf.Tensor] | None = None
    """The tensors that count as inputs, if they are not just those of the function's graph."""
    arguments: Sequence[tf.Tensor] = ()
    """The tensors that the first inputs will get. They may know more sizes than the trace did."""
    equal_axes: Sequence[Sequence[tuple[int, int]]] = ()
    """Groups of (input, axis) whose open sizes are equal, as those of ids and their mask are."""
    retrace: Callable[[], ConcreteFunction | None] | None = None
    """Traces the function again with known sizes, for the shapes that only Python knows."""


def partition(
    traced: TracedFunction,
    sharding: Sharding,
    streams: Streams,
    *,
    xla: bool = False,
    is_step: bool = False,
    mirrors: Mirrors | None = None,
) -> Emitter:
    """Plans how the shards share a function, and returns the emitter that adds their ops.

    Take `tf.reduce_sum(x @ w, 0)` on two devices, where `x` is a batch of shape (8, 3) and `w` has
    shape (3, 2). Each stage has a folder, and imports only from the stages before it.

    1. `ir` gives the terms. Each op is a `Node`, and each tensor a `Value`. A value's *layout*
       says how it is held: `WHOLE` in one piece, `Rows(axis)` with a slice on each shard, or
       `Partial` with one term of a sum on each shard.
    2. `rules` lists the `Split`s of an op, which are the ways to run it on every shard. One split
       of MatMul takes `Rows(0)` and `WHOLE`, and gives `Rows(0)`. One split of a Sum over axis 0
       takes `Rows(0)`, and gives `Partial`.
    3. `read` turns the graph into a `Program`, with calls inlined and shapes worked out:

           y = MatMul(x, w)    shape (8, 2)
           z = Sum(y, 0)       shape (2,)

    4. `plan` starts with `x` in `Rows(0)`, and picks for each node the split that takes its inputs
       as they are held. So `y` is `Rows(0)`, and `z` is `Partial`.
    5. `emit` copies each op for every shard, and moves data wherever a value is needed in another
       layout than its own. Here it slices `x`, copies `w`, and adds up the terms of `z`:

           device 0:  z0 = Sum(MatMul(x[:4], w), 0)    z = z0 + z1
           device 1:  z1 = Sum(MatMul(x[4:], w), 0)

    The caller drives the last stage while it traces a new function, because a call under a
    gradient tape is emitted in several parts. It gives each input to `Emitter.feed`, passes the
    nodes of `Emitter.plan.program` to `Emitter.run`, takes each output from `Emitter.whole`, and
    passes those to `Emitter.finish`.

    `streams` holds the positions of seeded random ops, which the graphs of all batch shapes share.
    With `is_step`, the program must be emitted as one function, and may then use all-reduces and
    send small values together. With `mirrors`, a step's frozen variables stay on every device.
    """
    program = _read(traced, sharding, xla)
    leading = traced.leading_sizes(program.inputs)
    # Where the number of rows is open, every shard takes part.
    rows = sharding.count if isinstance(leading[0], Open) else leading[0]
    handles = _handles(traced, program) if is_step else {}
    frozen = only_read(program) & handles.keys() if mirrors else set()
    if is_step:
        expand_lookups(program, frozen)
    defer_broadcasts(program)
    unjoin_segment_sums(program)
    exchange = Exchange(sharding, rows, is_step, leading)
    batch = program.inputs[: traced.batch_inputs]
    plan = make_plan(program, batch, rows, xla, exchange.units, not sharding.rounds_as_if_open)
    if not is_step:
        return Emitter(plan, exchange, streams, xla)
    return StepEmitter(
        plan, exchange, streams, xla, handles=handles, frozen=frozen, mirrors=mirrors or Mirrors()
    )


def _read(traced: TracedFunction, sharding: Sharding, xla: bool) -> Program:
    def read(function: ConcreteFunction, stated: StatedShapes | None = None) -> Program:
        return read_program(
            function.graph,
            traced.parameters,
            traced.arguments,
            stated,
            # XLA has no cuDNN kernels, so plain Keras also compiles an RNN's generic version.
            device_type="CPU" if xla else sharding.device_type,
            equal_axes=traced.equal_axes,
            rounds_as_if_open=sharding.rounds_as_if_open,
        )

    program = read(traced.function)
    if traced.retrace and lacks_shapes(program) and (with_sizes := traced.retrace()):
        return read(traced.function, stated_shapes(program, read(with_sizes)))
    return program


def _handles(traced: TracedFunction, program: Program) -> dict[Value, tf.Tensor]:
    """For each input that stands for a variable, the handle of that variable."""
    pairs = zip(program.inputs[traced.batch_inputs :], traced.function.captured_inputs, strict=True)
    return {value: tensor for value, tensor in pairs if value.dtype == tf.resource}
