"""Follows the model files that a program writes and reads.

Each side writes its own. The follower then loads the leader's as the user would after an upgrade,
and compares what it has loaded with its own model, which has the leader's weights.
"""

import functools
import glob
import inspect
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from gpu_matrix.cell import frames, seeds
from gpu_matrix.cell.replay import batches, rounding
from gpu_matrix.cell.replay.snapshot import Snapshot
from gpu_matrix.cell.replay.state import Touched
from gpu_matrix.cell.replay.watcher import Watcher
from gpu_matrix.cell.reports import described
from gpu_matrix.protocol import SavedFile
from multi_gpu import unwrap
from multi_gpu.compat import backing_variable, execution, keras, models, probing

Original = Callable[..., Any]
# It loads a file for something that was saved, and returns the outcome and its detail.
Load = Callable[[Any, Path], tuple[str, str]]

_WITHOUT_OPTIMIZER = {
    "same": " (With compile=False it loads, and predicts the same.)",
    "differs": " (With compile=False it loads, but predicts other values.)",
    "loads": " (With compile=False it loads.)",
}


class ModelFiles:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._load_model = keras.models.load_model
        writers: list[tuple[Any, str, Load]] = [
            (keras.Model, "save", self._try_model),
            (keras.Model, "save_weights", self._try_weights),
            (keras.Model, "export", self._try_export),
            (tf.saved_model, "save", self._try_export),
            (tf.train.Checkpoint, execution.CHECKPOINT_METHOD, self._try_checkpoint),
            *((module, "save_model", self._try_model) for module in _exporters("save_model")),
        ]
        for owner, name, load in writers:
            watcher.hook(owner, name, functools.partial(self._save, load))
        watcher.hook(keras.Model, "load_weights", self._follow_load_weights)
        for module in _exporters("load_model"):
            watcher.hook(module, "load_model", self._follow_load_model)

    def _save(self, load: Load, original: Original, *args: Any, **kwargs: Any) -> Any:
        watcher = self._watcher
        names = [
            value for name, value in kwargs.items() if re.search("model|obj|path|dir|prefix", name)
        ]
        saved, path = [*args, *names, None, None][:2]
        # BackupAndRestore writes other files in each release, and none of them is the user's.
        is_wanted = not frames.is_called_by_keras() or frames.is_inside("ModelCheckpoint")
        if not (watcher.follows and is_wanted and isinstance(path, str | os.PathLike)):
            with watcher.muted():
                return original(*args, **kwargs)
        path, model = Path(path), unwrap(saved) if isinstance(saved, keras.Model) else None
        if watcher.runs_alone("save"):
            watcher.order.keep("save", model, None)
            with watcher.muted():
                return original(*args, **kwargs)
        call = watcher.begin("save", model, path.suffix)
        with watcher.aside():
            if model is not None:
                watcher.state.agree(call, Touched([model]), "the program")
            started = time.time()
            result = original(*args, **kwargs)
            if call.count == 1 and watcher.side.request.tries_files:
                with seeds.preserved():
                    call.file = self._try(load, model or saved, path, started)
                watcher.side.keep_host_informed(call, at_once=True)
        return result

    def _try(self, load: Load, saved: Any, path: Path, started: float) -> SavedFile | None:
        side = self._watcher.side
        copy = side.folder / "files" / path.name
        if side.leads:
            copy.parent.mkdir()
            # A checkpoint or a sharded file is several files, whose names all start alike.
            for part in path.parent.glob(glob.escape(path.name.partition(".")[0]) + "*"):
                if part == path and part.is_dir():
                    shutil.copytree(part, copy)
                elif part.is_file() and part.stat().st_mtime >= started - 1:
                    shutil.copyfile(part, copy.with_name(part.name))
        copy = copy.with_name(side.event("has written a file", name=path.name)["name"])
        outcome, detail = ("", "") if side.leads else _attempt(load, saved, copy)
        if side.answer(outcome=outcome)["outcome"] in ("fails", "differs"):
            own = _attempt(load, saved, copy) if side.leads else ("", "")
            own = side.event("has read its own file", found=own)["found"]
            if own[0] in ("fails", "differs"):  # It is then no change.
                outcome, detail = "not tried", own[1]
        if side.leads:
            shutil.rmtree(copy.parent)
        return SavedFile(outcome, path.name, detail)

    def _try_model(self, model: keras.Model, path: Path) -> tuple[str, str]:
        def read(compiled: bool, *_: Any) -> tuple[str, str]:
            # The file was written a moment ago from the user's own model, Lambda layers and all.
            objects = _custom_objects(model)
            loaded = self._load_model(str(path), objects, compile=compiled, safe_mode=False)
            return self._compare(model, lambda x: loaded(x, training=False), loaded)

        outcome, detail = _attempt(read, True, path)
        if outcome == "fails":
            detail += _WITHOUT_OPTIMIZER.get(_attempt(read, False, path)[0], "")
        return outcome, detail

    def _try_weights(self, model: keras.Model, path: Path) -> tuple[str, str]:
        state, weights = _state_of(model), list(map(backing_variable, model.weights))
        try:
            for variable in (each for each in weights if each.dtype.is_floating):
                variable.assign(tf.fill(variable.shape, tf.cast(np.nan, variable.dtype)))
            model.load_weights(str(path))
            loaded = Snapshot()
            before, after = ([each.value(v) for v in weights] for each in (state, loaded))
            return _compare(before, after, model)
        finally:
            state.restore()

    def _try_export(self, saved: Any, path: Path) -> tuple[str, str]:
        if not path.is_dir():  # It is for another runtime, such as ONNX.
            return "not tried", "it is no SavedModel"
        loaded = tf.saved_model.load(str(path))
        if isinstance(saved, keras.Model) and hasattr(loaded, "serve"):
            return self._compare(saved, loaded.serve)
        return "loads", ""

    def _try_checkpoint(self, checkpoint: tf.train.Checkpoint, path: Path) -> tuple[str, str]:
        checkpoint.read(str(path)).expect_partial().assert_existing_objects_matched()
        return "loads", ""

    def _compare(
        self, model: keras.Model, predict: Callable[[Any], Any], loaded: keras.Model | None = None
    ) -> tuple[str, str]:
        state = _state_of(model)
        try:
            x = tf.nest.map_structure(_first_replica, self._watcher.last_inputs[model])
            expected, again = (
                _predictions(model, lambda x: model(x, training=False), x) for _ in "12"
            )
        except Exception:  # The model was never called here, or it only has a training step.
            return (
                _compare(model.get_weights(), loaded.get_weights(), model)
                if loaded
                else ("loads", "")
            )
        finally:
            state.restore()
        if _compare(expected, again, model)[0] != "same":
            return "loads", ""
        return _compare(expected, _predictions(loaded, predict, x), model)

    def _follow_load_weights(
        self, original: Original, model: keras.Model, *args: Any, **kwargs: Any
    ) -> Any:
        watcher = self._watcher
        if not watcher.follows or frames.is_inside("BackupAndRestore"):
            return original(model, *args, **kwargs)
        call, touched = watcher.begin("load_weights", unwrap(model)), Touched([unwrap(model)])
        with watcher.aside():
            watcher.state.agree(call, touched, "the program")
            result = original(model, *args, **kwargs)
            watcher.state.agree(call, touched, "load_weights", is_loaded=True)
        return result

    def _follow_load_model(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        watcher = self._watcher
        if not watcher.follows:
            return original(*args, **kwargs)
        call = watcher.begin("load_model")
        with watcher.aside():
            model = original(*args, **kwargs)
            roots = [model] if isinstance(model, keras.layers.Layer) else []
            watcher.state.agree(call, Touched(roots), "load_model", is_loaded=True)
        return model


def _exporters(name: str) -> list[Any]:
    """Keras's public modules that offer this function."""
    function, prefix = getattr(keras.models, name), f"{keras.__name__}."
    listed = (
        m for key, m in list(sys.modules.items()) if key.startswith(prefix) and ".src" not in key
    )
    return [module for module in listed if vars(module).get(name) is function]


def _attempt(load: Load, saved: Any, path: Path) -> tuple[str, str]:
    try:
        return load(saved, path)
    except Exception as error:
        # Keras wraps the cause in errors that quote the model's whole configuration.
        cause: BaseException = error
        while len(str(cause)) > 400 and (deeper := cause.__cause__ or cause.__context__):
            cause = deeper
        text = described(cause).replace(f"{path.parent}/", "")
        names = dict.fromkeys(re.findall(r"deserializing class '(\w+)'", str(error)))
        return "fails", "".join(f"In {name}: " for name in names) + text[:300]


def _custom_objects(model: keras.Model) -> dict[str, Any]:
    """What a user would pass to `load_model`: the program's own classes and functions."""
    found = {
        name: value
        for module in frames.own_modules()
        for name, value in list(vars(module).items())
        if (inspect.isclass(value) or inspect.isfunction(value))
        and value.__module__ == module.__name__
    }
    own = (type(layer) for layer in models.all_layers(model) if not probing.is_stock(layer))
    return found | {kind.__name__: kind for kind in own}


def _state_of(model: keras.Model) -> Snapshot:
    variables = models.state_variables(model) | models.optimizer_variables(model)
    variables |= models.metric_variables(model)
    return Snapshot(handle for each in variables.values() for handle in execution.handles_of(each))


def _first_replica(leaf: Any) -> Any:
    return leaf.values[0] if isinstance(leaf, tf.distribute.DistributedValues) else leaf


def _predictions(
    model: keras.Model | None, predict: Callable[[Any], Any], x: Any
) -> list[np.ndarray]:
    for state in probing.recurrent_states(model) if model else ():
        state.assign(tf.zeros_like(state))
    return batches.arrays_of(predict(x))


def _compare(
    expected: list[np.ndarray], found: list[np.ndarray], model: keras.Model
) -> tuple[str, str]:
    shapes = [[np.squeeze(each).shape for each in arrays] for arrays in (expected, found)]
    if shapes[0] != shapes[1]:
        return "differs", f"The shapes are {shapes[0]} and {shapes[1]}."[:300]
    epsilon = rounding.epsilon_of({layer.compute_dtype for layer in models.all_layers(model)})
    for a, b in zip(expected, found, strict=True):
        gap = rounding.gap(a, b)
        if not rounding.is_within(gap, rounding.floor(a, epsilon, long_sum=True)):
            size = rounding.magnitude(a)
            return (
                "differs",
                f"They differ by up to {gap.max():.2g}, in values of up to {size:.2g}.",
            )
    return "same", ""
