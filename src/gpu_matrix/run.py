"""A run of the matrix, from the selection to the reports."""

import errno
import shutil
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path

from rich.console import Console

from gpu_matrix import progress, report, run_folder
from gpu_matrix.cell_run import CellRun, find_logs
from gpu_matrix.cells import Cell, Selection, select
from gpu_matrix.errors import (
    BuildError,
    DiskFullError,
    EngineLostError,
    ExitCode,
    GpuMatrixError,
    HostError,
    InputError,
    ResultsError,
)
from gpu_matrix.findings import explain_mismatches
from gpu_matrix.interrupts import Interrupted, awake_for_signals, uninterrupted
from gpu_matrix.lab import FULL_PROFILE, Lab, find_matrix, open_lab
from gpu_matrix.locks import Software
from gpu_matrix.outcomes import criteria_of, placeholder
from gpu_matrix.provenance import describe_run, reproduce_command
from gpu_matrix.report.terminal import print_summary
from gpu_matrix.results import (
    RESULT_FILE,
    SUMMARY_FILE,
    CellResult,
    Status,
    Summary,
    load_result,
    save,
)
from gpu_matrix.verdict import judge

_PARALLEL_BUILDS = 2


def run_matrix(args: Namespace, console: Console) -> int:
    matrix = find_matrix(args.matrix)
    selection = select(matrix, args.profile, args.only)
    with open_lab(args, matrix) as lab:
        for cell in selection.cells:
            lab.staged(cell)
        run = _Run(lab, args, selection)
        with progress.live(console, len(run.cells)) as display:
            exit_code = run.carry_out(display)
        with uninterrupted():
            summary = run.publish()
            print_summary(summary, console)
            console.print(f"Report: {args.out / 'report.html'}", markup=False, soft_wrap=True)
    return exit_code or (ExitCode.OK if summary.verdict == "pass" else ExitCode.FAILED)


class _Run:
    def __init__(self, lab: Lab, args: Namespace, selection: Selection) -> None:
        self._lab = lab
        self._args = args
        self._selection = selection
        self._started = time.monotonic()
        self._info = describe_run(lab, args)
        self._results: dict[str, CellResult] = {}
        self._running: Cell | None = None
        self._explained: Summary | None = None
        # Each version's plain run comes first, and its cells straight after.
        self.cells = [
            cell
            for plain in selection.baselines
            for cell in (plain, *(c for c in selection.cells if c.baseline_id == plain.id))
        ]

    def carry_out(self, display: progress.Display) -> int:
        """Give every cell a result, whatever happens. Returns an exit code if it was cut short."""
        self._display = display
        self._announce()
        self._clear_the_way()
        try:
            with run_folder.reserved_space(self._lab.out):
                self._skip_what_does_not_fit()
                self._build()
                for cell in self._pending():
                    self._run(cell)
                self._explained = explain_mismatches(self._lab, self._judge(), self.cells, display)
        except Interrupted as stop:
            self._cut_short(Status.INTERRUPTED, f"the run was {stop}")
            return stop.exit_code
        except EngineLostError as error:
            self._cut_short(Status.ENGINE_LOST, str(error))
            return error.exit_code
        except (DiskFullError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._cut_short(Status.DISK_FULL, str(error))
            return ExitCode.HOST
        return 0

    def publish(self) -> Summary:
        summary = self._explained or self._judge()
        summary.run.seconds = time.monotonic() - self._started
        save(summary, self._lab.out / SUMMARY_FILE)
        report.write_reports(summary, self._lab.out)
        return summary

    def _judge(self) -> Summary:
        results = (self._results[cell.id] for cell in self.cells)
        return judge(self._info, results, criteria_of(self.cells))

    def _pending(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.id not in self._results]

    def _announce(self) -> None:
        lab, say = self._lab, self._display.say
        say(f"Backend: {lab.backend.name}, because {lab.backend_reason}.")
        if lab.simulated:
            say(
                f"Devices: simulated on the CPU, because {lab.simulation_reason}. "
                "The times say nothing about GPU speed-up.",
                "yellow",
            )
        else:
            say(f"Devices: {', '.join(gpu.name for gpu in lab.gpus)}.")
        if self._args.data and self._args.profile != FULL_PROFILE:
            say("--data is for --profile full. This profile uses the MNIST subset.", "yellow")

    def _clear_the_way(self) -> None:
        """Move aside all that this run will not reuse."""
        lab, out = self._lab, self._lab.out
        given = self._given_weights()
        names = [SUMMARY_FILE, *report.FILES, run_folder.EXPLANATIONS]
        if self._args.resume:
            for cell in self.cells:
                if result := self._reusable(cell):
                    self._results[cell.id] = result
                    self._display.finished(result, "kept from the earlier run")
        else:
            names += [run_folder.BUILD_LOGS, run_folder.INITIAL_WEIGHTS]
            names += run_folder.cell_folders(out)
        with uninterrupted():
            moved = run_folder.set_aside(out, [*names, *(cell.id for cell in self._pending())])
            for path, copy in given.items():
                path.parent.mkdir(exist_ok=True)
                shutil.copyfile(copy, path)
                path.chmod(0o644)
        if moved:
            self._display.say(
                f"Earlier results are now in {self._args.out / moved.relative_to(lab.out)}."
            )

    def _given_weights(self) -> dict[Path, Path]:
        """Copies of --initial-weights, which may lie in the folder that is about to be moved."""
        folder, copies = self._args.initial_weights, {}
        for cell in self._selection.baselines if folder else ():
            stored = self._lab.initial_weights(cell)
            if not (folder / stored.name).is_file():
                raise InputError(
                    f"{folder} has no initial weights for the workload {cell.workload.name!r} "
                    "with its present code and seed."
                )
            copies[stored] = Path(shutil.copy(folder / stored.name, self._lab.scratch))
        return copies

    def _reusable(self, cell: Cell) -> CellResult | None:
        with suppress(ResultsError, BuildError):
            result = load_result(self._lab.out / cell.id / RESULT_FILE)
            if result.status is Status.PASSED and result.fingerprint == self._lab.fingerprint(cell):
                return result
        return None

    def _skip_what_does_not_fit(self) -> None:
        present = len(self._lab.gpus)
        for cell in self._pending():
            if 0 < present < cell.devices:
                reason = f"it needs {cell.devices} GPUs, and this host has {present}"
                self._record(cell, self._blank(cell, Status.SKIPPED, reason))

    def _build(self) -> None:
        """Build everything first, so that no build runs beside a cell that is being timed."""
        wanted = list(dict.fromkeys(self._lab.software(cell) for cell in self._pending()))
        wanted.sort(key=lambda software: software.parent is not None)
        if not wanted:
            return
        self._display.doing(f"preparing {', '.join(software.name for software in wanted)}")
        with ThreadPool(_PARALLEL_BUILDS) as pool:  # its threads do not hold up an exit
            for software, failure in awake_for_signals(
                pool.imap_unordered(self._try_to_build, wanted)
            ):
                self._display.say(f"{software.name}: {'failed' if failure else 'ready'}")
                for cell in self._pending():
                    if failure and self._lab.software(cell) == software:
                        self._record(cell, self._blank(cell, Status.BUILD_FAILED, failure))

    def _try_to_build(self, software: Software) -> tuple[Software, str | None]:
        try:
            self._lab.prepare(software)
        except (EngineLostError, DiskFullError):
            raise
        except GpuMatrixError as error:
            return software, str(error)
        return software, None

    def _run(self, cell: Cell) -> None:
        self._running = cell
        run = CellRun(self._lab, cell, lambda text: self._display.doing(f"{cell.id}: {text}"))
        try:
            result = run.run(self._blank(cell, Status.MISSING))
        except (EngineLostError, DiskFullError):
            raise
        except HostError as error:  # the engine would not start this container
            result = self._blank(cell, Status.CRASHED, str(error))
        if result.status is Status.DISK_FULL:
            raise DiskFullError(result.reason)
        result.fingerprint = self._lab.fingerprint(cell)
        self._record(cell, result)
        self._running = None

    def _cut_short(self, status: Status, reason: str) -> None:
        with uninterrupted():
            for cell in self._pending():
                if self._running in (cell, None):
                    self._record(cell, self._blank(cell, status, reason), keep=False)
                else:
                    self._record(cell, self._blank(cell, Status.MISSING, reason), keep=False)
            self._display.say("Finished cells are kept. Add --resume to run the rest.", "yellow")

    def _blank(self, cell: Cell, status: Status, reason: str | None = None) -> CellResult:
        result = placeholder(cell, self._lab.backend.name, self._lab.simulated, status, reason)
        # No option selects a plain run alone: it comes with any cell of its version.
        runnable = _first_with(cell, self._selection.cells) if cell.baseline else cell
        result.reproduce = reproduce_command(self._lab, self._args, runnable)
        return result

    def _record(self, cell: Cell, result: CellResult, keep: bool = True) -> None:
        out = self._lab.out
        result.logs = find_logs(out, cell.id)
        if (build_log := self._lab.build_log(self._lab.software(cell))).exists():
            result.logs["build"] = build_log.relative_to(out).as_posix()
        with uninterrupted():
            if keep:
                save(result, out / cell.id / RESULT_FILE)
            self._results[cell.id] = result
            self._display.finished(result)


def _first_with(baseline: Cell, cells: Sequence[Cell]) -> Cell:
    return next(cell for cell in cells if cell.baseline_id == baseline.id)
