"""What the command prints around its table, and what it writes to --json."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf
from boltons.fileutils import atomic_save

from multi_gpu import is_chief
from multi_gpu.devices import is_simulated
from multi_gpu_bench.train.settings import Settings, UsageError

SCHEMA = 1


def say(text: str) -> None:
    if is_chief():
        print(text, flush=True)


def prepare_outputs(settings: Settings) -> None:
    """Fails before the training, rather than after it, if a result could not be written."""
    folders = {"--json": settings.json and settings.json.parent, "--log_dir": settings.log_dir}
    for flag, folder in folders.items():
        if folder is not None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise UsageError(f"{flag}: cannot write in {folder}: {error.strerror}.") from None


def heading(settings: Settings, data: str, workers: int) -> str:
    if settings.num_gpus == 0:
        devices = "the CPU"
    elif is_simulated():
        devices = f"{settings.num_gpus} simulated device(s): logical CPUs, which show no speed-up"
    else:
        devices = f"{settings.num_gpus} GPU(s)"
    facts = {
        "TensorFlow": tf.__version__,
        "Model": settings.model,
        "Data": "synthetic: loss and accuracy mean nothing" if settings.synthetic else data,
        "Batch size": f"{settings.batch_size} global",
        "Strategy": f"{settings.distribution_strategy}, {settings.train_mode}",
        "Devices": devices if workers == 1 else f"{workers} workers, each with {devices}",
    }
    return "\n".join(f"{name + ':':12}{value}" for name, value in facts.items())


def describe_run(settings: Settings, data: str, workers: int) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "settings": settings.as_json(),
        "tensorflow": tf.__version__,
        "data": data,
        "synthetic": settings.synthetic,
        "simulated": is_simulated() and settings.num_gpus > 0,
        "workers": workers,
    }


def closing(results: dict[str, Any]) -> str:
    lines = []
    if results["test_loss"] is not None:
        lines.append(f"test loss: {results['test_loss']:.4f}")
        lines.append(f"test accuracy(%): {100 * results['test_accuracy']:.2f}")
    if labels := [label for label in ("synthetic", "simulated") if results[label]]:
        lines.append(f"This run was {' and '.join(labels)}.")
    rate = results["throughput"]
    total = "not measured, as no step ran after warm-up" if rate is None else f"{rate:.2f}"
    return "\n".join([*lines, f"total images/sec: {total}"])


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path is None:
        return
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in results.items()
    }
    text = json.dumps(finite, indent=2, allow_nan=False) + "\n"
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_text(text)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_save(str(path.resolve()), overwrite_part=True) as file:
        file.write(text.encode())
