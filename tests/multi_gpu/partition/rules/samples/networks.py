"""Convolutions, pooling, losses, images and cuDNN."""

import functools

import tensorflow as tf

from .parts import CUBE, IMAGES, VOLUMES, indices, size

raw = tf.raw_ops
UNITS = 3


def steps(data_format, step):
    """Strides, or a window, in the order of the format's axes."""
    return [1 if axis in "NC" else step for axis in data_format]


def convolutions(data_format, x, kernel):
    options = {"input": x, "filter": kernel, "data_format": data_format}
    return [
        raw.Conv2D(**options, strides=steps(data_format, 2), padding="SAME"),
        raw.DepthwiseConv2dNative(**options, strides=steps(data_format, 1), padding="VALID"),
    ]


def pooling(data_format, x):
    window = steps(data_format, 2)
    options = {"ksize": window, "strides": window, "padding": "SAME", "data_format": data_format}
    return [raw.MaxPool(input=x, **options), raw.AvgPool(value=x, **options)]


def other_pooling(x):
    window = steps("NHWC", 2)
    options = {"ksize": window, "strides": window, "padding": "SAME"}
    pooled = raw.MaxPoolV2(input=x, **options)
    second = raw.MaxPoolGradGrad(orig_input=x, orig_output=pooled, grad=tf.cos(x), **options)
    return [pooled, tf.stop_gradient(second)]


def volumes(x, kernel):
    window = steps("NDHWC", 2)
    options = {"ksize": window, "strides": window, "padding": "SAME"}
    pooled = raw.MaxPool3D(input=x, **options)
    second = raw.MaxPool3DGradGrad(orig_input=x, orig_output=pooled, grad=tf.cos(x), **options)
    return [
        tf.nn.conv3d(x, kernel, [1] * 5, "SAME"),
        raw.AvgPool3D(input=x, **options),
        pooled,
        tf.stop_gradient(second),
        tf.stop_gradient(tf.extract_volume_patches(x, window, window, "SAME")),
    ]


def general_convolutions(x, kernel):
    options = {"filter": kernel, "strides": [1] * 4, "padding": "SAME"}
    results = [
        raw.Conv(input=x, **options),
        raw.Conv(input=tf.stack([x, -x, x * x]), **options, batch_dims=2),
    ]
    return list(map(tf.stop_gradient, results))


def neighbourhoods(x, kernel):
    ones, window = steps("NHWC", 1), steps("NHWC", 2)
    return [
        tf.nn.depth_to_space(tf.nn.space_to_depth(x, 2), 2),
        tf.nn.local_response_normalization(x, 1),
        tf.nn.dilation2d(x, kernel, ones, "SAME", "NHWC", ones),
        tf.stop_gradient(tf.image.extract_patches(x, window, window, ones, "VALID")),
    ]


def resizing(x):
    methods = ("bilinear", "nearest", "bicubic", "lanczos3")
    return [
        *(tf.image.resize(x, [9, 3], method) for method in methods),
        tf.stop_gradient(tf.image.resize(x, [9, 3], "area")),
    ]


def colours(x):
    results = [
        raw.HSVToRGB(images=raw.RGBToHSV(images=x)),
        raw.AdjustHue(images=x, delta=0.2),
        raw.AdjustSaturation(images=x, scale=0.5),
        raw.AdjustContrastv2(images=x, contrast_factor=2.0),
        raw.AdjustContrastv2(images=tf.stack([x, x * x, -x]), contrast_factor=2.0),
    ]
    return list(map(tf.stop_gradient, results))


def projections(x, noise):
    transforms = [1.0, 0, 0, 0, 1, 0, 0, 0] + noise * [0.2, 0.2, 1, 0.2, 0.2, 1, 0, 0]
    options = {"output_shape": tf.shape(x)[1:3], "fill_value": 0.0, "interpolation": "BILINEAR"}
    return [
        tf.stop_gradient(raw.ImageProjectiveTransformV3(images=x, transforms=each, **options))
        for each in (transforms, transforms[:1])
    ]


def scores(x):
    logits, labels = x[0], indices(x[1, :, 0], size(x, -1))
    return [
        tf.nn.softmax(x),
        tf.nn.log_softmax(x),
        tf.math.top_k(x, 3).values,
        tf.nn.l2_loss(x),
        raw.InTopKV2(predictions=logits, targets=labels, k=2),
        raw.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels).loss,
        raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=x[1]).loss,
        # TensorFlow's gradient for labels that are broadcast has the wrong shape.
        raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=tf.stop_gradient(x[1, :1])).loss,
    ]


def biases(x, bias):
    return [
        *(raw.BiasAdd(value=x, bias=bias, data_format=each) for each in ("NHWC", "NCHW")),
        raw.BiasAdd(value=x[:, 0, 0], bias=bias),
    ]


def cudnn_layers(x, state, weights):
    """An LSTM and a GRU, called as Keras calls them. `x` and `state` have the rows first."""
    results = []
    for mode, gates in (("lstm", 4), ("gru", 3)):
        params = weights[: gates * UNITS * (size(x, -1) + UNITS + 2)] - 0.5
        lengths = indices(x[:, 0, 0], size(x, 1)) + 1
        for op, order, options in (
            (raw.CudnnRNN, [1, 0, 2], {}),
            (raw.CudnnRNNV3, [1, 0, 2], {"sequence_lengths": lengths, "time_major": True}),
            (raw.CudnnRNNV3, [0, 1, 2], {"sequence_lengths": lengths, "time_major": False}),
        ):
            series, hidden = tf.transpose(x, order), tf.transpose(state[:, None], order)
            cell = tf.cos(hidden) if mode == "lstm" else 0.0
            outputs = op(
                input=series, input_h=hidden, input_c=cell, params=params, rnn_mode=mode, **options
            )
            results += outputs[: 3 if mode == "lstm" else 2]
    return results


CONVOLUTIONS = """Conv2D Conv2DBackpropFilter Conv2DBackpropInput DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput"""
POOLING = "MaxPool MaxPoolGrad AvgPool AvgPoolGrad"
KERNEL, CHANNELS_FIRST = (3, 3, 3, 3), (3, 3, 6, 6)

SAMPLES = {
    CONVOLUTIONS: (functools.partial(convolutions, "NHWC"), IMAGES, KERNEL),
    f"{CONVOLUTIONS}: channels first": (
        functools.partial(convolutions, "NCHW"),
        CHANNELS_FIRST,
        KERNEL,
    ),
    POOLING: (functools.partial(pooling, "NHWC"), IMAGES),
    f"{POOLING}: channels first": (functools.partial(pooling, "NCHW"), CHANNELS_FIRST),
    "MaxPoolV2 MaxPoolGradV2 MaxPoolGradGrad": (other_pooling, IMAGES),
    """Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 AvgPool3D AvgPool3DGrad MaxPool3D
    MaxPool3DGrad MaxPool3DGradGrad ExtractVolumePatches""": (volumes, VOLUMES, VOLUMES),
    "Conv": (general_convolutions, IMAGES, KERNEL),
    "SpaceToDepth DepthToSpace LRN LRNGrad Dilation2D ExtractImagePatches": (
        neighbourhoods,
        IMAGES,
        (3, 3, 3),
    ),
    """ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad ResizeArea
    ResizeBicubic ResizeBicubicGrad ScaleAndTranslate ScaleAndTranslateGrad""": (resizing, IMAGES),
    "RGBToHSV HSVToRGB AdjustHue AdjustSaturation AdjustContrastv2": (colours, IMAGES),
    "ImageProjectiveTransformV3": (projections, IMAGES, (3, 8)),
    """Softmax LogSoftmax TopKV2 L2Loss InTopKV2 SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits""": (scores, (3, 6, 6)),
    "BiasAdd BiasAddGrad": (biases, (3, 3, 6, 3), (3,)),
    "CudnnRNN CudnnRNNBackprop CudnnRNNV3 CudnnRNNBackpropV3": (
        cudnn_layers,
        CUBE,
        (3, UNITS),
        (4 * UNITS * (CUBE[-1] + UNITS + 2),),
    ),
}
