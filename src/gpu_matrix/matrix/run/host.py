"""Turns a cell of the matrix into a job for a backend."""

import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from gpu_matrix import assets
from gpu_matrix.environments import locks, pythons
from gpu_matrix.environments.backends.base import Job, Lane, Mount, run_lanes
from gpu_matrix.environments.backends.gpus import Gpu
from gpu_matrix.environments.host import Host, scratch_for
from gpu_matrix.environments.locks import Software
from gpu_matrix.matrix.cells import FULL_PROFILE, Cell, Matrix
from gpu_matrix.matrix.run import staging
from gpu_matrix.matrix.run.options import RunOptions
from gpu_matrix.matrix.run.run_folder import INITIAL_WEIGHTS
from gpu_matrix.protocol import SPEC_VARIABLE, CellSpec, WorkloadSpec

_MOST_LANES = 4
# These values stand for the way an epoch is trained and timed. Replace them when that changes, so
# that `compare` no longer takes earlier runs for the same work.
_HARNESS_REVISION = (
    assets.Hashed("284b21164c81aec517acfcbe512a0d65090aeaa97171f1b21f6eea74a8323147"),
    assets.Hashed("7dca449821349c6203466affbe603250e5b1814faade435d65cabbcd1106a228"),
)


class MatrixHost(Host):
    """This machine, with the workloads of a matrix file. Use `open_host` to make one."""

    def __init__(self, options: RunOptions, matrix: Matrix, scratch: Path) -> None:
        super().__init__(options, scratch)
        self.matrix = matrix
        self.options = options
        self._workloads: dict[tuple[str, bool], staging.StagedWorkload] = {}

    def software(self, cell: Cell) -> Software:
        environment = cell.environment
        if self.backend.name == "venv":
            environment = pythons.with_one_at_hand(environment)
        return Software(environment, not self.simulated, cell.workload.requirements)

    def staged(self, cell: Cell) -> staging.StagedWorkload:
        """Raises an InputError if the workload's files are missing or damaged."""
        key = (cell.workload.name, cell.profile == FULL_PROFILE)
        if key not in self._workloads:
            folder = self.scratch / "workloads" / str(len(self._workloads))
            if cell.workload.builtin:
                staged = staging.stage_mnist(self.options.data, key[1], folder)
            elif cell.workload.script:
                staged = staging.stage_script(cell.workload, self.matrix.path, self.out)
            else:
                staged = staging.stage_workload(cell.workload, folder, self.cells_run_as_nobody)
            self._workloads[key] = staged
        return self._workloads[key]

    def initial_weights(self, cell: Cell) -> Path:
        """Where the run's first cell of this workload leaves its weights for the others."""
        key = assets.digest([self.staged(cell).source_sha256, cell.settings.seed])[:12]
        return self.out / INITIAL_WEIGHTS / f"{cell.workload.name}-{key}.npz"

    def benchmark_sha256(self, cell: Cell) -> str:
        """A hash of the work that the cell times. The wrapper's code is not part of it."""
        settings = cell.settings
        return assets.digest(
            [
                *_HARNESS_REVISION,
                self.staged(cell).source_sha256,
                (settings.epochs, settings.batch_size, settings.train_rows, settings.seed),
                cell.workload.metric,
                # A run that stopped a script at its first `fit` timed other work.
                *([settings.written_epochs, "every fit"] if cell.workload.script else []),
            ]
        )

    def fingerprint(self, cell: Cell) -> str:
        """A hash of all that could change the cell's result. Floors and tolerances are left out."""
        software, settings = self.software(cell), cell.settings
        return assets.digest(
            [
                (cell.id, cell.shards, settings.threads, settings.onednn),
                (settings.tests, self.code_sha256, self.staged(cell).inputs_sha256),
                (self.backend.name, platform.machine(), {gpu.name for gpu in self.gpus[:1]}),
                self.benchmark_sha256(cell),
                locks.lock_for(software, self.build_log(software)),
                assets.DOCKERFILE,
            ]
        )

    def job(
        self, cell: Cell, arguments: Sequence[str], work_dir: Path, log: Path, leased: Sequence[Gpu]
    ) -> Job:
        """A job that runs `python ARGUMENTS` with the cell's software, settings and workload."""
        staged, settings = self.staged(cell), cell.settings
        stored = self.initial_weights(cell)
        weights = Mount(stored, f"{INITIAL_WEIGHTS}/{stored.name}") if stored.exists() else None
        variables = {
            SPEC_VARIABLE: self._spec(cell, weights).to_json(),
            **self.variables(settings.onednn, cell.environment.legacy_keras),
        }
        if self.simulated:
            variables["MULTI_GPU_SIMULATE"] = str(cell.gpus)
        work_dir.mkdir(parents=True, exist_ok=True)
        return Job(
            software=self.software(cell),
            arguments=arguments,
            variables=variables,
            work_dir=work_dir.resolve(),
            log=log.resolve(),
            timeout_seconds=settings.timeout_seconds,
            mounts=[m for m in (self.code, staged.code, weights, *staged.data.values()) if m],
            gpus=leased,
            memory_bytes=settings.memory_bytes,
            sandbox=staged.script.sandbox if staged.script else None,
        )

    def run_untimed(self, lanes: Iterable[Lane]) -> None:
        """Run jobs that are not timed: several at once on the CPU, and one at a time on GPUs."""
        cores = min(len(os.sched_getaffinity(0)), _MOST_LANES)
        run_lanes(self.backend, lanes, cores if self.simulated else 1)

    def _spec(self, cell: Cell, weights: Mount | None) -> CellSpec:
        locate, staged, workload = self.backend.locate, self.staged(cell), cell.workload
        found = WorkloadSpec(data={name: locate(mount) for name, mount in staged.data.items()})
        if staged.code:
            found = replace(
                found,
                module=workload.module or "",
                file=f"{locate(staged.code)}/{workload.file.name}" if workload.file else None,
                folder=locate(staged.code),
                function=workload.function,
                metric=workload.metric,
            )
        if staged.script:
            script = replace(staged.script.spec, own_epochs=not cell.settings.written_epochs)
            found = WorkloadSpec(metric=workload.metric, script=script)
        return CellSpec(
            id=cell.id,
            tensorflow=cell.environment.tensorflow,
            keras=cell.environment.keras,
            legacy_keras=cell.environment.legacy_keras,
            gpus=cell.gpus,
            workers=cell.workers,
            simulated=self.simulated,
            plain=cell.baseline,
            shards=cell.shards,
            epochs=cell.settings.epochs,
            batch_size=cell.settings.batch_size,
            train_rows=cell.settings.train_rows,
            seed=cell.settings.seed,
            threads=cell.settings.threads,
            workload=found,
            initial_weights=locate(weights) if weights else None,
        )


@contextmanager
def open_host(options: RunOptions, matrix: Matrix) -> Iterator[MatrixHost]:
    """While the host is open, no other run can use its output folder."""
    with scratch_for(options.out) as scratch, closing(MatrixHost(options, matrix, scratch)) as host:
        yield host
