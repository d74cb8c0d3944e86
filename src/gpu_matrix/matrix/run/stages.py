"""The stages that give every cell of a run a result."""

import errno
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import combinations
from multiprocessing.pool import ThreadPool
from pathlib import Path

from gpu_matrix.environments.status import Status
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
from gpu_matrix.files import write_atomically
from gpu_matrix.interrupts import Interrupted, uninterrupted
from gpu_matrix.machine import cpu_generation, cpu_name
from gpu_matrix.matrix.cells import FULL_PROFILE, Cell
from gpu_matrix.matrix.records import RESULT_FILE, SUMMARY_FILE, CellResult, Provenance, load_result
from gpu_matrix.matrix.run import run_folder
from gpu_matrix.matrix.run.cell import CellRun
from gpu_matrix.matrix.run.host import MatrixHost
from gpu_matrix.matrix.run.state import Run

_PARALLEL_BUILDS = 2
_WAKE_SECONDS = 0.2


def announce(run: Run) -> None:
    host, say = run.host, run.display.say
    say(f"Backend: {host.backend.name}, because {host.backend_reason}.")
    if host.simulated:
        say(
            f"Devices: simulated on the CPU, because {host.simulation_reason}. "
            "The times say nothing about GPU speed-up.",
            "yellow",
        )
    else:
        say(f"Devices: {', '.join(gpu.name for gpu in host.gpus)}.")
    if run.options.data and run.options.profile != FULL_PROFILE:
        say("--data is for --profile full. This profile uses the MNIST subset.", "yellow")


def keep_finished_cells(run: Run) -> None:
    """With --resume, keep each result whose inputs have not changed."""
    if not run.options.resume:
        return
    kept = {cell.id: result for cell in run.cells if (result := _reusable(run.host, cell))}
    for result in _of_other_processors(run, kept):
        run.display.say(f"{result.id} ran on {result.provenance.processor}, so it runs again here.")
        del kept[result.id]
    run.results.update(kept)
    for cell in run.cells:
        if cell.id in kept and cell not in run.untested():
            run.display.cell_ended(kept[cell.id], "kept from the earlier run")


def move_old_results_aside(run: Run, reports: Iterable[str]) -> None:
    """Move aside all that this run will not reuse."""
    out = run.host.out
    given = _given_weights(run)
    names = [SUMMARY_FILE, *reports]
    if not run.options.resume:
        names += run_folder.written_folders(out)
    with uninterrupted():
        moved = run_folder.set_aside(out, [*names, *(cell.id for cell in run.pending())])
        for path, copy in given.items():
            write_atomically(path, copy.read_bytes(), mode=0o644)
    if moved:
        run.display.say(f"Earlier results are now in {run.options.out / moved.relative_to(out)}.")


@contextmanager
def handling_an_early_stop(run: Run) -> Iterator[None]:
    """Give every cell a result, even after a signal, a lost engine or a full disk."""
    try:
        with run_folder.reserved_space(run.host.out):
            yield
    except Interrupted as stop:
        _cut_short(run, Status.INTERRUPTED, f"the run was {stop}", stop.exit_code)
    except EngineLostError as error:
        _cut_short(run, Status.ENGINE_LOST, str(error), error.exit_code)
    except (DiskFullError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _cut_short(run, Status.DISK_FULL, str(error), ExitCode.HOST)


def skip_what_does_not_fit(run: Run) -> None:
    present = len(run.host.gpus)
    for cell in run.pending():
        if 0 < present < cell.devices:
            reason = f"it needs {cell.devices} GPUs, and this host has {present}"
            run.record(cell, run.blank(cell, Status.SKIPPED, reason))


def build(run: Run) -> None:
    """Build everything first, so that no build runs beside a cell that is being timed."""
    host = run.host
    wanted = list(dict.fromkeys(host.software(cell) for cell in run.pending()))
    wanted.sort(key=lambda software: software.parent is not None)
    if not wanted:
        return
    run.display.doing(f"preparing {', '.join(software.name for software in wanted)}")
    with ThreadPool(_PARALLEL_BUILDS) as pool:  # Its threads are daemons, so Ctrl-C need not wait.
        builds = {software: pool.apply_async(host.prepare, [software]) for software in wanted}
        for software, started in builds.items():
            # A signal that lands on another thread is handled only when this one next wakes.
            while not started.ready():
                started.wait(_WAKE_SECONDS)
            try:
                started.get()
            except (EngineLostError, DiskFullError):
                raise
            except GpuMatrixError as error:
                run.display.say(f"{software.name}: failed")
                for cell in (cell for cell in run.pending() if host.software(cell) == software):
                    run.record(cell, run.blank(cell, Status.BUILD_FAILED, str(error)))
            else:
                run.display.say(f"{software.name}: ready")


def train(run: Run) -> None:
    for cell in run.pending():
        run.training = cell
        run.record(cell, _train(run, cell))
    run.training = None


def _train(run: Run, cell: Cell) -> CellResult:
    training = CellRun(run.host, cell, lambda text: run.display.doing(f"{cell.id}: {text}"))
    try:
        result = training.run(run.blank(cell, Status.MISSING))
    except (EngineLostError, DiskFullError):
        raise
    except HostError as error:  # The engine refused to start this container.
        result = run.blank(cell, Status.CRASHED, str(error))
    if result.status is Status.DISK_FULL:
        raise DiskFullError(result.reason)
    result.fingerprint = run.host.fingerprint(cell)
    return result


def _reusable(host: MatrixHost, cell: Cell) -> CellResult | None:
    with suppress(ResultsError, BuildError):
        result = load_result(host.out / cell.id / RESULT_FILE)
        if result.status is Status.PASSED and result.fingerprint == host.fingerprint(cell):
            return result
    return None


def _of_other_processors(run: Run, kept: Mapping[str, CellResult]) -> list[CellResult]:
    """The kept results that must run again, because another kind of processor made them.

    A version's simulated cells have the same bits only if one kind of processor ran them all.
    """
    here, to_repeat = Provenance(cpu=cpu_name(), cpu_generation=cpu_generation()), []
    for plain in run.selection.baselines if run.host.simulated else ():
        ids = [cell.id for cell in run.selection.cells if cell.baseline_id == plain.id]
        ran_on = {each: kept[each].provenance if each in kept else here for each in ids}
        if not all(a.has_cpu_of(b) for a, b in combinations(ran_on.values(), 2)):
            to_repeat += [kept[each] for each in ids if not ran_on[each].has_cpu_of(here)]
    return to_repeat


def _given_weights(run: Run) -> dict[Path, Path]:
    """Copy the files of --initial-weights, as they may lie in a folder that is about to move."""
    folder, copies = run.options.initial_weights, {}
    if folder is None:
        return {}
    for cell in run.selection.baselines:
        stored = run.host.initial_weights(cell)
        if not (folder / stored.name).is_file():
            raise InputError(
                f"{folder} has no initial weights for the workload {cell.workload.name!r} "
                "with its present code and seed."
            )
        copies[stored] = Path(shutil.copy(folder / stored.name, run.host.scratch))
    return copies


def _cut_short(run: Run, status: Status, reason: str, exit_code: int) -> None:
    run.exit_code = exit_code
    with uninterrupted():
        for cell in run.pending():
            own = status if run.training in (cell, None) else Status.MISSING
            run.record(cell, run.blank(cell, own, reason), keep=False)
        for cell in run.untested():
            stopped = run.results[cell.id].model_copy(update={"status": status, "reason": reason})
            run.record(cell, stopped, keep=False)
        run.display.say("Finished cells are kept. Add --resume to run the rest.", "yellow")
