"""`gpu-matrix run`: selects the cells, runs and judges them, and writes the reports."""

import time

from rich.console import Console

from gpu_matrix.environments.newest import newest_like
from gpu_matrix.interrupts import uninterrupted
from gpu_matrix.matrix import report
from gpu_matrix.matrix.cells import select, with_successor
from gpu_matrix.matrix.file import find_matrix
from gpu_matrix.matrix.replays.gathering import Gatherer
from gpu_matrix.matrix.run import stages
from gpu_matrix.matrix.run.expected import criteria_of
from gpu_matrix.matrix.run.host import open_host
from gpu_matrix.matrix.run.options import RunOptions
from gpu_matrix.matrix.run.progress import Display
from gpu_matrix.matrix.run.state import Run
from gpu_matrix.matrix.run.wrapper_tests import wrapper_tests
from gpu_matrix.matrix.verdict.computation import ReplayResults
from gpu_matrix.matrix.verdict.judging import judge


def run_matrix(options: RunOptions, console: Console) -> int:
    """Run the selected cells, write the reports, and return the exit code."""
    matrix = find_matrix(options.matrix)
    selection = select(matrix, options.profile, options.only)
    if options.newest:
        selection = with_successor(selection, newest_like)
    replayed = ReplayResults(accept=matrix.accept)
    with open_host(options, matrix) as host:
        for cell in selection.cells:
            host.staged(cell)
        started = time.monotonic()
        with Display(console, len(selection.cells) + len(selection.baselines)) as display:
            run = Run(host, selection, display)
            stages.announce(run)
            stages.keep_finished_cells(run)
            stages.move_old_results_aside(run, report.FILES)
            with stages.handling_an_early_stop(run):
                stages.skip_what_does_not_fit(run)
                stages.build(run)
                stages.train(run)
                replays = Gatherer(host, run.cells, run.results, replayed, display.doing).lanes()
                host.run_untimed([*replays, *wrapper_tests(run)])
        with uninterrupted():
            run.info.seconds = time.monotonic() - started
            results = (run.results[cell.id] for cell in run.cells)
            summary = judge(run.info, results, criteria_of(run.cells), replayed)
            exit_code = report.conclude(summary, options.out, console)
    return run.exit_code or exit_code
