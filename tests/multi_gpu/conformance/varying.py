"""Models whose batches all have other shapes, or whose work has a size that depends on the data.

Each function gives a compiled model and `batch(size)`, which makes a batch of 8 rows or graphs.
"""

import numpy as np
import tensorflow as tf

from multi_gpu.compat import keras

from .models.parts import compiled, layers
from .registry import Draw

ROWS = 8
VARYING = {}


def varying(build):
    VARYING[build.__name__] = build
    return build


def dataset_of(batches):
    """With None for each size that differs between the batches, as `padded_batch` has it."""

    def common(*leaves):
        specs = [tf.type_spec_from_value(leaf) for leaf in leaves]
        return specs[0].most_specific_common_supertype(specs[1:])

    signature = tf.nest.map_structure(common, *batches)
    data = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=signature)
    return data.apply(tf.data.experimental.assert_cardinality(len(batches)))


class Net(keras.Model):
    """Dense layers of these widths, put together by `forward`."""

    def __init__(self, forward, *shapes):
        super().__init__()
        self.forward = forward
        self.dense = [layers.Dense(width, activation="tanh") for _, width in shapes]
        self.dropout = layers.Dropout(0.2)
        for layer, (inputs, _) in zip(self.dense, shapes, strict=True):
            layer(tf.zeros((1, inputs), keras.backend.floatx()))
        self.built = True
        compiled(self)

    def call(self, x, training=None):
        return self.forward(x, lambda h: self.dropout(h, training=training), *self.dense)


def steps_and_targets(size):
    draw = Draw(ROWS)
    return draw.normal(size, 4), draw.normal(2)


@varying
def transformer(blocks=1):
    ids = keras.Input((None,), dtype="int32")
    h = layers.Embedding(30, 8, mask_zero=True)(ids)
    for _ in range(blocks):
        attention = layers.MultiHeadAttention(2, 4, dropout=0.1)
        h = layers.LayerNormalization()(h + attention(h, h, use_causal_mask=True))
        h = h + layers.Dropout(0.1)(layers.Dense(8)(layers.Dense(16, activation="gelu")(h)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = compiled(keras.Model(ids, layers.Dense(30)(h)), loss=loss)
    return model, lambda size: (Draw(ROWS).padded_tokens(30, size), Draw(ROWS).integers(30, size))


@varying
def convolutions():
    images = keras.Input((None, None, 2))
    h = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same", use_bias=False)(images))
    h = h + layers.Conv2D(4, 3, padding="same")(layers.Dropout(0.2)(h))
    h = layers.GlobalAveragePooling2D()(layers.Conv2D(4, 2, strides=2, activation="tanh")(h))
    model = compiled(keras.Model(images, layers.Dense(2)(h)))
    return model, lambda size: (Draw(ROWS).normal(size + 1, 2 * size, 2), Draw(ROWS).normal(2))


@varying
def recurrent():
    stack = [layers.Masking(), layers.LSTM(4, return_sequences=True), layers.GRU(2)]
    return compiled(keras.Sequential([keras.Input((None, 4)), *stack])), steps_and_targets


@varying
def stretched():
    """Its second input has one step or as many as the first, so only the step knows a broadcast."""

    def forward(x, dropout, first, second):
        return tf.reduce_mean(dropout(first(x[0]) * second(x[1])), 1)

    def batch(size):
        x, y = steps_and_targets(size)
        return (x, np.cos(x[:, : size if size % 2 else 1])), y

    return Net(forward, (4, 2), (4, 2)), batch


@varying
def graph_network():
    def forward(x, dropout, embed, message, update, head):
        nodes, edges, weights, graph = x
        h = embed(nodes)
        sent = message(tf.concat([tf.gather(h, edges[:, 0]), tf.gather(h, edges[:, 1])], 1))
        received = tf.math.unsorted_segment_sum(sent * weights, edges[:, 1], tf.shape(h)[0])
        return head(tf.math.segment_mean(h + dropout(update(received)), graph))

    def batch(size):
        graph = np.sort(np.arange(ROWS * size + 1, dtype="int32") % ROWS)
        # The smallest batch has fewer edges than there are devices.
        nodes, edges = Draw(len(graph)), Draw(11 * size - 9)
        x = nodes.normal(4), edges.integers(len(graph), 2), edges.normal(1), graph
        return x, Draw(ROWS).normal(2)

    return Net(forward, (4, 8), (16, 8), (8, 8), (8, 2)), batch


@varying
def dense_adjacency():
    def forward(x, dropout, first, second):
        return second(x[1] @ dropout(first(x[0])))

    def batch(size):
        draw = Draw(4 * size)
        return (draw.normal(4), draw.uniform(4 * size) / size), draw.normal(2)

    return Net(forward, (4, 8), (8, 2)), batch


@varying
def top_k_experts():
    def forward(x, dropout, embed, gate, head, *experts):
        tokens = tf.reshape(embed(x), [-1, 8])
        weights, chosen = tf.math.top_k(gate(tokens), 2)
        total = tf.zeros_like(tokens)
        for index, (up, down) in enumerate(zip(experts[::2], experts[1::2], strict=True)):
            places = tf.where(tf.equal(chosen, index))
            result = down(up(tf.gather(tokens, places[:, 0])))
            result *= tf.gather_nd(weights, places)[:, None]
            total = tf.tensor_scatter_nd_add(total, places[:, :1], result)
        return head(tf.reduce_mean(tf.reshape(dropout(total), [tf.shape(x)[0], -1, 8]), 1))

    return Net(forward, (4, 8), (8, 3), (8, 2), *[(8, 64), (64, 8)] * 3), steps_and_targets


@varying
def einsum_experts():
    def forward(x, dropout, gate, head, *experts):
        tokens = tf.reshape(x, [-1, 4])
        scores = gate(tokens)
        pick = tf.one_hot(tf.argmax(scores, 1), 2, dtype=x.dtype)
        slot = tf.cast(tf.reduce_sum(tf.cumsum(pick, exclusive=True) * pick, 1), tf.int32)
        route = pick[:, :, None] * tf.one_hot(slot, 44, dtype=x.dtype)[:, None]
        sent = tf.unstack(tf.einsum("td,tec->ecd", tokens, route))
        done = [
            down(up(part)) for up, down, part in zip(experts[::2], experts[1::2], sent, strict=True)
        ]
        total = tf.einsum("ecd,tec->td", tf.stack(done), route * scores[:, :, None])
        return head(tf.reduce_mean(tf.reshape(total, [tf.shape(x)[0], -1, 4]), 1))

    return Net(forward, (4, 2), (4, 2), *[(4, 256), (256, 4)] * 2), steps_and_targets


@varying
def selected_rows():
    """In most batches, some device has none of the rows that the convolution gets."""

    def forward(x, dropout, first, head):
        kept = tf.boolean_mask(first(x), tf.reduce_sum(x, [1, 2]) > 0)
        kernel = tf.tile(first.kernel[None, :2, :2], [3, 1, 1])
        pooled = tf.reduce_sum(tf.nn.conv1d(kept, kernel, 1, "SAME"), [0, 1])
        return head(tf.reduce_mean(x, 1)) * tf.sin(pooled)

    return Net(forward, (4, 2), (4, 2)), steps_and_targets


@varying
def mapped_rows():
    def forward(x, dropout, first, wide, head):
        def one(row):
            return tf.reduce_sum(wide(tf.boolean_mask(row, row[:, 0] > 0)), 0)

        return head(tf.map_fn(one, first(x)))

    return Net(forward, (4, 8), (8, 64), (64, 2)), steps_and_targets


@varying
def branch_across_rows():
    def forward(x, dropout, first, wide, head):
        h = first(x)
        centred, scaled = (lambda: wide(h - tf.reduce_mean(h, 0))), (lambda: wide(h) * tf.norm(h))
        return head(tf.reduce_mean(tf.cond(tf.reduce_sum(x[0]) > 0, centred, scaled), 1))

    return Net(forward, (4, 8), (8, 64), (64, 2)), steps_and_targets


@varying
def loop_across_rows():
    def forward(x, dropout, first, inner, head):
        def turn(count, h):
            return count + 1, inner(h - tf.reduce_mean(h, 0))

        return head(tf.reduce_mean(tf.while_loop(lambda n, _: n < 3, turn, (0, first(x)))[1], 1))

    return Net(forward, (4, 16), (16, 16), (16, 2)), steps_and_targets


@varying
def ragged_rows():
    def forward(x, dropout, first, head):
        return head(tf.reduce_sum(x.with_flat_values(first(x.flat_values)), 1))

    def batch(size):
        x, y = steps_and_targets(size)
        return tf.RaggedTensor.from_tensor(x, size - np.arange(ROWS) % 2), y

    return Net(forward, (4, 32), (32, 2)), batch


def sparse_batch(size):
    draw = Draw(ROWS)
    x = draw.normal(50) * (np.arange(50) < size)
    return tf.sparse.from_dense(x), draw.normal(2)


@varying
def sparse_dense():
    stack = [keras.Input((50,), sparse=True), layers.Dense(16, activation="tanh"), layers.Dense(2)]
    return compiled(keras.Sequential(stack)), sparse_batch


@varying
def sparse_product():
    def forward(x, dropout, first, head):
        return head(
            tf.sparse.sparse_dense_matmul(x, tf.convert_to_tensor(first.kernel)) + first.bias
        )

    return Net(forward, (50, 16), (16, 2)), sparse_batch
