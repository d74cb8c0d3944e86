from unittest import mock

import pytest

from multi_gpu import ExactResume
from multi_gpu.callbacks import workers
from multi_gpu.compat import keras

from .runs import STEPS, classifier, fit


def kinds(callbacks):
    return [type(callback).__name__ for callback in getattr(callbacks, "callbacks", callbacks)]


@pytest.mark.parametrize("is_chief", [True, False])
def test_a_callback_list_is_fitted_to_the_workers_as_a_list_is(tmp_path, monkeypatch, is_chief):
    cluster = mock.Mock(is_chief=is_chief, **{"copy_from_chief.return_value": 0})
    monkeypatch.setattr(workers, "current_cluster", lambda: cluster)
    model = classifier()
    given = [
        keras.callbacks.CSVLogger(str(tmp_path / "log.csv")),
        keras.callbacks.BackupAndRestore(str(tmp_path / "state"), delete_checkpoint=False),
    ]
    container = keras.callbacks.CallbackList(given, model=model)
    own = workers.callbacks_for_this_worker(container, model)
    expected = ["_KeepEqual", *["CSVLogger"] * is_chief, "ExactResume"]
    assert kinds(own) == kinds(workers.callbacks_for_this_worker(given)) == expected
    assert kinds(workers.callbacks_for_this_worker([container])) == expected
    assert container.callbacks == given
    assert workers.callbacks_for_this_worker(own, model) is own

    model.history = keras.callbacks.History()
    fit(model, own, epochs=1)
    assert cluster.copy_from_chief.call_count == 1
    assert ExactResume(tmp_path / "state").saved_position() == (1, 0, STEPS)
