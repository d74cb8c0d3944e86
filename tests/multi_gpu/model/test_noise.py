"""A correct run prints no error and gives no warning."""

import numpy as np
import pytest
import tensorflow as tf

from multi_gpu import to_multi_gpu
from multi_gpu.compat import KERAS_3, keras
from multi_gpu.compat.models import TENSORFLOW_SERIES

from ..conformance.harness import assert_same, must_split, precision, uneven_count, variables_of
from ..conformance.models.parts import compiled
from ..conformance.registry import Draw

X = np.arange(12, dtype="float32").reshape(4, 3)


def saved_model(model, folder):
    tf.saved_model.save(model, folder)
    loaded = tf.saved_model.load(folder)
    return loaded.signatures["serving_default"](tf.constant(X))


def archive(model, folder):
    made = keras.export.ExportArchive()
    made.track(model)
    made.add_endpoint("serve", lambda x: model(x), [tf.TensorSpec((None, 3))])
    made.write_out(folder)
    loaded = tf.saved_model.load(folder)
    return loaded.serve(X)


def lite(model, _folder):
    if KERAS_3 and TENSORFLOW_SERIES == (2, 16):
        pytest.skip("this converter aborts the process on any Keras 3 model, wrapped or not")
    flat = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    interpreter = tf.lite.Interpreter(model_content=flat)
    [given], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(given["index"], X.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(given["index"], X)
    interpreter.invoke()
    return interpreter.get_tensor(result["index"])


@pytest.mark.parametrize(
    "export", [saved_model, pytest.param(archive, marks=pytest.mark.slow), lite]
)
def test_an_export_holds_the_plain_model_and_gives_no_warning(tmp_path, export):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    with must_split():
        found = export(to_multi_gpu(model, uneven_count(), shards=3), str(tmp_path))
    np.testing.assert_allclose(tf.nest.flatten(found)[0], model(X), rtol=1e-5)


def test_a_ctc_loss_on_two_batch_sizes_prints_no_error(capfd):
    def ctc(labels, logits):
        lengths = [tf.fill(tf.shape(logits)[:1], length) for length in (2, 5)]
        return tf.nn.ctc_loss(tf.cast(labels, tf.int32), logits, *lengths, False, blank_index=0)

    def weights(wrap):
        with precision("float32"):  # TensorFlow's CTC loss takes no other type
            model = keras.Sequential([keras.Input((5, 3)), keras.layers.Dense(4)])
            x, labels = Draw(13).normal(5, 3), np.arange(26).reshape(13, 2) % 3 + 1
            wrap(compiled(model, loss=ctc)).fit(x, labels, batch_size=7, shuffle=False, verbose=0)
            return variables_of(model)

    wrapped = weights(lambda model: to_multi_gpu(model, uneven_count()))
    assert "tfg.While" not in capfd.readouterr().err
    assert_same(wrapped, weights(lambda model: model), tolerance=1e-5)
