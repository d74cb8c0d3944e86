"""Runs every split that the rules offer for a function's ops, and compares it with the op whole."""

from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import PRIVATE, SUM, Partial, Rows, Sizes
from multi_gpu.partition.ir.values import RESERVATION
from multi_gpu.partition.read.program import read_program
from multi_gpu.partition.rules import splits_of
from multi_gpu.sharding import Sharding

from .kernels import opened, run_kernel, run_whole

ROWS = 3
# Two shards are unequal, and of three, one is neither the first nor the last.
SHARDINGS = [Sharding(tuple(devices), host="a").split(ROWS) for devices in ("ab", "abc")]
TOLERANCE = 1e-4
REDUCERS = {
    "Sum": np.sum,
    "Max": np.max,
    "Min": np.min,
    "Prod": np.prod,
    "All": np.all,
    "Any": np.any,
}


def stated_sizes(sizes, shard):
    """The only place where a `Sizes` becomes numbers."""
    return sizes.of(shard)


def own_places(rows, shape, shard):
    """The only place where a `Rows` becomes numbers. None if the rows do not divide its axis."""
    size = shape[rows.axis]
    start = shard.offset_in(size)
    return None if size % ROWS else np.arange(start, start + shard.share_of(size))


def piece_of(whole, layout, shard):
    """What a shard holds of an array, or of each item of an opened list or optional."""
    if isinstance(whole, list):
        return [piece_of(item, layout, shard) for item in whole]
    if isinstance(layout, Rows):
        return np.take(whole, own_places(layout, whole.shape, shard), layout.axis)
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

    def __init__(self, inputs):
        self.tried = Tried()
        self._whole = dict(inputs)
        # Lists, optionals and scratch data cannot be cut, so shards use what earlier splits gave.
        self._kept = {}

    def check(self, node):
        for value in node.inputs:
            if value not in self._whole:
                self._whole[value] = tf.constant(value.folded, value.dtype)
        results, run = self._run_whole(node)
        self._whole.update(zip(node.outputs, results, strict=True))
        for split in splits_of(node):
            for shards in SHARDINGS:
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
        needs = split.needs(node)
        for value, layout in [*needs, *zip(node.outputs, split.outputs, strict=True)]:
            is_cut = isinstance(layout, Rows) and not value.is_opaque
            if is_cut and own_places(layout, self._whole[value].shape, shard) is None:
                return False
        return split.holds_for(ROWS) and all(
            (value, need, shard) in self._kept
            for value, need in needs
            if value.is_opaque and _is_per_shard(need)
        )

    def _operand(self, value, need, shard):
        if need is None:
            return None
        if isinstance(need, Sizes):
            dtype = tf.int64 if value.dtype == tf.int64 else tf.int32
            return tf.constant(stated_sizes(need, shard), dtype)
        if _is_per_shard(need) and (value, need, shard) in self._kept:
            return self._kept[value, need, shard]
        if _is_per_shard(need) or isinstance(need, Partial):
            return tf.constant(piece_of(opened(self._whole[value]), need, shard), value.dtype)
        return self._whole[value]

    def _run_shard(self, node, split, shard, run):
        operands = [self._operand(value, need, shard) for value, need in split.needs(node)]
        if split.emit is None:
            return run(node.op, operands)
        # A graph for each shard of each split would take minutes to build.
        with mock.patch.object(graphs, "copy_op", run_kernel):
            return split.emit(node, operands, shard)

    def _check_split(self, node, split, shards, run):
        results = [self._run_shard(node, split, shard, run) for shard in shards]
        for value, layout, *pieces in zip(node.outputs, split.outputs, *results, strict=True):
            whole = opened(self._whole[value])
            if isinstance(layout, Partial):
                assert_same(_total(layout, pieces, whole.dtype), whole)
                continue
            # Other ops only pass scratch data on. What cuDNN makes shows in its gradient's values.
            is_scratch = node.type.startswith("CudnnRNN") and layout == PRIVATE
            for shard, piece in zip(shards, pieces, strict=True):
                if value.is_opaque or is_scratch:
                    self._kept[value, layout, shard] = piece
                if not is_scratch:
                    assert_same(opened(piece), piece_of(whole, layout, shard))


def _is_per_shard(need):
    return isinstance(need, Rows) or need == PRIVATE


def _is_all_nan(tensor):
    """Whether a result would be equal to anything that a wrong split made of it."""
    array = opened(tensor) if tensor.dtype.is_floating else np.zeros(0)
    return array.size > 0 and np.isnan(array).all()


def _total(partial, terms, dtype):
    total = REDUCERS[partial.reduction](np.stack(list(map(opened, terms))), axis=0)
    return np.asarray(total if partial.divisor is None else total / partial.divisor, dtype)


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


def check_splits(function, *shapes):
    """Try each split that fits, of each op in `function` and its gradient."""
    random = np.random.default_rng(0)
    with tf.device("CPU:0"):
        inputs = [tf.constant(random.uniform(0.1, 1, shape), tf.float32) for shape in shapes]
        program = read_program(with_gradient(function).get_concrete_function(*inputs).graph)
        checker = Checker(zip(program.inputs, inputs, strict=True))
        for node in program.nodes:
            checker.check(node)
    return checker.tried
