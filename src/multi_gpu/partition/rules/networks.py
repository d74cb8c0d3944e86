"""Convolutions, pooling, losses, images and cuDNN: ops that treat each row on its own."""

from collections.abc import Iterator
from dataclasses import replace

import tensorflow as tf

from multi_gpu.compat import graphs
from multi_gpu.partition.ir.layout import PRIVATE, SUM, WHOLE, Layout, Need, Rows, Sizes, Split
from multi_gpu.partition.ir.shares import Share
from multi_gpu.partition.ir.sizes import Open, Size, formula
from multi_gpu.partition.ir.values import Node
from multi_gpu.partition.rules.factors import Factors, declare, factors, parse
from multi_gpu.partition.rules.registry import Shapes, rule, sizing

# Given no rows, the kernels of these ops fail, return a wrong shape or leave the result unset.
_NEED_A_ROW = ("Conv", "DepthwiseConv", "MirrorPad", "MaxPool", "AvgPool")

declare({
    "b~->b~": """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D
        ExtractImagePatches ExtractVolumePatches MaxPool MaxPool3D MaxPoolV2 ResizeArea
        ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
        ScaleAndTranslate SpaceToDepth""",
    "b^+->b^": "LRN LRNGrad",
    "b~,b^->b^": "ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad",
    "b^,b~,b~->b^": "MaxPoolGrad MaxPool3DGrad MaxPoolGradV2",
    "b~,b^,b~->b^": "MaxPoolGradGrad MaxPool3DGradGrad",
    "#,b~->b~": "AvgPoolGrad AvgPool3DGrad",
    "#,,b~->b~": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "b~,,b~->~": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    "b~->": "L2Loss",
    "bC,b->b": "InTopKV2",
    "bC,b->b,bC": "SparseSoftmaxCrossEntropyWithLogits",
    "*A->*A": "AdjustHue AdjustSaturation FFT HSVToRGB IFFT LogSoftmax RGBToHSV Softmax",
    "*_->*_": "IRFFT RFFT TopKV2",
    "*AB->*AB": "Cholesky FFT2D IFFT2D MatrixBandPart MatrixInverse",
    "*__->*__": "IRFFT2D RFFT2D",
    "*__->*": "MatrixDeterminant",
    "*ABC->*ABC": "AdjustContrastv2",
})  # fmt: skip
declare({"*_,*_->*,*_": "SoftmaxCrossEntropyWithLogits"}, broadcasts=True)
declare({"*___,*_->*___": "ImageProjectiveTransformV3"}, broadcasts=True)


@factors("Conv")
def _convolution(node: Node) -> Factors:
    return parse("b~->b~" if node.attr("batch_dims") else "~->~", node)


@factors("MatrixDiagPartV3")
def _diagonals(node: Node) -> Factors:
    return parse("*__->*_" if node.outputs[0].rank < node.inputs[0].rank else "*__->*__", node)


@factors("BiasAdd BiasAddGrad")
def _bias(node: Node) -> Factors:
    axes = "bC*" if node.attr("data_format") == b"NCHW" else "*C"
    return parse(f"{axes},C->{axes}" if node.type == "BiasAdd" else f"{axes}->C", node)


@factors("ReverseSequence")
def _reverse_sequence(node: Node) -> Factors:
    axes = range(node.inputs[0].rank)
    batch = axes[node.attr("batch_dim")]
    return Factors([axes, [batch]], [axes], fixed=set(axes) - {batch})


WITH_SCRATCH = ("CudnnRNN", "CudnnRNNV3", "CudnnRNNBackprop", "CudnnRNNBackpropV3")


@rule(" ".join(WITH_SCRATCH))
def _cudnn_rnn(node: Node) -> Iterator[Split]:
    if node.attr("dropout"):
        return
    with_lengths = node.type.endswith("V3")
    batch = Rows(0 if with_lengths and not node.attr("time_major") else 1)
    if node.inputs[0].rank is None or isinstance(node.inputs[0].dims[batch.axis], Open):
        return  # A shard could have no rows, which cuDNN refuses.
    # A GRU has no cell state: it passes a dummy and gets one back.
    has_cell = node.attr("rnn_mode") == b"lstm"
    given: list[Need] = [batch, batch, batch if has_cell else WHOLE]
    results: list[Layout] = [batch, batch, batch if has_cell else PRIVATE]
    operands: list[Need] = [*given, WHOLE, Rows(0)] if with_lengths else [*given, WHOLE]
    scratch: list[Layout] = [PRIVATE, PRIVATE] if with_lengths else [PRIVATE]
    if "Backprop" in node.type:
        yield Split([*operands, *results, *given, *scratch], [*results, SUM])
    else:
        yield Split(operands, [*results, *scratch])


@sizing(" ".join(WITH_SCRATCH))
def _cudnn_shapes(node: Node) -> Shapes:
    steps, state = node.inputs[0].dims, node.inputs[1].dims
    return [steps if "Backprop" in node.type else (*steps[:2], None), state]


def safe_on_no_rows(node: Node, split: Split) -> Split:
    """Makes a split pad an empty shard with a row of zeros, if the op's kernel needs a row.

    That row adds nothing to the gradient of a filter, and is cut off any other result.
    """
    if not node.type.startswith(_NEED_A_ROW):
        return split
    size = next(value.dims[at.axis] for value, at in split.needs(node) if isinstance(at, Rows))

    def emit(node: Node, inputs: list[tf.Tensor], shard: Share) -> list[tf.Tensor]:
        if not isinstance(shard.units.of(size), Open):
            return graphs.copy_op(node.op, inputs, "op")
        rows, operands = shard.share_of(size), []
        for tensor, need in zip(inputs, split.inputs, strict=True):
            if isinstance(need, Rows):
                margins: list[Size] = [0] * 2 * tensor.shape.rank
                margins[2 * need.axis + 1] = 1 - formula("min", rows, 1)
                tensor = tf.pad(tensor, tf.reshape(shard.measure(margins), [-1, 2]))
            elif isinstance(need, Sizes):
                tensor = tf.maximum(tensor, [int(at == need.axis) for at in range(len(need.sizes))])
            operands.append(tensor)
        (result,), (layout,) = graphs.copy_op(node.op, operands, "op"), split.outputs
        if not isinstance(layout, Rows):
            return [result]
        return [result[(slice(None),) * layout.axis + (slice(shard.number(rows)),)]]

    return replace(split, emit=emit) if isinstance(size, Open) else split
