"""Live progress: a bar on a terminal, and a line for each change in a log."""

from rich import progress
from rich.console import Console

from gpu_matrix.environments.status import Status
from gpu_matrix.matrix.records import CellResult
from gpu_matrix.terminal import print_line


class Display(progress.Progress):
    """The bar is shown inside a `with` block."""

    def __init__(self, console: Console, total: int) -> None:
        super().__init__(
            progress.SpinnerColumn(),
            progress.MofNCompleteColumn(),
            progress.BarColumn(20),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=2,  # Drawing takes processor time from the cells being timed.
        )
        self._bar = self.add_task("", total=total)
        self._shown = ""

    def say(self, text: str, style: str = "") -> None:
        print_line(self.console, text, style)

    def doing(self, text: str) -> None:
        if text != self._shown:
            self._shown = text
            self.update(self._bar, description=text)
            if not self.console.is_terminal:
                self.say(text)

    def cell_ended(self, result: CellResult, note: str = "") -> None:
        self.advance(self._bar)
        parts = [f"{result.id}: {result.status.replace('_', ' ')}"]
        if result.metric_value is not None:
            parts.append(f"{result.metric} {result.metric_value:.4f}")
        if result.seconds is not None:
            parts.append(f"{result.seconds:.0f} s")
        parts += ["simulated" if result.simulated else "", result.reason or "", note]
        styles = {Status.PASSED: "green", Status.SKIPPED: "yellow"}
        self.say(", ".join(filter(None, parts)), styles.get(result.status, "red"))
