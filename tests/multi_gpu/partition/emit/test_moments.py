"""The shards' deviations from their own means give the moments about the batch's mean."""

import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from multi_gpu.partition.emit.moments import merged_moment, own_deviations


@settings(max_examples=60)
@given(
    rows=st.lists(st.integers(0, 9), min_size=2, max_size=4).filter(any),
    offset=st.sampled_from([0.0, 1.0, -1e3, 1e5]),
    spread=st.sampled_from([0.0, 1.0, 1e3]),
    seed=st.integers(0, 99),
)
def test_no_digits_are_lost(rows, offset, spread, seed):
    x = np.random.default_rng(seed).normal(offset + 0.1, spread, (sum(rows), 3, 2)).astype("f")
    pieces = tf.split(x, rows)
    totals = [tf.reduce_sum(piece, (0, 1), keepdims=True) for piece in pieces]
    mean = sum(totals) / (3 * sum(rows))
    pairs = enumerate(zip(pieces, totals, strict=True))
    table = sum(own_deviations(*pair, index, len(rows)) for index, pair in pairs)
    deviations = x.astype("float64") - mean.numpy()
    first, second = (merged_moment(power, table, mean, pieces).numpy() for power in (1, 2))
    # Equal samples leave only the rounding of their mean, which is this large.
    last_digit = np.spacing(np.abs(x).max())
    np.testing.assert_allclose(first, deviations.mean((0, 1)), atol=1e-6 * (spread + last_digit))
    np.testing.assert_allclose(second, (deviations**2).mean((0, 1)), 2e-6, 1e-5 * last_digit**2)
    assert (second >= 0).all()
