"""What `gpu-matrix explain` runs in a cell. The working directory holds the recording."""

import argparse
import platform
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import tensorflow as tf

import multi_gpu
from multi_gpu.compat import keras
from multi_gpu_bench.cell.setup import package_versions, set_up
from multi_gpu_bench.cell.spec import CellError, CellSpec, read_spec
from multi_gpu_bench.cell.workloads import Workload, load_workload
from multi_gpu_bench.replay import storage
from multi_gpu_bench.replay.follow import follow
from multi_gpu_bench.replay.record import record
from multi_gpu_bench.replay.sites import ReplayError
from multi_gpu_bench.replay.stepper import Subject


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m multi_gpu_bench.replay", description=__doc__)
    roles = parser.add_subparsers(dest="role", required=True)
    recording = roles.add_parser("record")
    for option in ("--first-step", "--last-step", "--max-bytes"):
        recording.add_argument(option, type=int, required=True)
    roles.add_parser("follow")
    args = parser.parse_args()

    folder = Path.cwd()
    packages = {"python": platform.python_version()} | package_versions()
    problem = None
    try:
        spec = read_spec()
        set_up(spec)
        if args.role == "record":
            record(subject_of(spec), folder, args.first_step, args.last_step, args.max_bytes)
        else:
            follow(subject_of(spec), folder)
    except (CellError, ReplayError) as error:
        problem = str(error)
    storage.write_json(folder / f"{args.role}.json", {"packages": packages, "error": problem})
    return 1 if problem else 0


def subject_of(spec: CellSpec) -> Subject:
    workload = load_workload(spec)

    def batches(seed_offset: int) -> Iterator[Any]:
        if not seed_offset:
            return _batches(workload)
        return _batches(load_workload(replace(spec, seed=spec.seed + seed_offset)))

    wrap = partial(multi_gpu.to_multi_gpu, n_gpus=spec.gpus, shards=spec.shards)
    return Subject(workload.model, batches, None if spec.plain else wrap)


def _batches(workload: Workload) -> Iterator[Any]:
    for epoch in count():
        data = workload.epoch(epoch)
        if isinstance(data, tf.data.Dataset):
            batches = iter(data)
        else:
            batches = map(partial(tf.nest.map_structure, _as_tensor), workload.batches(epoch))
        first = next(batches, None)
        if first is None:
            raise ReplayError("The workload has no training data.")
        yield first
        yield from batches


def _as_tensor(array: Any) -> tf.Tensor | None:
    """As `fit` converts an array."""
    if array is None:
        return None
    return tf.constant(array.astype(keras.backend.floatx()) if array.dtype.kind == "f" else array)


if __name__ == "__main__":
    raise SystemExit(main())
