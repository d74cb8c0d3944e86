"""Reductions, products, linear algebra and random draws."""

import itertools

import tensorflow as tf

from .parts import CUBE, SQUARES, complex_from, indices, size

raw = tf.raw_ops
FLAG_PAIRS = list(itertools.product((False, True), repeat=2))
AXES = [([0, -1], False), (1, True), (-3, False), (None, False)]


def reductions(x):
    reducers = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
    return [
        *(reduce(x, *axes) for reduce in reducers for axes in AXES),
        *(tf.math.reduce_euclidean_norm(x, *axes) for axes in AXES),
        *(tf.reduce_prod(x + 0.5, *axes) for axes in AXES[:2]),
        *(tf.reduce_all(x > 0.2, *axes) for axes in AXES),
        *(tf.reduce_any(x > 0.9, *axes) for axes in AXES),
        *(find(x, axis) for find in (tf.argmax, tf.argmin) for axis in (0, 1, -1)),
    ]


def means_of_other_types(x):
    # Means of three multiples of three are exact in any float type.
    halves = [tf.cast(3 * indices(x, 9), dtype) for dtype in (tf.float16, tf.bfloat16)]
    return [tf.reduce_mean(each, 0) for each in (*halves, indices(x, 9))]


def along_axes(x):
    scans = (tf.cumsum, tf.math.cumprod, tf.math.cumulative_logsumexp)
    return [
        *(scan(x, -2) for scan in scans),
        tf.cumsum(x, 0, exclusive=True, reverse=True),
        *(tf.reverse(x, axes) for axes in ([0], [-1, 1])),
        tf.roll(x, 1, 1),
        tf.roll(x, [1, -1], [0, -1]),
    ]


def matrix_products(x, y, z):
    return [
        *(raw.MatMul(a=x[0], b=y, transpose_a=a, transpose_b=b) for a, b in FLAG_PAIRS),
        *(raw.BatchMatMul(x=x, y=tf.cos(x), adj_x=a, adj_y=b) for a, b in FLAG_PAIRS),
        *(raw.BatchMatMulV2(x=x, y=y[None], adj_x=a, adj_y=b) for a, b in FLAG_PAIRS),
        raw.BatchMatMulV2(x=z, y=x),
        *(raw.BatchMatMulV3(x=y, y=x, Tout=x.dtype, adj_x=a, adj_y=b) for a, b in FLAG_PAIRS),
    ]


def einsums(x, y):
    return [
        tf.einsum("...ij,ik->k...j", x, y),
        tf.einsum("bij,bkj->bik", x, tf.cos(x)),
        tf.einsum("...ij,...jk->...ik", x[:, None], x),
        tf.einsum("bij,jk->b", x, y),
        tf.einsum("bij->jb", x),
        tf.einsum("bii->bi", x),
    ]


def linear_algebra(x):
    positive = tf.matmul(x, x, transpose_b=True) + tf.eye(size(x, -1))
    return [
        tf.linalg.cholesky(positive),
        tf.linalg.det(positive),
        tf.linalg.inv(positive, adjoint=True),
        tf.linalg.band_part(x, 1, 0),
        tf.linalg.diag_part(x),
        # TensorFlow cannot trace the gradient of several diagonals with open sizes.
        tf.stop_gradient(tf.linalg.diag_part(x, k=(-1, 1))),
    ]


def fourier_transforms(x):
    z, signal = complex_from(x), tf.signal
    on_complex = (signal.fft, signal.ifft, signal.fft2d, signal.ifft2d)
    return [
        *(tf.math.real(transform(z)) for transform in on_complex),
        tf.math.real(raw.RFFT(input=x, fft_length=tf.shape(x)[-1:])),
        tf.math.real(raw.RFFT2D(input=x, fft_length=tf.shape(x)[-2:])),
        raw.IRFFT(input=z[..., :4], fft_length=tf.shape(x)[-1:]),
        raw.IRFFT2D(input=z[..., :4], fft_length=tf.shape(x)[-2:]),
    ]


def stateless_draws(x):
    shape, floats = tf.shape(x), (tf.float16, tf.bfloat16, tf.float32, tf.float64)
    samplers = (tf.random.stateless_uniform, tf.random.stateless_normal)
    return [
        *(sample(shape, [1, 2], dtype=dtype) for sample in samplers for dtype in floats),
        *(tf.random.stateless_uniform(shape, [3, 4], 0, 99, t) for t in (tf.int32, tf.int64)),
        tf.random.stateless_uniform(tf.shape(x, tf.int64), [5, 6], alg="philox"),
    ]


def raw_draws(x):
    return [
        tf.random.uniform(tf.shape(x), seed=1),
        tf.random.normal(tf.shape(x), seed=2),
        tf.random.uniform(tf.shape(x), 0, 99, tf.int32, seed=3),
    ]


SAMPLES = {
    "Sum Mean Max Min Prod EuclideanNorm All Any ArgMax ArgMin": (reductions, CUBE),
    "Mean: other types": (means_of_other_types, CUBE),
    "Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll": (along_axes, CUBE),
    "Select SelectV2 Mul ClipByValue Betainc": (
        lambda x, y: [
            x * y,
            tf.where(y > 0.5, x, 0.0),
            raw.Select(condition=x[:, 0, 0] > 0.5, x=x, y=-x),
            raw.Select(condition=x > 0.5, x=x, y=-x),
            raw.Select(condition=x[0, 0, 0] > 0.5, x=x, y=-x),
            tf.stop_gradient(raw.ClipByValue(t=x, clip_value_min=0.3, clip_value_max=0.7)),
            tf.stop_gradient(raw.Betainc(a=2.0, b=3.0, x=x)),
        ],
        CUBE,
        (6, 1),
    ),
    "Bitcast EnsureShape": (
        lambda x: [
            tf.bitcast(x, tf.int32),
            tf.bitcast(tf.bitcast(x, tf.int16), tf.uint32),
            tf.ensure_shape(x, [None, *CUBE[1:]]),
        ],
        CUBE,
    ),
    "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3": (
        matrix_products,
        SQUARES,
        (6, 6),
        (3, 1, 3, 6),
    ),
    "Einsum": (einsums, SQUARES, (6, 3)),
    "Cholesky MatrixDeterminant MatrixInverse MatrixBandPart MatrixDiagPartV3": (
        linear_algebra,
        (3, 6, 3, 3),
    ),
    "FFT IFFT FFT2D IFFT2D RFFT IRFFT RFFT2D IRFFT2D": (fourier_transforms, (3, 6, 3, 6)),
    # Fifteen samples a row, so that shards start part-way through a Philox counter.
    "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2": (
        stateless_draws,
        (3, 3, 5),
    ),
    "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2: raw ops": (
        raw_draws,
        (6, 3, 5),
    ),
}
