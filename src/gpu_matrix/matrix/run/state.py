"""A run in progress: what its stages share."""

from gpu_matrix.environments.status import Status
from gpu_matrix.interrupts import uninterrupted
from gpu_matrix.matrix.cells import Cell, Selection
from gpu_matrix.matrix.records import RESULT_FILE, CellResult
from gpu_matrix.matrix.run.expected import placeholder
from gpu_matrix.matrix.run.host import MatrixHost
from gpu_matrix.matrix.run.progress import Display
from gpu_matrix.matrix.run.provenance import describe_run, reproduce_command
from gpu_matrix.stored import save


class Run:
    def __init__(self, host: MatrixHost, selection: Selection, display: Display) -> None:
        self.host = host
        self.options = host.options
        self.selection = selection
        self.display = display
        self.info = describe_run(host, selection)
        self.results: dict[str, CellResult] = {}
        self.training: Cell | None = None
        self.exit_code = 0  # It stays 0 unless the run is stopped early.
        # Each version's plain run comes first, and its cells straight after.
        self.cells = [
            cell
            for plain in selection.baselines
            for cell in (plain, *(c for c in selection.cells if c.baseline_id == plain.id))
        ]

    def pending(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.id not in self.results]

    def untested(self) -> list[Cell]:
        """The cells that have trained, and whose tests are still to run."""
        return [
            cell
            for cell in self.cells
            if cell.settings.tests != "none"
            and (result := self.results.get(cell.id))
            and result.status is Status.PASSED
            and result.tests is None
        ]

    def blank(self, cell: Cell, status: Status, reason: str | None = None) -> CellResult:
        host = self.host
        result = placeholder(cell, host.backend.name, host.simulated, status, reason)
        # No option selects a plain run alone: it comes with any cell of its version.
        runnable = next(c for c in self.selection.cells if cell.id in (c.id, c.baseline_id))
        result.reproduce = reproduce_command(host, runnable)
        return result

    def record(self, cell: Cell, result: CellResult, keep: bool = True) -> None:
        out = self.host.out
        folder = out / cell.id
        result.logs = {}
        for log in (*sorted(folder.glob("*.log")), *sorted(folder.glob("*/*.log"))):
            label = " ".join(log.relative_to(folder).with_suffix("").parts)
            result.logs[label] = log.relative_to(out).as_posix()
        if (build_log := self.host.build_log(self.host.software(cell))).exists():
            result.logs["build"] = build_log.relative_to(out).as_posix()
        with uninterrupted():
            if keep:
                save(result, folder / RESULT_FILE)
            self.results[cell.id] = result
            if cell in self.untested():
                self.display.say(f"{cell.id}: trained")
            else:
                self.display.cell_ended(result)
