import itertools

import numpy as np
import pytest
import tensorflow as tf

from gpu_matrix.cell.script.data import sources
from gpu_matrix.cell.workloads import Workload
from gpu_matrix.protocol import CellError
from multi_gpu.compat import keras

ROWS = np.arange(10.0)[:, None]
NAMES = "y sample_weight batch_size steps_per_epoch validation_data validation_split shuffle"


def sources_of(x, **given):
    defaults = dict.fromkeys([*NAMES.split(), "validation_steps", "validation_batch_size"])
    return sources(defaults | {"x": x} | given, seed=0)


def firsts(batches):
    return [np.ravel(tf.nest.flatten(batch)[0]).tolist() for batch in batches]


class InThrees(keras.utils.Sequence):
    ended = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return ROWS[3 * index : 3 * index + 3], ROWS[3 * index : 3 * index + 3]

    def on_epoch_end(self):
        self.ended += 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: (ROWS, {"y": ROWS, "batch_size": 3}),
        lambda: ({"a": tf.constant(ROWS)}, {"y": ROWS.tolist(), "batch_size": 3}),
        lambda: (tf.data.Dataset.from_tensor_slices((ROWS, ROWS)).batch(3), {}),
        lambda: (InThrees(), {}),
        lambda: ((InThrees()[index] for index in range(4)), {}),
    ],
    ids=["arrays", "named tensors and lists", "tf.data", "PyDataset", "generator"],
)
def test_every_kind_of_data_gives_the_same_batches(make):
    x, given = make()
    train, validation = sources_of(x, **given)
    workload = Workload(None, train.data, (), train.batch_size, seed=0, shuffle=False)
    assert firsts(workload.dataset(workload.epoch(0))) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    assert (workload.steps_per_epoch, validation) == (4, None)


def test_the_last_rows_are_split_off_as_keras_does():
    train, validation = sources_of(ROWS, y=ROWS, validation_split=0.25)
    assert firsts([train.data, validation.data]) == [list(range(7)), [7, 8, 9]]
    assert train.data[0].dtype == keras.backend.floatx()


def test_a_generator_that_fills_one_buffer_can_be_read_twice():
    def numbers(buffer):
        for buffer[:] in itertools.count():
            yield (buffer,)

    epoch = sources_of(numbers(np.zeros(1)), steps_per_epoch=3)[0].one_epoch()
    assert firsts(epoch) == firsts(epoch) == [[0], [1], [2]]


def test_an_endless_dataset_needs_a_number_of_steps():
    with pytest.raises(CellError, match="endless"):
        sources_of(tf.data.Dataset.range(2).batch(1).repeat())[0].one_epoch()
