"""Every split that a rule offers must give what the op gives whole, chosen by a plan or not."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tensorflow.python.framework import op_def_registry

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import COPIES, PRIVATE, SUM, WHOLE, Partial, Rows, Sizes, Split
from multi_gpu.partition.rules import RULES
from multi_gpu.partition.rules.registry import SIZINGS

from .checking import check_splits
from .kernels import device_for
from .samples import SAMPLES
from .samples.elementwise import SAMPLES as ELEMENT_WISE
from .samples.parts import CUBE, IMAGES


@functools.cache
def tried_in(name):
    return check_splits(*SAMPLES[name])


def op_types_in(name):
    return set(name.partition(":")[0].split())


def short(name):
    op_types, colon, remark = name.partition(":")
    return "".join(op_types.split()[:1]) + colon + remark


@pytest.mark.parametrize("name", SAMPLES, ids=short)
def test_every_split_gives_the_whole_result(name):
    assert op_types_in(name) <= tried_in(name).op_types


@pytest.mark.parametrize("opening", ["open", "open rows"])
@pytest.mark.parametrize(
    "name", [n for n in SAMPLES if n not in ELEMENT_WISE] + ["Mul", "SelectV2"], ids=short
)
def test_splits_and_inferred_sizes_hold_where_sizes_are_open(name, opening):
    assert check_splits(*SAMPLES[name], opening=opening).op_types


def test_a_wrong_size_is_caught(monkeypatch):
    monkeypatch.setitem(SIZINGS, "Transpose", lambda node: [node.inputs[0].dims])
    with pytest.raises(AssertionError, match=r"^Transpose "):
        check_splits(lambda x: tf.transpose(x, [0, 2, 1]), CUBE, opening="open")


def test_every_rule_is_tried():
    assert set().union(*(tried_in(name).op_types for name in SAMPLES)) == set(RULES)


def test_every_op_with_a_kernel_here_is_tried_on_values():
    by_value = set().union(*(tried_in(name).by_value for name in SAMPLES))
    assert by_value == set(filter(device_for, RULES))


def test_rules_name_real_ops():
    assert [op_type for op_type in RULES if op_def_registry.get(op_type) is None] == []


bounds = st.none() | st.integers(-7, 7)
subscripts = (
    st.none() | st.integers(-3, 2) | st.builds(slice, bounds, bounds, st.sampled_from([1, -1, 2]))
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(subscripts | st.just(slice(None)), min_size=1, max_size=3), st.integers(0, 4))
def test_any_subscript_follows_its_axes(entries, ellipsis_at):
    if ellipsis_at <= len(entries):
        entries = [*entries[:ellipsis_at], ..., *entries[ellipsis_at:]]
    assume(np.zeros(IMAGES)[tuple(entries)].size)  # an empty tensor is never split
    assert "StridedSliceGrad" in check_splits(lambda x: x[tuple(entries)], IMAGES).by_value
    check_splits(lambda x: x[tuple(entries)], IMAGES, opening="open")


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.builds(slice, bounds, bounds), st.builds(slice, bounds, bounds), st.booleans())
def test_a_crops_gradient_is_padded_at_the_right_places(first, second, from_the_back):
    entries = (..., first, second) if from_the_back else (slice(None), first, second)
    assume(np.zeros(IMAGES)[entries].size)
    assert "StridedSliceGrad" in check_splits(lambda x: x[entries], IMAGES).by_value


def sample_for(op_type):
    return next(sample for name, sample in SAMPLES.items() if op_type in op_types_in(name))


def draw_from_the_start(node, inputs, shard):
    shape = tf.constant([shard.rows, *node.outputs[0].dims[1:]])
    return graphs.copy_op(node.op, [shape, *inputs[1:]], "draw")


FAULTS = {
    "another reduction": ("Max", Split([Rows(0), WHOLE], [SUM])),
    "a mean without its divisor": ("Mean", Split([Rows(0), WHOLE], [SUM])),
    "a mean of means": ("Mean", Split([Rows(0), WHOLE], [Partial(divisor=2)])),
    "an axis that the op works across": ("Softmax", Split([Rows(2)], [Rows(2)])),
    "another output axis of the same size": ("Tanh", Split([Rows(1)], [Rows(2)])),
    "an operand left whole": ("AddV2", Split([Rows(2), WHOLE], [Rows(2)])),
    "the sizes of the whole batch": ("Fill", Split([WHOLE, WHOLE], [Rows(0)])),
    "sizes cut on another axis": ("Fill", Split([Sizes(CUBE, 2), WHOLE], [Rows(0)])),
    "rows called copies": ("Tanh", Split([Rows(0)], [COPIES])),
    "rows called scratch data": ("Tanh", Split([Rows(0)], [PRIVATE])),
    "terms through an op that is not linear": ("Abs", Split([SUM], [SUM])),
    "another axis of a list": (
        "TensorListFromTensor",
        Split([Rows(1), Sizes(IMAGES[1:], 0)], [Rows(1)]),
    ),
    "a list whose items are lost": (
        "TensorListPushBack",
        Split([Rows(0), Rows(0)], [Rows(0)], lambda node, inputs, shard: inputs[:1]),
    ),
    "an optional with other values": (
        "OptionalFromValue",
        Split([Rows(0)], [Rows(0)], lambda node, x, shard: graphs.copy_op(node.op, [-x[0]], "x")),
    ),
    "an optional of the whole shape": ("OptionalGetValue", Split([Rows(0)], [Rows(0)])),
    "the same draw on every shard": (
        "StatelessRandomUniformV2",
        Split([None, WHOLE, WHOLE, WHOLE], [Rows(0)], draw_from_the_start),
    ),
    "cuDNN's state left whole": (
        "CudnnRNN",
        Split([Rows(1), WHOLE, WHOLE, WHOLE], [Rows(1), Rows(1), Rows(1), PRIVATE]),
    ),
}


@pytest.mark.parametrize(("op_type", "split"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_rule_is_caught(monkeypatch, op_type, split):
    monkeypatch.setitem(RULES, op_type, lambda node: [split])
    with pytest.raises(AssertionError, match=f"^{op_type} "):
        check_splits(*sample_for(op_type))


def test_terms_may_pass_through_a_linear_op(monkeypatch):
    monkeypatch.setitem(RULES, "Neg", lambda node: [Split([SUM], [SUM])])
    assert "Neg" in check_splits(tf.negative, CUBE).by_value


@pytest.mark.parametrize(
    ("function", "shape"),
    [(tf.acosh, CUBE), (lambda x: tf.acosh(x + 1), (1, 1))],
    ids=["only NaN comes out", "no split fits"],
)
def test_an_op_that_proves_nothing_does_not_count_as_tried(function, shape):
    assert "Acosh" not in check_splits(function, shape).op_types
