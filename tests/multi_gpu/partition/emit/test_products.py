"""Products whose shards have shapes that a CPU kernel of some releases gets wrong."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import to_multi_gpu
from multi_gpu.compat import graphs, keras, products

from ...conformance.harness import must_split, precision


@pytest.mark.parametrize("multiply", [tf.matmul, lambda a, b: tf.einsum("...ij,jk->...ik", a, b)])
def test_one_row_behind_another_batch_axis(all_devices, multiply):
    random = np.random.default_rng(0)
    x, weights = random.random((all_devices, 3, 6, 6), "f"), random.random((6, 6), "f")

    class HeadsFirst(keras.Model):
        def call(self, x):
            return tf.transpose(multiply(tf.transpose(x, [1, 0, 2, 3]), weights), [1, 0, 2, 3])

    with precision("float32"), must_split():
        found = to_multi_gpu(HeadsFirst(), all_devices).predict_on_batch(x)
    np.testing.assert_allclose(found, x @ weights, rtol=1e-5)


@pytest.mark.parametrize(
    ("equation", "left", "right", "gets_an_axis"),
    [
        (None, (3, 1, 2, 4), (4, 5), True),
        (None, (3, 1, 2, 4), (1, 1, 4, 5), True),
        (None, (3, 2, 2, 4), (4, 5), False),
        (None, (3, 1, 2, 4), (3, 1, 4, 5), False),
        (None, (3, 1, 2, 4), (1, 1, 1, 4, 5), False),
        (None, (1, 1, 2, 4), (4, 5), False),
        ("i...j,jk->ik...", (2, 3, 1, 4), (4, 5), True),
        ("...bij,bjk->b...ik", (3, 1, 2, 4), (1, 4, 5), True),
        ("...bij,bjk->b...ik", (3, 2, 2, 4), (2, 4, 5), False),
        ("abij,jk->abik", (3, 1, 2, 4), (4, 5), False),
        ("...ij,...jk->...ik", (3, 2, 4), (1, 1, 4, 5), False),
    ],
)
def test_only_those_shapes_get_another_axis(monkeypatch, equation, left, right, gets_an_axis):
    monkeypatch.setattr(products, "HAS_FAULTY_KERNEL", True)
    arrays = [np.random.default_rng(0).random(shape) for shape in (left, right)]
    ranks = []

    @tf.function(autograph=False)
    def product():
        with tf.device("CPU:0"):
            operands = list(map(tf.constant, arrays))
            op = (tf.einsum(equation, *operands) if equation else tf.matmul(*operands)).op

            def run(given):
                ranks.append(given[0].shape.rank)
                return graphs.copy_op(op, given, "product")

            return products.avoiding_faulty_kernel(op, operands, run)[0]

    expected = np.einsum(equation, *arrays) if equation else np.matmul(*arrays)
    np.testing.assert_allclose(product(), expected, rtol=1e-12)
    assert ranks == [len(left) + gets_an_axis]
