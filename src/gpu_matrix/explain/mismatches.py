"""Adds findings to the failed matches of a summary that was judged without replays."""

from collections.abc import Sequence

from gpu_matrix.explain.replaying import explain_cells, folder_for
from gpu_matrix.formats.records import Check, Finding, Summary
from gpu_matrix.matrix.cells import Cell
from gpu_matrix.running.lab import Lab
from gpu_matrix.running.progress import Display

# A replay takes about as long as a cell, and one fault fails many matches.
MOST_EXPLANATIONS = 3


def explain_mismatches(
    lab: Lab, summary: Summary, cells: Sequence[Cell], display: Display
) -> Summary:
    by_id = {cell.id: cell for cell in cells}
    chosen: dict[tuple[str, str], Check] = {}
    for check in summary.checks:
        if not check.passed and check.kind in ("identical", "plain", "versions"):
            chosen.setdefault((check.kind, by_id[check.cells[-1]].baseline_id), check)
    for check in list(chosen.values())[:MOST_EXPLANATIONS]:
        a, b = (by_id[cell_id] for cell_id in check.cells)
        display.doing(f"finding where {a.id} and {b.id} part ways")
        check.finding = _explain(lab, a, b)
    return summary


def _explain(lab: Lab, a: Cell, b: Cell) -> Finding:
    try:
        return explain_cells(lab, a, b, folder_for(lab, a, b))
    except Exception as error:  # whatever goes wrong here must not cost the run its verdict
        headline = f"The replay failed: {error}"
        return Finding(cell_a=a.id, cell_b=b.id, kind="unexplained", headline=headline)
