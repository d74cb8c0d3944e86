"""Runs every split that the rules offer for a function's ops, and compares it with the op whole."""

import math
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import ITEMS, PRIVATE, SUM, Partial, Rows, Sizes
from multi_gpu.partition.ir.shares import Share, Units, selection_of
from multi_gpu.partition.ir.sizes import OPERATIONS, Formula, Open, Unknown
from multi_gpu.partition.ir.values import RESERVATION
from multi_gpu.partition.plan.cuts import is_usable
from multi_gpu.partition.read.program import read_program
from multi_gpu.partition.rules import splits_of
from multi_gpu.sharding import Sharding

from .kernels import opened, run_kernel, run_whole

ROWS = 3
# Two shards are unequal, and of three, one is neither the first nor the last.
SHARD_COUNTS = (2, 3)
# Which sizes a trace leaves open. With the rows open too, one of four shards has none.
OPENINGS = {"static": slice(0), "open": slice(1, None), "open rows": slice(None)}
TOLERANCE = 1e-4
REDUCERS = {
    "Sum": np.sum,
    "Max": np.max,
    "Min": np.min,
    "Prod": np.prod,
    "All": np.all,
    "Any": np.any,
}


def own_places(size, shard):
    """The places of a shard on an axis of this Size."""
    start, count = shard.measure([shard.offset_in(size), shard.share_of(size)]).numpy()
    return np.arange(start, start + count)


def piece_of(whole, layout, shard, size):
    """What a shard holds of an array, or of each item of an opened list or optional.

    `size` is the Size of the axis that is cut.
    """
    if layout == ITEMS:
        return [whole[at] for at in own_places(size, shard) if at < len(whole)]
    if isinstance(whole, list):
        return [piece_of(item, layout, shard, size) for item in whole]
    if isinstance(layout, Rows):
        return np.take(whole, own_places(size, shard), layout.axis)
    if layout == PRIVATE:  # scratch data has another shape on each shard
        return whole.ravel()[shard.index :]
    if isinstance(layout, Partial):
        assert layout == SUM, f"there are no terms to give for {layout}"
        # The factors add up to one, and have both signs so that only a linear op passes.
        return whole * (-shard.rows if shard.index else ROWS + 1 - shard.rows)
    return whole


def assert_same(found, expected):
    if isinstance(expected, list):
        assert len(found) == len(expected), f"{len(found)} items for {len(expected)}"
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        return
    assert found.shape == expected.shape, f"shape {found.shape} for {expected.shape}"
    assert found.dtype == expected.dtype, f"{found.dtype} for {expected.dtype}"
    if expected.dtype.kind in "biuO":
        np.testing.assert_array_equal(found, expected)
    elif not np.array_equal(found, expected):
        wide = "complex128" if expected.dtype.kind == "c" else "float64"
        np.testing.assert_allclose(found.astype(wide), expected.astype(wide), TOLERANCE, TOLERANCE)


@dataclass
class Tried:
    """The op types of which a split was tried, with a kernel or with a shape function alone."""

    by_value: set[str] = field(default_factory=set)
    by_shape: set[str] = field(default_factory=set)

    @property
    def op_types(self):
        return self.by_value | self.by_shape


class Checker:
    """Takes a program's nodes in order, and keeps each value for those that follow."""

    def __init__(self, inputs, rows):
        self.tried = Tried()
        self._whole = dict(inputs)
        # Lists, optionals and scratch data cannot be cut, so shards use what earlier splits gave.
        self._kept = {}
        self._cut_sizes = {}
        self._shardings = [
            [
                Share(**vars(shard), units=Units((rows,), count), measure=self._measure)
                for shard in Sharding(("a",) * count, host="a").split(max(count, ROWS))
            ]
            for count in (SHARD_COUNTS if rows == ROWS else (2, 4))
        ]

    def _measure(self, sizes):
        return tf.constant(list(map(self._number, sizes)), tf.int32)

    def _number(self, size):
        """What a Size is in this batch, worked out apart from the emitter's way."""
        match size:
            case Open(coefficient, factors):
                return coefficient * math.prod(map(self._number, factors))
            case Unknown(value, axis):
                return self._whole[value].shape[axis]
            case Formula("selected", (count, row)):
                return int(np.sum(self._whole[selection_of(count)][:, 0] < self._number(row)))
            case Formula("broadcast", sizes):
                return np.broadcast_shapes(*map(self._number, sizes))[0]
            case Formula(operation, sizes):
                return OPERATIONS[operation](*map(self._number, sizes))
        return size

    def _check_sizes(self, node):
        """What was inferred of the op's results must hold of the real ones."""
        for value in node.outputs:
            # TensorFlow itself gives ExtractVolumePatches the wrong rank if a size is open.
            is_sound = value.source.shape.is_compatible_with(self._whole[value].shape)
            if is_sound and value.rank is not None and not value.is_opaque:
                found = tuple(map(self._number, value.dims))
                assert found == self._whole[value].shape, (
                    f"{node.type} {node.name!r} is not {found}"
                )

    def check(self, node):
        for value in node.inputs:
            if value not in self._whole:
                held = (
                    value.folded
                    if value.sizes is None
                    else np.vectorize(self._number, [int])(value.sizes)
                )
                self._whole[value] = tf.constant(held, value.dtype)
        results, run = self._run_whole(node)
        self._whole.update(zip(node.outputs, results, strict=True))
        if run is run_kernel:
            self._check_sizes(node)
        for split in splits_of(node):
            for shards in self._shardings:
                if not self._fits(node, split, shards[0]):
                    continue
                try:
                    self._check_split(node, split, shards, run)
                except (AssertionError, ValueError, tf.errors.OpError) as error:
                    what = f"{node.type} {node.name!r}, {split.inputs} → {split.outputs}"
                    raise AssertionError(f"{what}, on {len(shards)} shards: {error}") from error
                if not all(map(_is_all_nan, results)):
                    tried = self.tried.by_value if run is run_kernel else self.tried.by_shape
                    tried.add(node.type)

    def _run_whole(self, node):
        if node.type == "Const":
            return [tf.constant(node.outputs[0].constant, node.outputs[0].dtype)], None
        if node.type == RESERVATION:  # any key will do, and any counter whose low word is zero
            return [tf.constant([7], tf.uint64), tf.constant([0, 11], tf.uint64)], None
        return run_whole(node.op, [self._whole[value] for value in node.inputs])

    def _fits(self, node, split, shard):
        needs = [(v, need) for v, need in split.needs(node) if v.is_opaque and _is_per_shard(need)]
        keys = [(value, need, shard) for value, need in needs]
        if not (is_usable(node, split, shard.units) and all(key in self._kept for key in keys)):
            return False
        # A list's items are cut as the tensors that were put in.
        pairs = [*split.needs(node), *zip(node.outputs, split.outputs, strict=True)]
        cut = [v.dims[at.axis] for v, at in pairs if isinstance(at, Rows) and not v.is_opaque]
        cut += [self._cut_sizes[pair] for pair in needs if pair in self._cut_sizes]
        self._cut_sizes |= {(v, at): cut[0] for v, at in pairs if v.is_opaque and cut}
        return len(set(map(shard.units.of, cut))) < 2 or not needs

    def _piece(self, value, layout, shard):
        size = value.contents.length if layout == ITEMS else self._cut_sizes.get((value, layout))
        if isinstance(layout, Rows) and not value.is_opaque:
            size = value.dims[layout.axis]
        return piece_of(opened(self._whole[value]), layout, shard, size)

    def _operand(self, value, need, shard):
        if need is None:
            return None
        if isinstance(need, Sizes):
            dtype = tf.int64 if value.dtype == tf.int64 else tf.int32
            return tf.cast(self._measure(need.of(shard)), dtype)
        if _is_per_shard(need) and (value, need, shard) in self._kept:
            return self._kept[value, need, shard]
        if _is_per_shard(need) or isinstance(need, Partial):
            return tf.constant(self._piece(value, need, shard), value.dtype)
        return self._whole[value]

    def _run_shard(self, node, split, shard, run):
        operands = [self._operand(value, need, shard) for value, need in split.needs(node)]
        if split.emit is None:
            return run(node.op, operands)
        # A graph for each shard of each split would take minutes to build.
        with mock.patch.multiple(
            graphs, copy_op=lambda op, given, name: run(op, given), add_op=_add_eagerly
        ):
            return split.emit(node, operands, shard)

    def _check_split(self, node, split, shards, run):
        results = [self._run_shard(node, split, shard, run) for shard in shards]
        for value, layout, *pieces in zip(node.outputs, split.outputs, *results, strict=True):
            whole = opened(self._whole[value])
            if isinstance(layout, Partial):
                assert_same(
                    _total(layout, pieces, whole.dtype, self._number(layout.divisor)), whole
                )
                continue
            # Other ops only pass scratch data on. What cuDNN makes shows in its gradient's values.
            is_scratch = node.type.startswith("CudnnRNN") and layout == PRIVATE
            for shard, piece in zip(shards, pieces, strict=True):
                if value.is_opaque or is_scratch:
                    self._kept[value, layout, shard] = piece
                if not is_scratch:
                    assert_same(opened(piece), self._piece(value, layout, shard))


def _is_per_shard(need):
    return isinstance(need, Rows) or need in (ITEMS, PRIVATE)


def _add_eagerly(kind, inputs, name, **attrs):
    assert kind == "Reshape"
    return tf.reshape(*inputs)


def _is_all_nan(tensor):
    """Whether a result would be equal to anything that a wrong split made of it."""
    array = opened(tensor) if tensor.dtype.is_floating else np.zeros(0)
    return array.size > 0 and np.isnan(array).all()


def _total(partial, terms, dtype, divisor):
    total = REDUCERS[partial.reduction](np.stack(list(map(opened, terms))), axis=0)
    return np.asarray(total if divisor is None else total / divisor, dtype)


def with_gradient(function):
    def forward_and_backward(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            results = tf.nest.flatten(function(*tensors))
            # Each sine has a slope of its own, so no two rows get the same gradient.
            losses = [tf.sin(result) for result in results if result.dtype.is_floating]
        gradients = tape.gradient(losses, tensors) if losses else []
        return results, [tf.convert_to_tensor(each) for each in gradients if each is not None]

    return tf.function(forward_and_backward, autograph=False)


def check_splits(function, *shapes, opening="static"):
    """Try each split that fits, of each op in `function` and its gradient."""
    random = np.random.default_rng(0)
    with tf.device("CPU:0"):
        inputs = [tf.constant(random.uniform(0.1, 1, shape), tf.float32) for shape in shapes]
        opened_axes = [range(len(shape))[OPENINGS[opening]] for shape in shapes]
        specs = [
            tf.TensorSpec([None if axis in axes else size for axis, size in enumerate(shape)])
            for shape, axes in zip(shapes, opened_axes, strict=True)
        ]
        program = read_program(with_gradient(function).get_concrete_function(*specs).graph)
        rows = program.inputs[0].dims[0] if opening == "open rows" else ROWS
        checker = Checker(zip(program.inputs, inputs, strict=True), rows)
        for node in program.nodes:
            checker.check(node)
    return checker.tried
