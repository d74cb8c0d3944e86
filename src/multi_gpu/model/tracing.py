"""What steps and direct calls share on the way from a whole-batch trace to an emitter."""

import contextlib
import gc
import hashlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from multi_gpu.compat.types import Nest
from multi_gpu.errors import RetraceWarning, UnsplitWarning
from multi_gpu.model.imbalance import cause_of_imbalance
from multi_gpu.partition import TracedFunction, partition
from multi_gpu.partition.emit.emitter import Emitter
from multi_gpu.partition.emit.mirrors import Mirrors
from multi_gpu.partition.emit.streams import Streams, restarting_draws
from multi_gpu.partition.ir.values import Program, Value
from multi_gpu.partition.plan.balance import Balance, balance_of
from multi_gpu.sharding import Sharding

_MANY_SHAPES = 16


def as_tensors(data: Nest) -> Nest:
    return tf.nest.map_structure(
        lambda leaf: tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, data
    )


def batch_rows(data: Nest) -> int | None:
    """The batch size, or None if it is open.

    Tensors with a single row are skipped as broadcasts.
    """
    tensors = (leaf for leaf in tf.nest.flatten(data) if tf.is_tensor(leaf))
    sizes = (t.shape[0] if t.shape.rank else None for t in tensors if t.shape.rank != 0)
    first = next(sizes, 1)
    return next((size for size in sizes if (size or 0) > 1), 1) if first == 1 else first


@contextlib.contextmanager
def without_collecting_garbage() -> Iterator[None]:
    """Pauses the collector, which would search a large graph's objects often and free none."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def warn_unsplit(sharding: Sharding, what: str) -> None:
    if sharding.count > 1:
        warnings.warn(f"{what} The result is the same, only slower.", UnsplitWarning, stacklevel=3)


class Tracer:
    """Plans the traces of one function of a model, one for each batch shape."""

    def __init__(
        self,
        name: str,
        sharding: Sharding,
        xla: bool,
        is_step: bool,
        shapes: Iterator[int] | None = None,
    ) -> None:
        """`shapes` counts the batch shapes of all the graphs that serve one function."""
        self.name = name
        self.sharding = sharding
        self.xla = xla
        self.balance = Balance()  # This describes the latest plan.
        self._is_step = is_step
        self._streams = Streams()
        self._traces = 0
        self._shapes = shapes or itertools.count(1)

    def plan(self, traced: TracedFunction, mirrors: Mirrors | None = None) -> Emitter:
        """Partitions a function. Pass the result to `adopt` before anything is emitted."""
        emitter = partition(
            traced,
            self.sharding,
            self._streams,
            xla=self.xla,
            is_step=self._is_step,
            mirrors=mirrors,
        )
        if self.sharding.on_graph:  # `placement` cannot count ops that XLA has fused.
            emitter.compiles = False
        return emitter

    def adopt(self, emitter: Emitter) -> None:
        """Counts a plan that will be run, and warns if the devices will not share its work."""
        plan, program, rows = emitter.plan, emitter.plan.program, emitter.rows
        is_first_shape = self._count_trace(program) == 1
        self.balance = balance_of(plan, rows)
        if cause := cause_of_imbalance(plan, self.balance, self.sharding, rows, is_first_shape):
            warn_unsplit(self.sharding, f"In {self.name}, {cause}")
        if self.sharding.cluster is not None:
            with tf.init_scope():
                description = {"computation": _digest(program), "rows": str(rows)}
                self.sharding.cluster.agree(self.name, description)

    def feed(self, emitter: Emitter, inputs: Iterable[tuple[Value, tf.Tensor]]) -> None:
        # A step's batch comes from host memory, and goes from there to each device.
        origin = self.sharding.host if self._is_step else self.sharding.devices[0]
        for value, tensor in inputs:
            emitter.feed(value, tensor, origin)

    def finish(self, emitter: Emitter, results: Sequence[tf.Tensor] = ()) -> list[tf.Tensor]:
        results = emitter.finish(results)
        if self.sharding.on_graph:
            self.sharding.on_graph()
        return results

    def _count_trace(self, program: Program) -> int:
        """How many shapes the function has now been divided for."""
        self._traces += 1
        if self._traces > 1 and (draws := restarting_draws(program)):
            warnings.warn(
                f"For this new batch shape, {draws[0]} starts a random stream of its own, so "
                "it draws other numbers than in plain Keras. Keep all batches to one shape, or "
                "draw through keras.random.",
                RetraceWarning,
                stacklevel=2,
            )
        if (shapes := next(self._shapes)) == _MANY_SHAPES:
            warnings.warn(
                f"{self.name} has now been divided anew {_MANY_SHAPES} times. Each new batch size "
                "takes that. So does each new shape in a direct call, and each new Python value "
                "that it computes with: pad the batches to a few sizes, and keep what changes in "
                "variables.",
                RetraceWarning,
                stacklevel=2,
            )
        return shapes


def _digest(program: Program) -> str:
    """A hash of what a program computes. Names and integer constants, such as seeds, may vary."""
    digest = hashlib.sha256()
    for node in (inner for outer in program.nodes for inner in outer.walk()):
        digest.update(f"{node.type}{[(v.dtype.name, str(v.shape)) for v in node.outputs]}".encode())
        if node.type == "Const" and node.outputs[0].dtype.is_floating and not node.outputs[0].rank:
            digest.update(repr(node.outputs[0].constant).encode())
    return digest.hexdigest()[:16]
