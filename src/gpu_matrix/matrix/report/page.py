"""report.html: one page, with no script and nothing to fetch."""

from collections import Counter
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote

import jinja2

from gpu_matrix.matrix.records import CellResult, Summary
from gpu_matrix.matrix.report import layout, plots, text

# Plotting a workload takes about half a second. The grids and the CSV file show them all.
MOST_PLOTTED_WORKLOADS = 6


def render(summary: Summary) -> str:
    grids = layout.grids(summary)
    entries = layout.entries(summary)
    simulated = text.is_simulated(summary)
    colours = plots.colours(entry.cell.environment for entry in entries)
    # Workloads that failed come first, so that they are sure to be plotted.
    plotted = sorted(grids, key=lambda grid: all(e.outcome != "fail" for e in grid.entries))
    package_sets: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for entry in entries:
        if packages := tuple(sorted(entry.cell.provenance.packages.items())):
            package_sets.setdefault(packages, []).append(entry.cell.environment)
    return render_template(
        "report.html",
        summary=summary,
        simulated=simulated,
        grids=grids,
        entries=entries,
        outcomes=Counter(entry.outcome for entry in entries if not entry.cell.plain),
        anchors={entry.cell.id: f"cell-{index}" for index, entry in enumerate(entries)},
        findings=layout.findings(summary),
        remarks=layout.remarks(summary),
        entries_to_accept=layout.entries_to_accept(summary),
        colours=colours,
        plots={
            grid.workload: plots.workload_plots(grid, colours, simulated)
            for grid in plotted[:MOST_PLOTTED_WORKLOADS]
        },
        package_sets=package_sets,
        facts=_facts,
    )


def render_template(name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["link"] = link
    return environment.get_template(name).render(text=text, **values)


def link(path: str) -> str:
    """A URL that leads into the folder of the page, whatever `path` holds."""
    parts = [part for part in PurePosixPath(path).parts if part.strip("/") not in ("", "..")]
    return "/".join(quote(part, safe="") for part in parts)


def _facts(cell: CellResult) -> dict[str, str]:
    """What is known of a cell beyond the grid, by label."""
    source, tests = cell.provenance, cell.tests
    times = cell.epoch_seconds
    facts = {
        "Epoch time": times
        and f"{text.seconds(cell.median_epoch_seconds)} (median of {len(times)}, "
        f"{text.seconds(min(times))} to {text.seconds(max(times))})",
        "First epoch": cell.first_epoch_seconds and text.seconds(cell.first_epoch_seconds),
        "Efficiency": cell.efficiency
        and f"{cell.efficiency:.0%}" + (" (simulated)" if cell.simulated else ""),
        "Whole cell": cell.seconds and text.duration(cell.seconds),
        "Peak memory": cell.peak_memory_bytes and f"{cell.peak_memory_bytes / 2**20:,.0f} MiB",
        "Tests": tests and f"{tests.total} run, {tests.failed} failed, {tests.skipped} skipped",
        "Shards": cell.shards,
        "Seed": None if source.seed is None else str(source.seed),
        "Threads": ", ".join(f"{name} {number}" for name, number in source.threads.items()),
        "oneDNN": _on_or_off(source.onednn),
        "TF32": _on_or_off(source.tf32),
        "CPU": source.cpu and f"{source.processor}, {text.count(source.cpu_count or 1, 'core')}",
        "GPUs": "simulated" if cell.simulated else ", ".join(source.gpus),
        "Driver": source.driver,
        "CUDA": source.cuda,
        "cuDNN": source.cudnn,
        "Python": source.python,
        "Image": source.image_id,
        "Weights": cell.weights_sha256,
        "Initial weights": source.initial_weights_sha256,
        "Data": source.data_sha256,
    }
    return {label: str(value) for label, value in facts.items() if value}


def _on_or_off(setting: bool | None) -> str | None:
    return None if setting is None else "on" if setting else "off"
