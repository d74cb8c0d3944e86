"""Keras's own layers, many to a model."""

import sys
import tempfile
from unittest import mock

import tensorflow as tf

from multi_gpu.compat import KERAS_3, keras

from ..registry import FLOAT32, case
from .inputs import featurised
from .parts import NEEDS_KERAS_3, compiled, if_present, joined, keras_3_up_to, layers, regression


def side_by_side(draw, shape, branches):
    inputs = keras.Input(shape)
    stem = layers.Dense(shape[-1])(inputs)
    model = joined(inputs, [branch(stem) for branch in branches])
    return model, (draw.normal(*shape), draw.normal(2))


@case()
def activations_and_reshaping(draw):
    branches = [
        layers.ELU(),
        layers.LeakyReLU(),
        layers.PReLU(),
        layers.ReLU(max_value=1.0),
        layers.Softmax(),
        layers.Identity(),
        layers.Permute((2, 1)),
        layers.Reshape((2, -1)),
        layers.Rescaling(0.5, offset=1.0),
        layers.Lambda(lambda x: x * x),
        layers.ActivityRegularization(l1=0.01, l2=0.01),
        layers.EinsumDense("abc,cd->abd", (3, 2), bias_axes="d"),
        layers.TimeDistributed(layers.Dense(2)),
        lambda x: layers.RepeatVector(2)(layers.Flatten()(x)),
        *if_present("ThresholdedReLU", 0.1),
        *if_present("TernaryDense", 2),
    ]
    return side_by_side(draw, (3, 4), branches)


@case()
def merging(draw):
    inputs = [keras.Input((3,)), keras.Input((3,))]
    pair = [layers.Dense(4)(tensor) for tensor in inputs]
    merges = [
        layers.Add(),
        layers.Average(),
        layers.Dot(axes=1, normalize=True),
        layers.Maximum(),
        layers.Minimum(),
        layers.Multiply(),
        layers.Subtract(),
    ]
    model = joined(inputs, [merge(pair) for merge in merges])
    return model, ((draw.normal(3), draw.normal(3)), draw.normal(2))


def of_rank(rank, **arguments):
    return [
        layer for name, args in arguments.items() for layer in if_present(f"{name}{rank}D", *args)
    ]


def convolutions(draw, rank):
    branches = [
        *of_rank(rank, Conv=(2, 2), DepthwiseConv=(2,), SeparableConv=(2, 2)),
        *of_rank(rank, Cropping=(1,), UpSampling=(2,), ZeroPadding=(1,), SpatialDropout=(0.5,)),
        *of_rank(rank, GlobalAveragePooling=(), GlobalMaxPooling=(), LocallyConnected=(2, 3)),
        getattr(layers, f"Conv{rank}DTranspose")(1, 2, strides=2),
    ]
    return side_by_side(draw, (*[4] * rank, 2), branches)


@case()
def convolutions_1d(draw):
    return convolutions(draw, 1)


@case()
def convolutions_2d(draw):
    return convolutions(draw, 2)


@case()
def convolutions_3d(draw):
    return convolutions(draw, 3)


# On a CPU these go through float32 kernels, or XLA.
@case(**FLOAT32)
def dilated_and_grouped_convolutions(draw):
    flat = layers.Reshape((25, 4))
    branches = [
        layers.Conv2D(2, 2, dilation_rate=2, padding="same"),
        layers.Conv2D(4, 2, groups=2),
        layers.DepthwiseConv2D(2, dilation_rate=2),
        lambda x: layers.Conv1D(2, 2, dilation_rate=3, padding="causal")(flat(x)),
    ]
    return side_by_side(draw, (5, 5, 4), branches)


# TensorFlow has no float64 kernels for the gradients of several of these.
@case(**FLOAT32)
def pooling(draw):
    def pools(rank):
        reshape = layers.Reshape({1: (16, 2), 2: (4, 4, 2), 3: (4, 2, 2, 2)}[rank])
        sizes = dict.fromkeys(
            ["AveragePooling", "MaxPooling", "AdaptiveAveragePooling", "AdaptiveMaxPooling"], (2,)
        )
        return [lambda x, pool=pool: pool(reshape(x)) for pool in of_rank(rank, **sizes)]

    return side_by_side(draw, (16, 2), [*pools(1), *pools(2), *pools(3)])


@case()
def normalization(draw):
    branches = [
        layers.BatchNormalization(),
        layers.BatchNormalization(axis=1, center=False, scale=False),
        layers.BatchNormalization(trainable=False),
        layers.GroupNormalization(groups=2),
        layers.LayerNormalization(),
        layers.UnitNormalization(),
        layers.Normalization(mean=[0.5] * 4, variance=[2.0] * 4),
        *if_present("RMSNormalization"),
    ]
    return side_by_side(draw, (3, 2, 4), branches)


# Keras 2.15's layer branches on a tensor in Python, so plain Keras can only train it eagerly.
@case(unsplit=None if KERAS_3 else "an eager step has no graph to split")
def spectral_normalization(draw):
    layer = layers.SpectralNormalization(layers.Dense(2))
    return regression(draw, layer, run_eagerly=not KERAS_3)


# Keras 2 uses its fused kernel only in float32.
@case(**FLOAT32)
def fused_batch_norm(draw):
    return side_by_side(draw, (3, 3, 2), [layers.BatchNormalization(momentum=0.9)])


@case()
def noise(draw):
    branches = [
        layers.AlphaDropout(0.3),
        layers.Dropout(0.5, seed=3),
        layers.Dropout(0.5, noise_shape=(None, 1, 4)),
        layers.Dropout(0.5, noise_shape=(1, 3, 4)),
        layers.GaussianDropout(0.3),
        layers.GaussianNoise(0.3),
    ]
    return side_by_side(draw, (3, 4), branches)


@case()
def attention(draw):
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    scored = layers.Embedding(9, 4)(tokens) if keras_3_up_to(11) else x  # it cannot mask these two
    branches = [
        layers.MultiHeadAttention(2, 2, dropout=0.25)(x, x, use_causal_mask=True),
        layers.Attention(use_scale=True, dropout=0.25)([scored, scored]),
        layers.AdditiveAttention()([scored, scored]),
        *[layer(x, x) for layer in if_present("GroupQueryAttention", 2, 2, 1)],
    ]
    pooled = [layers.GlobalAveragePooling1D()(branch) for branch in branches]
    return joined(tokens, pooled), (draw.padded_tokens(9, 5), draw.normal(2))


class OrderlyLSTM(layers.LSTM):
    """Keras 2 lets the loop's turns overlap, and then draws their masks in any order."""

    def __call__(self, *args, **kwargs):
        v1 = sys.modules["tensorflow.compat.v2"].compat.v1  # the module that Keras 2 calls
        loop = v1.while_loop

        def in_order(*args, **options):
            return loop(*args, **options | {"parallel_iterations": 1})

        with mock.patch.object(v1, "while_loop", in_order):
            return super().__call__(*args, **kwargs)


@case(unsplit=None if KERAS_3 else "Keras 2 draws from a stateful op inside the loop")
def recurrent_with_masks_and_dropout(draw):
    inputs = keras.Input((4, 2))
    lstm = (layers.LSTM if KERAS_3 else OrderlyLSTM)(2, dropout=0.25, recurrent_dropout=0.25)
    model = joined(inputs, [layers.Bidirectional(lstm)(layers.Masking()(inputs))])
    return model, (draw.normal(4, 2) * (draw.padded_tokens(9, 4) > 0)[..., None], draw.normal(2))


@case()
def encoder_decoder_cells(draw):
    inputs = keras.Input((3, 2))
    _, state = layers.RNN(layers.GRUCell(2), return_state=True, go_backwards=True)(inputs)
    decoded = layers.SimpleRNN(2, return_sequences=True, unroll=True)(inputs, initial_state=state)
    stack = layers.StackedRNNCells([layers.SimpleRNNCell(2), layers.LSTMCell(2)])
    return joined(inputs, [layers.RNN(stack)(decoded)]), (draw.normal(3, 2), draw.normal(2))


@case()
def convolutional_lstms(draw):
    def conv_lstm(rank):
        reshape = layers.Reshape((2, *{1: (8,), 2: (4, 2), 3: (2, 2, 2)}[rank], 1))
        return lambda x: getattr(layers, f"ConvLSTM{rank}D")(1, 2)(reshape(x))

    return side_by_side(draw, (2, 8), [conv_lstm(rank) for rank in (1, 2, 3)])


@case()
def embeddings_with_sparse_gradients(draw):
    tokens = keras.Input((3,), dtype="int32")
    shared = layers.Embedding(11, 2)
    branches = [shared(tokens), shared(layers.Lambda(lambda ids: ids[:, ::-1] // 2)(tokens))]
    for tied in if_present("ReversibleEmbedding", 11, 2):
        branches.append(tied(tied(tokens), reverse=True))
    model = compiled(joined(tokens, branches), keras.optimizers.Adam(0.01))
    return model, (draw.integers(11, 3), draw.normal(2))


@case()
def categories_and_text(draw):
    text, number, value = (keras.Input((1,), dtype=t) for t in ("string", "int32", "float32"))
    vocabulary = ["red", "green", "blue"]
    vectorise = layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=3)
    indices = [
        layers.StringLookup(vocabulary=vocabulary)(text),
        layers.Reshape((3,))(vectorise(text)),  # Old Keras 3 loses the length in a graph
        layers.IntegerLookup(vocabulary=[1, 2, 4])(number),
        layers.Hashing(5)(text),
        layers.HashedCrossing(5)((number, number)),
        layers.Discretization([-0.5, 0.5])(value),
    ]
    embed = layers.Embedding(6, 2)
    branches = [*map(embed, indices), layers.Dense(2)(layers.CategoryEncoding(5)(number))]
    words = draw.words([*vocabulary, "red blue", "grey"], 1)
    x = (words, draw.integers(5, 1), draw.normal(1).astype("float32"))
    return joined([text, number, value], branches), (x, draw.normal(2))


def augmented(draw, augmentations):
    """The layers compute in float32, as most of them must, whatever the rest of the model does."""
    images = keras.Input((8, 8, 3), dtype="float32")
    project = layers.Conv2D(2, 2, activation="tanh")
    branches = [
        layers.GlobalAveragePooling2D()(project(layers.Rescaling(1 / 255)(augment(images))))
        for augment in augmentations
    ]
    x = (255 * draw.uniform(8, 8, 3)).astype("float32")
    return joined(images, [*branches, branches[0]]), (x, draw.normal(2))


def in_float32(**arguments):
    return [
        layer
        for name, args in arguments.items()
        for layer in if_present(name, *args, dtype="float32")
    ]


# Rotation fails in plain Keras when floatx is float64.
@case(**FLOAT32)
def image_geometry(draw):
    augmentations = in_float32(
        CenterCrop=(6, 6),
        Resizing=(5, 6),
        RandomCrop=(6, 6),
        RandomFlip=(),
        RandomRotation=(0.2,),
        RandomTranslation=(0.2, 0.2),
        RandomZoom=(0.2,),
        RandomShear=(0.2, 0.2),
        RandomErasing=(),
    )
    return augmented(draw, augmentations)


# These fail in plain Keras when floatx is float64.
@case(
    unsupported="Keras 3 dropped these layers" if KERAS_3 else None,
    unsplit="the size of the images is drawn anew at each step",
    **FLOAT32,
)
def random_image_sizes(draw):
    return augmented(draw, in_float32(RandomHeight=(0.2,), RandomWidth=(0.2,)))


@case()
def image_colour(draw):
    augmentations = in_float32(
        RandomBrightness=(0.2,),
        RandomContrast=(0.2,),
        AutoContrast=(),
        RandomColorDegeneration=(0.5,),
        RandomGrayscale=(),
        RandomHue=(0.3,),
        RandomInvert=(0.5,),
        RandomPosterization=(4,),
        RandomSaturation=(0.3,),
        RandomSharpness=(0.5,),
        Solarization=(0.2, 0.5),
    )
    if hasattr(layers, "Pipeline"):
        augmentations.append(layers.Pipeline(in_float32(RandomColorJitter=((0, 255), 0.2, 0.2))))
    return augmented(draw, augmentations)


@case()
def image_mixing(draw):
    """These layers blend each image with other rows of the batch."""
    return augmented(draw, in_float32(RandomFlip=(), MixUp=(), CutMix=(), Mosaic=()))


@case(costly=True)
def image_warps_and_histograms(draw):
    augmentations = in_float32(
        RandomFlip=(),
        Equalization=((0, 255), 8),
        ContrastLimitedAdaptiveHistogramEqualization=((0, 255), 4.0, (2, 2)),
        RandomGaussianBlur=(),
        RandomPerspective=(),
    )
    return augmented(draw, augmentations)


# In a graph of open batch size, all rows share one distortion.
@case(costly=True, unsplit="the size of its blur kernel is drawn at random")
def elastic_transform(draw):
    return augmented(draw, in_float32(RandomFlip=(), RandomElasticTransform=()))


# These rotate too.
@case(costly=True, **FLOAT32)
def image_policies(draw):
    return augmented(
        draw, in_float32(RandomFlip=(), RandAugment=((0, 255), 1), AugMix=((0, 255), 1, 1))
    )


@case(unsupported="this Keras cannot train the layer" if keras_3_up_to(8) else NEEDS_KERAS_3)
def saved_model_as_a_layer(draw):
    module = tf.Module()
    module.kernel = tf.Variable(draw.generator.normal(size=(4, 4)))
    module.serve = tf.function(
        lambda x: tf.tanh(x @ module.kernel), input_signature=[tf.TensorSpec((None, 4), "float64")]
    )
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        return regression(draw, layers.TFSMLayer(folder))


@case(unsupported=None if hasattr(layers, "MaxNumBoundingBoxes") else "this Keras lacks the layer")
def bounding_boxes(draw):
    limit = layers.MaxNumBoundingBoxes(2, bounding_box_format="xyxy")

    def featurise(x, table):
        boxes = {"boxes": x, "labels": x[..., 0]}
        limited = limit({"images": x[..., None], "bounding_boxes": boxes})["bounding_boxes"]
        return tf.cast(tf.reshape(limited["boxes"], (-1, 8)), table.dtype) @ table[:8]

    return featurised(draw, draw.uniform(3, 4), featurise, limit)


# The float32 spectrograms hold matrix products, whose rounding depends on the number of rows.
@case(**FLOAT32)
def audio(draw):
    samples = keras.Input((32,))
    mel = if_present("MelSpectrogram", 16, 8, num_mel_bins=3, power_to_db=False)
    stft = if_present("STFTSpectrogram", "magnitude", 8, 8, window=None)  # a window needs SciPy
    branches = [
        layers.Dense(2)(samples),
        layers.Dense(2)(samples),
        *[layer(samples) for layer in mel],
        *[layer(layers.Reshape((32, 1))(samples)) for layer in stft],
    ]
    return joined(samples, branches), (0.1 * draw.normal(32), draw.normal(2))
