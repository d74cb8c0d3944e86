"""One worker's run, from the flags to the report."""

import dataclasses
import json
import math
import os
import warnings
from typing import Any

import tensorflow as tf

import multi_gpu
from multi_gpu.callbacks import CheckpointError, DeviceTensorBoard, ExactResume, Position
from multi_gpu.callbacks.workers import callbacks_for_this_worker
from multi_gpu.compat import keras
from multi_gpu.compat.fit_loop import keep_random_state_in_variables
from multi_gpu.devices import available_devices, division_note, is_simulated
from multi_gpu_bench.datasets.mnist import DataError
from multi_gpu_bench.train import report
from multi_gpu_bench.train.loop import PlainLoop
from multi_gpu_bench.train.progress import Progress
from multi_gpu_bench.train.settings import Settings, UsageError, strategy_of_one_worker
from multi_gpu_bench.train.workloads import Data, build_model, load_data

EXPECTED_ERRORS = (
    CheckpointError,
    DataError,
    OSError,
    UsageError,
    multi_gpu.ClusterError,
    multi_gpu.DeviceError,
)
# These settings and the data decide the weights, so they must not change when a run resumes.
_TRAINING_SETTINGS = ("model", "batch_size", "buffer_size", "seed")
_CLUSTER_SETTINGS = (*_TRAINING_SETTINGS, "epochs", "steps", "shards", "num_gpus", "train_mode")


def train(settings: Settings) -> None:
    if not settings.verbose:
        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    _set_up_devices(settings)
    cluster = multi_gpu.current_cluster()
    workers = cluster.size if cluster else 1
    expected_slurm = settings.distribution_strategy == "MultiWorker" and not os.getenv("TF_CONFIG")
    # An interactive shell has the variables of an srun step without being one of its workers.
    if expected_slurm and not cluster:
        strategy = strategy_of_one_worker(settings.num_gpus)
        settings = dataclasses.replace(settings, distribution_strategy=strategy)
    _check_devices(settings, workers)
    if multi_gpu.is_chief():
        report.prepare_outputs(settings)
    data = load_data(settings)
    if cluster:
        shared = _describe(data, _CLUSTER_SETTINGS) | {"resume": bool(settings.checkpoint_dir)}
        cluster.agree("the settings", {key: str(value) for key, value in shared.items()})
    if settings.verbose:
        report.say(json.dumps(settings.as_json(), indent=2))
    report.say(report.heading(settings, data.name, workers))

    model = build_model(settings)
    keep_random_state_in_variables(model)  # Checkpoints then do not change the dropout.
    parallel = multi_gpu.to_multi_gpu(
        model, max(settings.num_gpus, 1), settings.shards, settings.variables_on
    )
    results = report.describe_run(settings, data.name, workers) | _run(parallel, data)
    results["weights_sha256"] = multi_gpu.weights_sha256(parallel)
    results |= _evaluate(parallel, data)
    if cluster:
        cluster.agree("the final weights", {"SHA-256": results["weights_sha256"]})
    if multi_gpu.is_chief():
        report.say(report.closing(results))
        report.write_json(settings.json, results)
    else:
        print(f"Finished at step {results['steps']}.", flush=True)


def _set_up_devices(settings: Settings) -> None:
    if settings.shards:
        multi_gpu.make_reproducible(settings.threads or os.cpu_count() or 1)
    elif settings.threads:
        tf.config.threading.set_intra_op_parallelism_threads(settings.threads)
        tf.config.threading.set_inter_op_parallelism_threads(settings.threads)
    if not is_simulated():
        # TensorFlow takes the memory of every GPU that it can see.
        gpus = tf.config.get_visible_devices("GPU")  # Under Slurm, these are this task's GPUs.
        tf.config.set_visible_devices(gpus[settings.first_gpu :][: settings.num_gpus], "GPU")


def _check_devices(settings: Settings, workers: int) -> None:
    if (found := len(available_devices())) < settings.num_gpus:
        kind = "simulated device(s)" if is_simulated() else "GPU(s)"
        if settings.first_gpu and not is_simulated():
            kind += f" from index {settings.first_gpu} on"
        raise multi_gpu.DeviceError(
            f"--num_gpus is {settings.num_gpus}, but TensorFlow sees {found} {kind}."
            f"{division_note()} Pass --num_gpus=0 to train on the CPU, or set "
            f"MULTI_GPU_SIMULATE={settings.num_gpus} (simulate_devices) to let logical CPU "
            "devices stand in."
        )
    devices = max(settings.num_gpus, 1) * workers
    if settings.shards and settings.shards < devices:
        raise UsageError(f"--shards is {settings.shards}, fewer than the {devices} devices.")


def _describe(data: Data, names: tuple[str, ...]) -> dict[str, Any]:
    described = {f"--{name}": getattr(data.settings, name) for name in names}
    return described | {"the data": f"{data.name} {data.sha256()[:16]}"}


def _run(parallel: keras.Model, data: Data) -> dict[str, Any]:
    """Trains, and returns the figures for the report."""
    settings, steps_per_epoch = data.settings, data.steps_per_epoch
    limits = (settings.steps, settings.epochs and settings.epochs * steps_per_epoch)
    last_step = min(limit for limit in limits if limit)
    progress = Progress(data.rows_in_step, last_step, settings.display_every)
    callbacks: list[keras.callbacks.Callback] = [progress]
    if settings.log_dir:
        callbacks.append(DeviceTensorBoard(settings.log_dir, settings.display_every))
    start = Position(0, 0, 0)
    if settings.checkpoint_dir:
        resume = ExactResume(
            settings.checkpoint_dir,
            settings.checkpoint_every,
            settings=_describe(data, _TRAINING_SETTINGS),
            replay_finished_epochs=False,
        )
        callbacks.append(resume)
        start = resume.saved_position()
    epochs = math.ceil(last_step / steps_per_epoch) if start.step < last_step else start.epoch
    batches = data.training_batches(start.epoch)
    if settings.train_mode == "fit":
        parallel.fit(
            batches,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch,
            callbacks=callbacks,
            shuffle=False,
            verbose=0,
        )
    else:
        callbacks = callbacks_for_this_worker(callbacks)
        PlainLoop(parallel, batches, epochs, steps_per_epoch, callbacks).run()
    reached = {"steps": progress.step, "loss": progress.loss, "accuracy": progress.accuracy}
    return reached | {"resumed_from_step": start.step} | progress.speed()


def _evaluate(parallel: keras.Model, data: Data) -> dict[str, float | None]:
    """A run that --steps cuts short is there to measure speed, and skips the test set."""
    batches = None if data.settings.steps else data.test_batches()
    figures = {} if batches is None else parallel.evaluate(batches, verbose=0, return_dict=True)
    return {f"test_{name}": figures.get(name) for name in ("loss", "accuracy")}
