"""Element-wise ops, reductions and products."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from multi_gpu.partition.ir.layout import SUM, WHOLE, Need, Partial, Rows, Split
from multi_gpu.partition.ir.values import Node, Value
from multi_gpu.partition.rules.registry import axes_of, named_axes, rule
from multi_gpu.sharding import Shard

HALF_TYPES = (tf.float16, tf.bfloat16)


def broadcast_need(value: Value, axis: int, rank: int) -> Need:
    """What an operand must give when it is broadcast to `rank` axes and split on `axis`."""
    if value.is_opaque:
        return Rows(axis)
    own_axis = axis - (rank - value.rank)
    return Rows(own_axis) if own_axis >= 0 and value.dims[own_axis] != 1 else WHOLE


@rule("""
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0e
    BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil ClipByValue Complex
    ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient Floor FloorDiv FloorMod Greater
    GreaterEqual Igamma Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod
    Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma Pow PreventGradient Real RealDiv
    Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad
    SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus SoftplusGrad Softsign
    SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StopGradient Sub Tan Tanh TanhGrad
    TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike
""")
def _elementwise(node: Node) -> Iterator[Split]:
    output = node.outputs[0]
    for axis in axes_of(output):
        needs = [broadcast_need(value, axis, output.rank) for value in node.inputs]
        # Ops that do not broadcast, such as ReluGrad, need no special case: their shapes agree.
        if output.is_opaque or output.dims[axis] != 1:
            yield Split(needs, [Rows(axis)])


@rule("EnsureShape")
def _ensure_shape(node: Node) -> Iterator[Split]:
    for axis in axes_of(node.outputs[0]):
        yield Split([Rows(axis)], [Rows(axis)], lambda node, inputs, shard: inputs)


@rule("Bitcast")
def _bitcast(node: Node) -> Iterator[Split]:
    for axis in range(min(node.inputs[0].rank, node.outputs[0].rank)):
        yield Split([Rows(axis)], [Rows(axis)])


@rule("Select")
def _select(node: Node) -> Iterator[Split]:
    # Unlike every other op, Select lines its condition up with the leading axes.
    for axis in axes_of(node.outputs[0]):
        condition = Rows(axis) if axis < node.inputs[0].rank else WHOLE
        yield Split([condition, Rows(axis), Rows(axis)], [Rows(axis)])


@rule("Sum Mean Max Min Prod All Any ArgMax ArgMin EuclideanNorm")
def _reduction(node: Node) -> Iterator[Split]:
    source, output = node.inputs[0], node.outputs[0]
    reduced = set(named_axes(node.inputs[1], source.rank))
    for axis in axes_of(source):
        needs: list[Need] = [Rows(axis), WHOLE]
        if axis not in reduced:
            dropped = 0 if output.rank == source.rank else sum(other < axis for other in reduced)
            yield Split(needs, [Rows(axis - dropped)])
        elif node.type in ("Sum", "Max", "Min", "Prod", "All", "Any"):
            yield Split(needs, [Partial(node.type)])
        elif node.type == "Mean" and source.dtype.is_floating:
            count = math.prod(source.dims[other] for other in reduced)
            yield Split(needs, [Partial(divisor=count)], _sum_for_mean)


def _sum_for_mean(node: Node, inputs: list[tf.Tensor], shard: Shard) -> list[tf.Tensor]:
    source, axes = inputs
    if source.dtype in HALF_TYPES:  # the sum may overflow where the mean does not
        source = tf.cast(source, tf.float32)
    return [tf.raw_ops.Sum(input=source, axis=axes, keep_dims=node.attr("keep_dims"))]


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_named_axes(node: Node) -> Iterator[Split]:
    source = node.inputs[0]
    touched = named_axes(node.inputs[-1], source.rank)
    for axis in axes_of(source):
        if axis not in touched:
            yield Split([Rows(axis), *[WHOLE] * (len(node.inputs) - 1)], [Rows(axis)])


def _product(
    node: Node, operands: Sequence[Sequence[Any]], result: Sequence[Any]
) -> Iterator[Split]:
    """Splits of a product in Einstein notation. Splitting a summed label leaves partial sums."""
    for label in dict.fromkeys(label for labels in operands for label in labels):
        if any(list(labels).count(label) > 1 for labels in (*operands, result)):
            continue
        needs: list[Need] = [
            Rows(labels.index(label))
            if label in labels and value.dims[labels.index(label)] != 1
            else WHOLE
            for value, labels in zip(node.inputs, operands, strict=True)
        ]
        if any(need != WHOLE for need in needs):
            yield Split(needs, [Rows(result.index(label)) if label in result else SUM])


def _batch_labels(count: int) -> list[int]:
    """Labels for broadcast axes, which line up from the right."""
    return list(range(-count, 0))


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(node: Node) -> Iterator[Split]:
    flags = ("transpose_a", "transpose_b") if node.type == "MatMul" else ("adj_x", "adj_y")
    operands = [
        [*_batch_labels(value.rank - 2), *(labels[::-1] if node.attr(flag) else labels)]
        for value, labels, flag in zip(node.inputs, ("ik", "kj"), flags, strict=True)
    ]
    return _product(node, operands, [*_batch_labels(node.outputs[0].rank - 2), "i", "j"])


@rule("Einsum")
def _einsum(node: Node) -> Iterator[Split]:
    def labels(term: str, value: Value) -> list[Any]:
        before, _, after = term.partition("...")
        return [*before, *_batch_labels(value.rank - len(before) - len(after)), *after]

    terms, result = node.attr("equation").decode().split("->")
    operands = [labels(*pair) for pair in zip(terms.split(","), node.inputs, strict=True)]
    return _product(node, operands, labels(result, node.outputs[0]))
