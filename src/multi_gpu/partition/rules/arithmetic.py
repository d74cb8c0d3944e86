"""Element-wise ops, reductions and products."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import tensorflow as tf

from multi_gpu.partition.ir.layout import ITEMS, Partial, Rows, Split
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.sizes import could_be_one
from multi_gpu.partition.ir.values import Node
from multi_gpu.partition.rules.factors import (
    ONE,
    Factors,
    along,
    declare,
    factors,
    parse,
    splits_from,
)
from multi_gpu.partition.rules.registry import axes_of, entries, named_axes, rule

HALF_TYPES = (tf.float16, tf.bfloat16)

BROADCASTING = """
    Abs Acos Acosh Add AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0e BesselI1e
    Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil ClipByValue Complex ComplexAbs Conj
    Cos Cosh Digamma Div DivNoNan Elu Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor
    FloorDiv FloorMod Greater GreaterEqual Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan
    LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma Pow Real RealDiv
    Reciprocal Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Snapshot
    Softplus Softsign Sqrt Square SquaredDifference Sub Tan Tanh TruncateDiv TruncateMod Xdivy
    Xlog1py Xlogy
"""
ON_EQUAL_SHAPES = """
    AddN EluGrad EnsureShape FakeQuantWithMinMaxArgsGradient InvGrad LeakyReluGrad
    PreventGradient ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad
    SoftsignGrad SqrtGrad StopGradient TanhGrad ZerosLike
"""
declare({"*+->*": BROADCASTING}, broadcasts=True)
declare({"*+->*": ON_EQUAL_SHAPES})


@rule("AddN ZerosLike")
def _sum_or_zeros(node: Node) -> Iterator[Split]:
    if not node.outputs[0].is_opaque:
        # The plan may have given an AddN operands that are yet to be broadcast.
        is_compact = any(v.rank < node.outputs[0].rank or 1 in v.dims for v in node.inputs)
        yield from splits_from(parse("*+->*", node, broadcasts=is_compact), node)
        return
    yield Split([ITEMS] * len(node.inputs), [ITEMS])
    for axis in axes_of(node.outputs[0]):
        yield Split([Rows(axis)] * len(node.inputs), [Rows(axis)])


@rule("EnsureShape")
def _ensure_shape(node: Node) -> Iterator[Split]:
    """Each shard checks the shape that the op checks, except for the axis that is split."""
    for axis, stated in enumerate(node.outputs[0].shape):
        if stated is None or stated == node.inputs[0].dims[axis]:
            yield Split([Rows(axis)], [Rows(axis)], functools.partial(_ensure_others, axis))


def _ensure_others(axis: int, node: Node, inputs: list[tf.Tensor], _: Share) -> list[tf.Tensor]:
    shape = [None if at == axis else size for at, size in enumerate(node.outputs[0].shape)]
    return [tf.ensure_shape(inputs[0], shape)]


@factors("Bitcast Select")
def _aligned_by_leading_axes(node: Node) -> Factors:
    """Unlike all other ops, these line tensors of different ranks up by their leading axes."""
    terms = [range(value.rank) for value in (*node.inputs, *node.outputs)]
    shared = min(map(len, terms)) if node.type == "Bitcast" else len(terms[-1])
    return Factors(terms[:-1], terms[-1:], fixed=[shared])


def stretched_axes(node: Node, index: int) -> tuple[list[int], list[int]]:
    """For an operand of BroadcastGradientArgs, the axes that surely and that may get broadcast."""
    shapes = [entries(value) for value in node.inputs]
    rank = max(map(len, shapes))
    padded = [[1] * (rank - len(shape)) + shape for shape in shapes]
    surely, perhaps = [], []
    for axis, (own, other) in enumerate(zip(padded[index], padded[1 - index], strict=True)):
        if own == 1:
            surely.append(axis)
        elif could_be_one(own) and (own is None or other not in (own, 1)):
            perhaps.append(axis)
    return surely, perhaps


@factors("Sum Mean Max Min Prod All Any ArgMax ArgMin EuclideanNorm")
def _reduction(node: Node) -> Factors:
    (source, axes), perhaps = node.inputs, list[int]()
    if axes.node is not None and axes.node.type == "BroadcastGradientArgs":
        reduced, perhaps = stretched_axes(axes.node, axes.node.outputs.index(axes))
    else:
        reduced = named_axes(axes, source.rank)
    term = along(source.rank, *perhaps)
    result = [ONE if label in reduced else label for label in term]
    if node.outputs[0].rank != source.rank:
        result = [label for label in result if label != ONE]
    partial = None
    if node.type in ("Sum", "Max", "Min", "Prod", "All", "Any"):
        partial = Partial(node.type)
    elif node.type == "Mean" and source.dtype.is_floating:
        partial = Partial(divisor=math.prod(source.dims[axis] for axis in set(reduced)))
    return Factors([term], [result], [ONE], partial)


@rule("Mean")
def _mean(node: Node) -> Iterator[Split]:
    for split in splits_from(_reduction(node), node):
        yield split if isinstance(split.outputs[0], Rows) else replace(split, emit=_sum_for_mean)


def _sum_for_mean(node: Node, inputs: list[tf.Tensor], shard: Share) -> list[tf.Tensor]:
    source, axes = inputs
    if source.dtype in HALF_TYPES:  # The sum could overflow where the mean does not.
        source = tf.cast(source, tf.float32)
    return [tf.raw_ops.Sum(input=source, axis=axes, keep_dims=node.attr("keep_dims"))]


@factors("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_named_axes(node: Node) -> Factors:
    axes = range(node.inputs[0].rank)
    return Factors([axes], [axes], fixed=named_axes(node.inputs[-1], len(axes)))


@factors("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(node: Node) -> Factors:
    flags = ("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")
    left, right = ("ki" if node.attr(flags[0]) else "ik"), ("jk" if node.attr(flags[1]) else "kj")
    return parse(f"*{left},*{right}->*ij", node, broadcasts=True)


@factors("Einsum")
def _einsum(node: Node) -> Factors:
    described = parse(node.attr("equation").decode().replace("...", "*"), node, True)
    return replace(described, fixed=())
