"""The entry point: trains in this process, or starts a process for each worker."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from multi_gpu_bench.train import supervisor

if TYPE_CHECKING:
    from multi_gpu_bench.train.settings import Settings

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if find_spec("tensorflow") is None:
        return _fail("TensorFlow is missing: install keras-multi-gpu[tensorflow] or [cuda].")
    # These need absl, which is installed with TensorFlow.
    from multi_gpu_bench.train.launcher import launch
    from multi_gpu_bench.train.settings import UsageError, parse

    try:
        settings = parse(sys.argv[1:] if arguments is None else arguments)
    except UsageError as error:
        return _fail(f"{error}\nRun with --help to see the flags.", BAD_USAGE)
    try:
        if settings.setup_cluster and settings.w_index == 0 and len(settings.workers) > 1:
            if sys.platform == "win32":
                return _fail("--setup_cluster does not work on Windows. Use WSL2.")
            problem = launch(settings)
            return _fail(problem) if problem else 0
        return _train(settings)
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED)


def _train(settings: "Settings") -> int:
    supervisor.exit_with_launcher()
    _set_environment(settings)
    # These modules read the environment on import, so it had to be set first.
    from multi_gpu.cluster import report_failure
    from multi_gpu_bench.train import worker

    try:
        worker.train(settings)
    except worker.EXPECTED_ERRORS as error:
        if settings.verbose:
            raise
        report_failure(error)
        return _fail(str(error))
    return 0


def _set_environment(settings: "Settings") -> None:
    os.environ["MULTI_GPU_TIMEOUT"] = str(settings.timeout)
    if settings.workers:
        os.environ["TF_CONFIG"] = settings.tf_config()
    elif settings.distribution_strategy == "MultiWorker":
        os.environ["MULTI_GPU_SLURM"] = "1"  # TF_CONFIG takes precedence, if it is set.
    else:
        os.environ.pop("TF_CONFIG", None)
        if os.environ.get("MULTI_GPU_SLURM", "").strip() == "1":
            os.environ["MULTI_GPU_SLURM"] = "0"
    if settings.num_gpus == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        os.environ["MULTI_GPU_SIMULATE"] = "1"
    if not settings.verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def _fail(message: str, code: int = FAILED) -> int:
    print(f"multi-gpu-train: {message}", file=sys.stderr, flush=True)
    return code
