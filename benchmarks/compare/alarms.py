"""Measure how often `gpu-matrix compare` cries wolf, and how often it misses a slowdown.

    python benchmarks/compare/alarms.py artifacts artifacts/earlier/*

Give it repeated runs of the same code on one machine. Every run is compared with every other,
as it is and with its epoch times multiplied by 1.2.
"""

import argparse
from itertools import permutations
from pathlib import Path
from statistics import median, stdev

from gpu_matrix.formats.records import Summary, load_summary
from gpu_matrix.results.comparison import compare

PLANTED_SLOWDOWN = 1.2


def with_times(run: Summary, epochs: int, factor: float = 1, cells: int | None = None) -> Summary:
    """`run` cut to its first `epochs` timed epochs, and slowed in its first `cells` results."""
    run = run.model_copy(deep=True)
    for index, cell in enumerate((*run.cells, *run.baselines)):
        slowdown = factor if cells is None or index < cells else 1
        cell.epoch_seconds = [seconds * slowdown for seconds in cell.epoch_seconds[:epochs]]
    return run


def failures(befores: list[Summary], afters: list[Summary]) -> str:
    pairs = list(permutations(range(len(befores)), 2))
    failed = sum(any(c.problems for c in compare(befores[i], afters[j])) for i, j in pairs)
    return f"{failed} of {len(pairs)} ({failed / len(pairs):.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    runs = [load_summary(path) for path in parser.parse_args().runs]
    times = [run.cells[0].epoch_seconds for run in runs]
    if len(runs) < 2 or min(map(len, times)) < 2:
        parser.error("give at least two runs, each with at least two timed epochs")

    medians = [median(each) for each in times]
    within = median(stdev(each) / median(each) for each in times)
    print(
        f"{len(runs)} runs. In the first cell, the standard deviation is {within:.1%} between "
        f"epochs and {stdev(medians) / median(medians):.1%} between runs.\n"
    )
    print("| timed epochs | false alarms | 20% caught, in every cell | 20% caught, in one cell |")
    print("| --: | --: | --: | --: |")
    most = min(map(len, times))
    for epochs in sorted({2, min(5, most), most}):
        same = [with_times(run, epochs) for run in runs]
        slower = [with_times(run, epochs, PLANTED_SLOWDOWN) for run in runs]
        one_slower = [with_times(run, epochs, PLANTED_SLOWDOWN, cells=1) for run in runs]
        counts = [failures(same, afters) for afters in (same, slower, one_slower)]
        print(f"| {epochs} | {' | '.join(counts)} |")


if __name__ == "__main__":
    main()
