"""Convolutions, pooling, losses, images and cuDNN: ops that treat each row on its own."""

from collections.abc import Iterator

from multi_gpu.partition.ir.layout import PRIVATE, SUM, WHOLE, Layout, Need, Rows, Sizes, Split
from multi_gpu.partition.ir.values import Node
from multi_gpu.partition.rules.arithmetic import broadcast_need
from multi_gpu.partition.rules.registry import axes_of, rule

# inputs → outputs. r: rows on the first axis; w: whole; s: the output's shape; +: a partial sum.
_ROW_WISE = {
    "r→r": """AvgPool AvgPool3D MaxPool MaxPool3D LRN DepthToSpace SpaceToDepth
        ExtractImagePatches ExtractVolumePatches""",
    "rw→r": """Conv Conv2D Conv3D DepthwiseConv2dNative Dilation2D ResizeArea ResizeBicubic
        ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad""",
    "rww→r": "MaxPoolV2",
    "rwww→r": "ScaleAndTranslate",
    "rr→r": "ResizeBicubicGrad ResizeBilinearGrad",
    "rrw→r": "InTopKV2",
    "rrww→r": "ScaleAndTranslateGrad",
    "rrr→r": "LRNGrad MaxPoolGrad MaxPoolGradGrad MaxPool3DGrad MaxPool3DGradGrad",
    "rrrww→r": "MaxPoolGradV2",
    "rr→rr": "SparseSoftmaxCrossEntropyWithLogits",
    "sr→r": "AvgPoolGrad AvgPool3DGrad",
    "swr→r": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "rwr→+": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    "r→+": "L2Loss",
}
_SIGNATURES = {op: signature for signature, ops in _ROW_WISE.items() for op in ops.split()}


@rule(" ".join(_SIGNATURES))
def _row_wise(node: Node) -> Iterator[Split]:
    inputs, outputs = _SIGNATURES[node.type].split("→")
    needs: dict[str, Need] = {"r": Rows(0), "w": WHOLE, "s": Sizes(node.outputs[0].dims, 0)}
    gives: dict[str, Layout] = {"r": Rows(0), "+": SUM}
    if node.type == "Conv" and node.attr("batch_dims") == 0:
        return
    yield Split([needs[role] for role in inputs], [gives[role] for role in outputs])


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node) -> Iterator[Split]:
    yield Split([broadcast_need(value, 0, rank=2) for value in node.inputs], [Rows(0)] * 2)


# How many trailing axes of the first operand each op works across.
_TRAILING = {
    1: "Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB AdjustHue AdjustSaturation",
    2: """Cholesky FFT2D IFFT2D RFFT2D IRFFT2D MatrixBandPart MatrixDeterminant MatrixDiagPartV3
        MatrixInverse""",
    3: "AdjustContrastv2",
}
_TRAILING_AXES = {op: count for count, ops in _TRAILING.items() for op in ops.split()}


@rule(" ".join(_TRAILING_AXES))
def _across_trailing_axes(node: Node) -> Iterator[Split]:
    for axis in range(node.inputs[0].rank - _TRAILING_AXES[node.type]):
        others = [WHOLE] * (len(node.inputs) - 1)
        yield Split([Rows(axis), *others], [Rows(axis)] * len(node.outputs))


@rule("BiasAdd BiasAddGrad")
def _bias(node: Node) -> Iterator[Split]:
    source = node.inputs[0]
    channel = 1 if node.attr("data_format") == b"NCHW" else source.rank - 1
    for axis in axes_of(source):
        if axis != channel and node.type == "BiasAdd":
            yield Split([Rows(axis), WHOLE], [Rows(axis)])
        elif axis != channel:
            yield Split([Rows(axis)], [SUM])


@rule("ImageProjectiveTransformV3")
def _projective_transform(node: Node) -> Iterator[Split]:
    transforms = WHOLE if node.inputs[1].dims[0] == 1 else Rows(0)
    yield Split([Rows(0), transforms, WHOLE, WHOLE], [Rows(0)])


@rule("ReverseSequence")
def _reverse_sequence(node: Node) -> Iterator[Split]:
    batch = Rows(node.attr("batch_dim") % node.inputs[0].rank)
    yield Split([batch, Rows(0)], [batch])


WITH_SCRATCH = ("CudnnRNN", "CudnnRNNV3", "CudnnRNNBackprop", "CudnnRNNBackpropV3")


@rule(" ".join(WITH_SCRATCH))
def _cudnn_rnn(node: Node) -> Iterator[Split]:
    if node.attr("dropout"):
        return
    with_lengths = node.type.endswith("V3")
    batch = Rows(0 if with_lengths and not node.attr("time_major") else 1)
    # A GRU has no cell state: it passes a dummy and gets one back.
    has_cell = node.attr("rnn_mode") == b"lstm"
    given: list[Need] = [batch, batch, batch if has_cell else WHOLE]
    results: list[Layout] = [batch, batch, batch if has_cell else PRIVATE]
    operands: list[Need] = [*given, WHOLE, *[Rows(0)] * with_lengths]
    scratch: list[Layout] = [PRIVATE] * (1 + with_lengths)
    if "Backprop" in node.type:
        yield Split([*operands, *results, *given, *scratch], [*results, SUM])
    else:
        yield Split(operands, [*results, *scratch])
